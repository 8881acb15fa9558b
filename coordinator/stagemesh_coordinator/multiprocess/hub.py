"""The first process of several. It serves no client, and keeps what its fronts must agree on."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import gc
import logging
import os
import time
from typing import Any

from grpc import StatusCode

from stagemesh.errors import MeshError
from stagemesh.limits import MIB
from stagemesh.process.children import describe_exit
from stagemesh.process.descriptors import raise_limit
from stagemesh.process.heap import give_back_when_quiet
from stagemesh.process.sockets import reserve
from stagemesh.telemetry import metrics
from stagemesh.wire.channels import join_address, split_address
from stagemesh.wire.security import Security
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.admission.keeper import OwnKeeper
from stagemesh_coordinator.live.recording import LiveRecorder
from stagemesh_coordinator.mesh.service import MeshService
from stagemesh_coordinator.multiprocess.board import Board
from stagemesh_coordinator.multiprocess.gate import Guests
from stagemesh_coordinator.multiprocess.held import HeldInAll
from stagemesh_coordinator.multiprocess.roster import Registrar, Roster
from stagemesh_coordinator.multiprocess.seat import Seat, survey
from stagemesh_coordinator.multiprocess.stores import Stores
from stagemesh_coordinator.multiprocess.usage import Usage
from stagemesh_coordinator.replicas.membership import Membership

log = logging.getLogger(__name__)

_LEAST_DELAY_SECONDS, _MOST_DELAY_SECONDS = 0.1, 10
_TICK_SECONDS = 0.25
# Changes to the replicas come in bursts, and each roster lists them all.
_BURST_SECONDS = 0.01
# What a front may take after its grace.
_EXIT_SECONDS = 10
_DIED = MeshError(StatusCode.UNAVAILABLE, "its coordinator's process died")


class Hub:
    """It takes the place of Doors, which each front has."""

    def __init__(
        self,
        memberships: list[Membership],
        security: Security,
        listen: str,
        http: str,
        grace: float,
        voices: str | None,
        processes: int,
    ) -> None:
        raise_limit()  # It has a link to every replica.
        self._memberships = memberships
        self._pipelines = [each.pipeline for each in memberships]
        names = [each.name for each in self._pipelines]
        self._board = Board(os.memfd_create("stagemesh-board"), names, 1 + processes, seat=0)
        self._service = MeshService(memberships, commons=self._board)
        self._keepers = {
            each.name: each.keeper
            for each in self._service.served
            if isinstance(each.keeper, OwnKeeper)
        }
        self._seats: dict[int, Seat] = {}
        self._held = HeldInAll(self._seats.values())
        self._stores = Stores(self._held.check)
        self._registrar = Registrar(memberships, self._board)
        self._rosters: list[Roster] = []
        self._is_launched = self._is_draining = False
        self._reserved = contextlib.ExitStack()
        self.addresses = listen, http
        self._settings: dict[str, Any] = {
            "board": self._board.file,
            "seats": self._board.seats,
            "grace": grace,
            "voices": voices,
            "started": int(time.time()),
            "security": dataclasses.asdict(security),
            "peers": [(dataclasses.asdict(each.security), each.label) for each in memberships],
        }
        metrics.prepare_to_serve(metrics.COORDINATOR, Usage(self._pids))
        metrics.HELD.set_function(self._held.total)
        for served in self._service.served:
            sessions = self._board.count("sessions", served.name)
            LiveRecorder(served.membership.label).sessions.set_function(sessions.total)

    async def open(self) -> None:
        listen, http = map(self._reserve, self.addresses)
        self.addresses = self._settings["addresses"] = listen, http

    def _reserve(self, address: str) -> str:
        port = self._reserved.enter_context(reserve(address)).getsockname()[1]
        return join_address(split_address(address)[0], port)

    async def run(self) -> None:
        """Never returns. Raises MeshError if a front fails during the launch."""
        fronts = map(self._keep_running, range(1, self._board.seats))
        rosters = map(self._follow, self._memberships)
        await first_of(*fronts, *rosters, self._held.keep_within_limit())

    async def note_launch(self) -> None:
        """No front says that it is ready before all are, since a client may get any."""
        self._publish()
        while len(self._seats) < self._board.seats - 1 or not all(
            await asyncio.gather(*(each.line.ask("catch_up") for each in self._seats.values()))
        ):
            await asyncio.sleep(_BURST_SECONDS)
        self._is_launched = True
        gc.freeze()
        give_back_when_quiet(worth=MIB)
        await asyncio.gather(*(each.line.ask("note_launch") for each in self._seats.values()))

    async def follow_readiness(self) -> None:
        """Never returns. Each front follows its own."""
        await asyncio.Event().wait()

    async def drain(self, grace: float) -> None:
        self._is_draining = True
        for seat in self._seats.values():
            seat.line.tell("drain")
        deadline = time.monotonic() + grace + _EXIT_SECONDS
        while self._seats and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        while self._seats:
            self._seats.popitem()[1].child.reap()
        self._reserved.close()

    async def _keep_running(self, number: int) -> None:
        delay = 0.0
        while not self._is_draining:
            began = time.monotonic()
            try:
                why = await self._run_front(number)
            except OSError as error:  # Such as a lack of descriptors or memory, which may pass.
                why = f"its process could not be run: {error!r}"
            if self._is_draining:
                break
            if not self._is_launched:
                raise MeshError(StatusCode.INTERNAL, f"coordinator-{number} did not start: {why}")
            is_steady = time.monotonic() - began > _MOST_DELAY_SECONDS
            delay = min(
                max(0 if is_steady else 2 * delay, _LEAST_DELAY_SECONDS), _MOST_DELAY_SECONDS
            )
            log.warning("restarting coordinator-%d in %.1f s: %s", number, delay, why)
            await asyncio.sleep(delay)
        await asyncio.Event().wait()

    async def _run_front(self, number: int) -> str:
        """Returns how it ended, once all that it had is free again."""
        self._publish()
        settings = self._settings | {"is_launched": self._is_launched}
        seat = self._seats[number] = Seat(number, self._pipelines, settings, self._held.check)
        guests = Guests(self._keepers, seat.line, seat.blocking)
        self._stores.offer(seat.line, seat.blocking)
        seat.line.serve(self.cancel, self.render_metrics, self.totals)
        seat.line.tell("follow", self._rosters)
        await first_of(asyncio.gather(seat.line.run(), seat.blocking.run()), seat.watch())
        status = self._seats.pop(number).child.reap()
        guests.leave_all()
        for served in self._service.served:
            for _ in range(self._board.count("requests", served.name).cells[number]):
                served.membership.recorder.status(_DIED)
        self._board.clear(number)
        return describe_exit(status) if status else "it was stopped"

    async def _follow(self, membership: Membership) -> None:
        sessions = self._board.count("sessions", membership.pipeline.name)
        while True:
            self._publish()
            # Or the hub would let a draining replica go, and then take it for a silent one.
            membership.note_calls(sessions.total() > 0)
            for replica in membership.all():
                replica.hang_up_if_done()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await membership.changed()
                    await asyncio.sleep(_BURST_SECONDS)

    def _publish(self) -> None:
        if (rosters := self._registrar.rosters()) != self._rosters:
            self._rosters = rosters
            for seat in self._seats.values():
                seat.line.tell("follow", rosters)

    async def cancel(self, request_id: str) -> bool:
        started = (each for each in self._seats.values() if each.has_started)
        asked = [each.line.ask("cancel_here", request_id) for each in started]
        for answer in asyncio.as_completed(asked):
            if await answer:
                return True
        return False

    async def render_metrics(self) -> bytes:
        await survey(self._seats.values())
        return await self._service.render_metrics()

    async def totals(self, pipeline: str) -> dict[str, dict[str, int]]:
        await survey(self._seats.values())
        return await self._service.totals(pipeline)

    def _pids(self) -> dict[str, int]:
        fronts = {str(number): each.child.process.pid for number, each in self._seats.items()}
        return {"0": os.getpid()} | fronts
