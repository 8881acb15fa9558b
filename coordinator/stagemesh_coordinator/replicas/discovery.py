"""GET /targets: the mesh's processes, in the form of Prometheus's HTTP service discovery."""

from __future__ import annotations

from typing import Any

from aiohttp import web

from stagemesh.wire.channels import join_address, split_address
from stagemesh.wire.security import Security
from stagemesh_coordinator.replicas.membership import Membership


def add_discovery(app: web.Application, name: str, membership: Membership, peers: Security) -> None:
    def group(target: str, secure: bool, **labels: str) -> dict[str, Any]:
        scheme = "https" if secure else "http"
        return {"targets": [target], "labels": {"__scheme__": scheme, "pipeline": name, **labels}}

    async def targets(request: web.Request) -> web.Response:
        groups = [group(request.host, request.secure)]
        for replica in membership.all():
            if listens_on := replica.status.replica.http_address:
                # Its own host may be 0.0.0.0, which would mean Prometheus's machine.
                host, port = split_address(replica.address)[0], split_address(listens_on)[1]
                target = join_address(host, port)
                groups.append(group(target, bool(peers.tls_cert), stage=replica.stage))
        return web.json_response(groups)

    app.router.add_get("/targets", targets)
