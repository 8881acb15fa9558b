"""One of the processes that serve a coordinator's clients. The hub starts it."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

import uvloop

from stagemesh.budget import BUDGET
from stagemesh.pipeline.spec import Pipeline
from stagemesh.process.children import Parent, unpacked
from stagemesh.process.grpc_calls import Call
from stagemesh.process.heap import keep_freed_memory
from stagemesh.process.server import ListenError
from stagemesh.process.signals import stop_signal
from stagemesh.telemetry import metrics
from stagemesh.telemetry.logs import start_logging
from stagemesh.v1.mesh_pb2 import CancelRequest, CancelResponse
from stagemesh.wire.security import Security
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.admission.keeper import Keeper
from stagemesh_coordinator.doors import Doors
from stagemesh_coordinator.http.uploads import UPLOADS
from stagemesh_coordinator.mesh.service import MeshService
from stagemesh_coordinator.mesh.voice_folder import FolderVoices
from stagemesh_coordinator.multiprocess.board import Board
from stagemesh_coordinator.multiprocess.gate import Listeners, RemoteKeeper
from stagemesh_coordinator.multiprocess.line import BlockingLine, Line
from stagemesh_coordinator.multiprocess.roster import Follower, Roster
from stagemesh_coordinator.multiprocess.stores import RemoteTexts, RemoteVoices
from stagemesh_coordinator.replicas.membership import Membership
from stagemesh_coordinator.tasks.gateway import Gateway

log = logging.getLogger(__name__)

# A replica that only the hub can reach keeps no front from serving.
_CATCH_UP_SECONDS = 5
_TICK_SECONDS = 0.25
# All the fronts together may hold one part in this many of the limit without the hub knowing.
_UNREPORTED_PARTS = 64
# systemd signals every process of a service at once, so the hub's word may be on its way.
_SAME_SIGNAL_SECONDS = 0.2


class _FrontBoard(Board):
    listeners: Listeners
    hub: BlockingLine

    def keeper(self, membership: Membership) -> Keeper:
        name, is_on = membership.pipeline.name, membership.pipeline.limits.max_wait is not None
        return RemoteKeeper(name, is_on, self.count("waiting", name), self.listeners, self.hub)


class _FrontService(MeshService):
    hub: Line

    async def cancel(self, request: CancelRequest, context: Call) -> CancelResponse:
        id = request.request_id
        is_found = self.cancel_here(id) or await self.hub.ask("cancel", id)
        return CancelResponse(cancelled=is_found)

    async def render_metrics(self) -> bytes:
        return await self.hub.ask("render_metrics")

    async def totals(self, pipeline: str) -> dict[str, dict[str, int]]:
        return await self.hub.ask("totals", pipeline)


class Front:
    def __init__(self, pipelines: list[Pipeline], settings: dict[str, Any]) -> None:
        self._settings = settings
        # Copies, so that the hub sees them close only when this process has ended.
        line, blocking = (socket.socket(fileno=os.dup(each)) for each in settings["lines"])
        self._hub, hub = Line(line), BlockingLine(blocking)
        self._memberships = [
            Membership(pipeline, Security(**security), label)
            for pipeline, (security, label) in zip(pipelines, settings["peers"], strict=True)
        ]
        names = [each.name for each in pipelines]
        board = _FrontBoard(settings["board"], names, settings["seats"], settings["seat"])
        board.listeners, board.hub = Listeners(self._hub), hub
        self._board = board
        self._followers = [Follower(each, board) for each in self._memberships]
        folder = settings["voices"]
        voices = FolderVoices(Path(folder)) if folder else RemoteVoices(self._hub)
        service = _FrontService(self._memberships, voices, board)
        service.hub = self._hub
        gateway = Gateway(service, (RemoteTexts(hub, 0), RemoteTexts(hub, 1)))
        gateway.started = settings["started"]
        self._doors = Doors(gateway, Security(**settings["security"]), *settings["addresses"])
        self._has_rosters, self._is_open = asyncio.Event(), asyncio.Event()
        self._is_launched, self._all_drain = asyncio.Event(), asyncio.Event()
        self._hub.serve(self.follow, self.catch_up, self.note_launch, self.drain)
        self._hub.serve(self.report, self.end_largest, service.cancel_here)
        BUDGET.on_ceiling = self.report

    async def run(self) -> None:
        try:
            await first_of(self._hub.run(), self._serve(), self._doors.run(), self._keep_looking())
        finally:
            for membership in self._memberships:
                await membership.close()

    async def _serve(self) -> None:
        signalled = stop_signal()
        self.report()
        # Links first: from the moment that it listens, the kernel gives it its share of clients.
        await self._has_rosters.wait()
        await self._link()
        if self._settings["is_launched"]:
            await self.note_launch()
        await self._doors.open(is_shared=True)
        self._is_open.set()
        await first_of(self._follow_readiness(), signalled.wait(), self._all_drain.wait())
        await first_of(self._all_drain.wait(), timeout=_SAME_SIGNAL_SECONDS)
        await self._doors.drain(self._settings["grace"], keeps_ports=self._all_drain.is_set())
        await self._doors.close()
        await self._hub.ask("take_report", *_report())

    async def _follow_readiness(self) -> None:
        await self._is_launched.wait()
        await self._doors.follow_readiness()

    async def _link(self) -> None:
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while any(each.is_behind() for each in self._followers) and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    async def _keep_looking(self) -> None:
        """At what changes with another front's requests, of which this one hears nothing."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._doors.server.app[UPLOADS].evict_stalled()
            for membership in self._memberships:
                sessions = self._board.count("sessions", membership.pipeline.name)
                membership.note_calls(sessions.total() > 0)
                for replica in membership.all():
                    replica.hang_up_if_done()

    def follow(self, rosters: list[Roster]) -> None:
        for follower, roster in zip(self._followers, rosters, strict=True):
            follower.follow(roster)
        self._has_rosters.set()

    async def catch_up(self) -> bool:
        await self._is_open.wait()
        await self._link()
        return True

    async def note_launch(self) -> None:
        await self._doors.note_launch()
        self._is_launched.set()

    def drain(self) -> None:
        self._all_drain.set()

    def report(self) -> None:
        step = BUDGET.most / _UNREPORTED_PARTS / (self._settings["seats"] - 1)
        BUDGET.ceiling = min(BUDGET.held + step, BUDGET.most)
        self._hub.tell("take_report", *_report())

    def end_largest(self, held_by_others: int) -> None:
        """The hub asks again if this front is slow, and by then there may be room."""
        if BUDGET.holds and BUDGET.held + held_by_others > BUDGET.most:
            BUDGET.end_largest()
        self.report()


def _report() -> tuple[list[Any], int, int]:
    largest = max((hold.size for hold in BUDGET.holds), default=0)
    return [each.hand_over() for each in metrics.TALLIES], BUDGET.held, largest


def main() -> None:
    keep_freed_memory()
    parent = Parent()
    pipelines = [parent.pipeline, *map(unpacked, parent.settings["others"])]
    start_logging(parent.settings["title"])
    BUDGET.set_limits(each.limits for each in pipelines)

    async def serve() -> None:
        await Front(pipelines, parent.settings).run()

    try:
        uvloop.run(serve())
    except ListenError as error:
        log.error("%s", error)
        sys.exit(1)


if __name__ == "__main__":
    main()
