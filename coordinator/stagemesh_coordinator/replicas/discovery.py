"""GET /targets: the mesh's processes, in the form of Prometheus's HTTP service discovery."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aiohttp import web

from stagemesh.wire.channels import join_address, split_address
from stagemesh_coordinator.replicas.membership import Membership


def add_discovery(app: web.Application, memberships: Sequence[Membership]) -> None:
    def group(target: str, secure: bool, **labels: str) -> dict[str, Any]:
        scheme = "https" if secure else "http"
        return {"targets": [target], "labels": {"__scheme__": scheme, **labels}}

    async def targets(request: web.Request) -> web.Response:
        # A coordinator of several pipelines labels each series itself.
        own = {"pipeline": memberships[0].pipeline.name} if len(memberships) == 1 else {}
        groups = [group(request.host, request.secure, **own)]
        for membership in memberships:
            name, secure = membership.pipeline.name, bool(membership.security.tls_cert)
            for replica in membership.all():
                if listens_on := replica.status.replica.http_address:
                    # Its own host may be 0.0.0.0, which would mean Prometheus's machine.
                    host, port = split_address(replica.address)[0], split_address(listens_on)[1]
                    target = join_address(host, port)
                    groups.append(group(target, secure, pipeline=name, stage=replica.stage))
        return web.json_response(groups)

    app.router.add_get("/targets", targets)
