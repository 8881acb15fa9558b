"""The coordinator process: listen, wait for the stages, serve, drain."""

from __future__ import annotations

import dataclasses
import gc
import secrets
from collections.abc import Callable

from stagemesh.pipeline.spec import Pipeline
from stagemesh.process.server import Server, stop_signal
from stagemesh.telemetry import metrics
from stagemesh.v1 import mesh_pb2, stage_pb2
from stagemesh.wire.security import Security
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.http import add_routes
from stagemesh_coordinator.mesh.service import MeshService
from stagemesh_coordinator.mesh.shared_stream import ClientLinks
from stagemesh_coordinator.replicas.discovery import add_discovery
from stagemesh_coordinator.replicas.membership import Membership
from stagemesh_coordinator.replicas.supervisor import Supervisor


async def coordinate(
    pipeline: Pipeline,
    listen: str,
    http: str | None,
    grace: float,
    security: Security,
    on_ready: Callable[[Server], None],
    reload: bool = False,
) -> None:
    """Serves until a signal. Stages that have no `address` are started on this machine."""
    stopping = stop_signal()
    remote = [stage for stage in pipeline.stages.values() if stage.addresses]
    # Workers that are all our own children need no secret but one that we make up.
    peers = security if remote else Security(security.token, secrets.token_urlsafe(32))
    if not peers.tls_ca:  # Then the certificate is for clients alone.
        peers = dataclasses.replace(peers, tls_cert="", tls_key="")
    membership = Membership(pipeline, peers)
    supervisor = Supervisor(pipeline, membership, grace, peers, reload)
    service = MeshService(pipeline, membership)
    metrics.prepare_to_serve(metrics.COORDINATOR)
    descriptor = mesh_pb2.DESCRIPTOR.services_by_name["MeshService"]
    server = Server(descriptor, service, service.render_metrics, security, security.client_tokens())
    add_discovery(server.app, pipeline.name, membership, peers)
    if http:
        add_routes(server, http, security, pipeline, membership, service)
    link = stage_pb2.DESCRIPTOR.services_by_name["StageService"].methods_by_name["Link"]
    server.add_method(link, ClientLinks(service).link)
    await server.start(listen, http)
    service.http_address = server.http_address

    async def track_readiness() -> None:
        started = {name: len(placed) for name, placed in supervisor.placements.items()}
        await membership.wait_until_ready(started)
        supervisor.launched = True
        gc.freeze()
        await server.set_ready(True)
        on_ready(server)
        while True:
            await membership.changed()
            await server.set_ready(not membership.missing())

    async def serve() -> None:
        await first_of(track_readiness(), stopping.wait())
        await server.set_ready(False)
        await service.drain(grace)

    try:
        await first_of(
            serve(),
            supervisor.run(),
            service.drop_stalled_clients(),
            *(membership.follow(stage.name, stage.addresses) for stage in remote),
        )
    finally:
        await server.stop()
        await membership.close()
        await supervisor.stop()
