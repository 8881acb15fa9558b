"""The coordinator process: listen, wait for the stages, serve, drain."""

from __future__ import annotations

import asyncio
import dataclasses
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stagemesh.budget import BUDGET
from stagemesh.pipeline.spec import Pipeline
from stagemesh.process.heap import keep_freed_memory
from stagemesh.process.signals import stop_signal
from stagemesh.telemetry import metrics
from stagemesh.wire.security import Security
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.doors import Doors
from stagemesh_coordinator.mesh.service import MeshService
from stagemesh_coordinator.mesh.voice_folder import FolderVoices
from stagemesh_coordinator.replicas.membership import Membership
from stagemesh_coordinator.replicas.supervisor import Supervisor
from stagemesh_coordinator.tasks.gateway import Gateway

if TYPE_CHECKING:
    from stagemesh_coordinator.multiprocess.hub import Hub


async def coordinate(
    pipelines: Sequence[Pipeline],
    listen: str,
    http: str,
    grace: float,
    security: Security,
    on_ready: Callable[[str, str], None],
    reload: bool = False,
    starts_workers: bool = True,
    voices: str | None = None,
    processes: int = 1,
) -> None:
    """Serves until a signal. With `starts_workers`, stages that have no `address` run here.

    `on_ready` gets the addresses of gRPC and of HTTP.
    """
    stopping = stop_signal()
    keep_freed_memory()
    BUDGET.set_limits(each.limits for each in pipelines)
    memberships = [
        Membership(each, _among_peers(each, security), each.name if len(pipelines) > 1 else "")
        for each in pipelines
    ]
    supervisor = Supervisor(memberships, grace, reload, starts_workers)
    doors: Doors | Hub
    if processes == 1:
        service = MeshService(memberships, FolderVoices(Path(voices)) if voices else None)
        metrics.prepare_to_serve(metrics.COORDINATOR)
        doors = Doors(Gateway(service), security, listen, http)
    else:
        # Here, so that one process starts no later for it.
        from stagemesh_coordinator.multiprocess import hub

        doors = hub.Hub(memberships, security, listen, http, grace, voices, processes)
    await doors.open()

    async def track_readiness() -> None:
        await asyncio.gather(*map(supervisor.launched, memberships))
        await doors.note_launch()
        on_ready(*doors.addresses)
        await first_of(doors.follow_readiness(), *(each.report_outages() for each in memberships))

    async def serve() -> None:
        await first_of(track_readiness(), stopping.wait())
        await doors.drain(grace)

    try:
        await first_of(
            serve(),
            supervisor.run(),
            doors.run(),
            *(
                membership.follow(name, stage.addresses)
                for membership in memberships
                for name, stage in membership.pipeline.stages.items()
                if stage.addresses
            ),
        )
    finally:
        await doors.close()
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
