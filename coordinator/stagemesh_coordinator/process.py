"""The coordinator process: listen, wait for the stages, serve, drain."""

from __future__ import annotations

import asyncio
import dataclasses
import gc
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from stagemesh.budget import BUDGET
from stagemesh.limits import MIB
from stagemesh.pipeline.spec import Pipeline
from stagemesh.process.heap import give_back_when_quiet, keep_freed_memory
from stagemesh.process.server import Server
from stagemesh.process.signals import stop_signal
from stagemesh.telemetry import metrics
from stagemesh.v1 import live_pb2, mesh_pb2, stage_pb2
from stagemesh.wire.security import Security
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.http import add_routes
from stagemesh_coordinator.live.grpc_door import LiveService
from stagemesh_coordinator.live.sessions import Sessions
from stagemesh_coordinator.mesh.service import MeshService
from stagemesh_coordinator.mesh.shared_stream import ClientLinks
from stagemesh_coordinator.mesh.voice_folder import FolderVoices
from stagemesh_coordinator.replicas.discovery import add_discovery
from stagemesh_coordinator.replicas.membership import Membership
from stagemesh_coordinator.replicas.supervisor import Supervisor
from stagemesh_coordinator.tasks.gateway import Gateway


async def coordinate(
    pipelines: Sequence[Pipeline],
    listen: str,
    http: str | None,
    grace: float,
    security: Security,
    on_ready: Callable[[Server], None],
    reload: bool = False,
    starts_workers: bool = True,
    voices: str | None = None,
) -> None:
    """Serves until a signal. With `starts_workers`, stages that have no `address` run here."""
    stopping = stop_signal()
    keep_freed_memory()
    BUDGET.set_limits(each.limits for each in pipelines)
    memberships = [
        Membership(each, _among_peers(each, security), each.name if len(pipelines) > 1 else "")
        for each in pipelines
    ]
    supervisor = Supervisor(memberships, grace, reload, starts_workers)
    service = MeshService(memberships, FolderVoices(Path(voices)) if voices else None)
    gateway = Gateway(service)
    sessions = Sessions(gateway)
    metrics.prepare_to_serve(metrics.COORDINATOR)
    descriptor = mesh_pb2.DESCRIPTOR.services_by_name["MeshService"]
    server = Server(descriptor, service, service.render_metrics, security, security.client_tokens())
    server.add_service(live_pb2.DESCRIPTOR.services_by_name["LiveService"], LiveService(sessions))
    add_discovery(server.app, memberships)
    if http:
        add_routes(server, http, security, gateway, sessions)
    link = stage_pb2.DESCRIPTOR.services_by_name["StageService"].methods_by_name["Link"]
    server.add_method(link, ClientLinks(service).link)
    await server.start(listen, http)
    service.http_address = server.http_address

    async def track_readiness() -> None:
        await asyncio.gather(*map(supervisor.launched, memberships))
        gc.freeze()
        give_back_when_quiet(worth=MIB)  # Most of its requests need next to no memory.
        await update_readiness()
        on_ready(server)
        outages = (each.report_outages() for each in memberships)
        await first_of(*map(follow_readiness, memberships), *outages)

    async def update_readiness() -> None:
        await server.set_ready(not any(each.missing() for each in memberships))

    async def follow_readiness(membership: Membership) -> None:
        while True:
            await update_readiness()
            await membership.changed()

    async def serve() -> None:
        await first_of(track_readiness(), stopping.wait())
        await server.send_clients_away(service.leaving.set)
        deadline = time.monotonic() + grace
        await server.set_ready(False)
        await asyncio.gather(sessions.drain(grace), service.drain(grace))
        await first_of(server.delivered(), timeout=max(deadline - time.monotonic(), 0))

    try:
        await first_of(
            serve(),
            supervisor.run(),
            *(each.drop_stalled_clients() for each in service.served),
            *(
                membership.follow(name, stage.addresses)
                for membership in memberships
                for name, stage in membership.pipeline.stages.items()
                if stage.addresses
            ),
        )
    finally:
        await server.stop()
        for membership in memberships:
            await membership.close()
        await supervisor.stop()


def _among_peers(pipeline: Pipeline, security: Security) -> Security:
    if not any(stage.addresses for stage in pipeline.stages.values()):
        # Workers that are all our own children need no secret but one that we make up.
        return Security(security.token, secrets.token_urlsafe(32))
    if not security.tls_ca:  # Then the certificate is for clients alone.
        return dataclasses.replace(security, tls_cert="", tls_key="")
    return security
