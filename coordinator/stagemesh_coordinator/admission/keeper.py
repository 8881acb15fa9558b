"""Runs a pipeline's Gate on the event loop, and carries out what it decides."""

from __future__ import annotations

import asyncio
import time
from typing import Protocol

from grpc import StatusCode

from stagemesh.errors import MeshError
from stagemesh.urgency import LOW
from stagemesh.v1.stage_pb2 import Listener
from stagemesh_coordinator.admission.audience import Ticket
from stagemesh_coordinator.admission.gate import SURVEY_SECONDS, Gate, Verdict
from stagemesh_coordinator.replicas.membership import Membership

_WHY = {
    "timeout": "no room came up within {:g} s",
    "line": "more callers are waiting than can start within {:g} s",
    "session": "new callers find no room within {:g} s",
}


class Entrant(Protocol):
    def open(self) -> None: ...
    def finish(self, error: MeshError | None) -> None: ...


class Keeper(Protocol):
    """An OwnKeeper, or the way to the one that another process runs."""

    @property
    def has_waiters(self) -> bool: ...
    def arrive(self, ticket: Ticket, entrant: Entrant) -> None: ...
    def hear(self, ticket: Ticket, listener: Listener) -> None: ...
    def leave(self, ticket: Ticket) -> None: ...
    def displace(self, caller: int) -> bool: ...
    def dismiss_waiters(self, error: MeshError) -> None: ...
    def check_new_session(self) -> None: ...
    def record_load(self) -> None: ...


def slack_of(listener: Listener) -> float | None:
    """None at the end of a turn."""
    return listener.slack_seconds if listener.HasField("slack_seconds") else None


class OwnKeeper:
    def __init__(self, membership: Membership) -> None:
        self._membership, self._recorder = membership, membership.recorder
        self._max_wait = membership.pipeline.limits.max_wait
        self._gate = Gate(self._max_wait, self._fewest_replicas)
        self._undecided: dict[Ticket, Entrant] = {}
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_waiters(self) -> bool:
        return bool(self._undecided)

    def arrive(self, ticket: Ticket, entrant: Entrant) -> None:
        """Opens or refuses `entrant`, now or later. Either way it has to `leave`."""
        self._undecided[ticket] = entrant
        if verdict := self._gate.arrive(ticket, time.monotonic()):
            self._follow(verdict)
        self._keep_time()

    def hear(self, ticket: Ticket, listener: Listener) -> None:
        self.note_slack(ticket, slack_of(listener))

    def note_slack(self, ticket: Ticket, slack: float | None) -> None:
        left = self._gate.hear(ticket, slack, time.monotonic())
        if left is not None and ticket.priority != LOW:
            self._recorder.slack(left)

    def leave(self, ticket: Ticket) -> None:
        self._undecided.pop(ticket, None)
        self._gate.leave(ticket)

    def displace(self, caller: int) -> bool:
        """Whether another client's waiter has been refused, to give `caller` its place."""
        if verdict := self._gate.displace(caller, time.monotonic()):
            self._follow(verdict)
        return verdict is not None

    def dismiss_waiters(self, error: MeshError) -> None:
        for entrant in tuple(self._undecided.values()):
            entrant.finish(error)

    def check_new_session(self) -> None:
        """Its turns would go before every waiter, so it must not be a way round the gate."""
        if self._gate.is_refusing(time.monotonic()):
            raise self._refusal("session")

    def record_load(self) -> None:
        gate = self._gate
        self._recorder.audience(len(gate.audience), gate.waiting, gate.spare(time.monotonic()))

    def _keep_time(self) -> None:
        if self._timer is None and self._gate.waiting:
            self._timer = asyncio.get_running_loop().call_later(SURVEY_SECONDS, self._advance)

    def _advance(self) -> None:
        self._timer = None
        verdicts = self._gate.advance(time.monotonic())
        self._keep_time()
        for verdict in verdicts:
            self._follow(verdict)

    def _follow(self, verdict: Verdict) -> None:
        entrant = self._undecided.pop(verdict.ticket)
        if verdict.refusal:
            entrant.finish(self._refusal(verdict.refusal))
        else:
            self._recorder.waited(verdict.waited)
            entrant.open()

    def _refusal(self, reason: str) -> MeshError:
        self._recorder.refusal(reason)
        seconds = self._gate.retry_after(time.monotonic())
        message = (
            "the pipeline is making as much sound as it can, and "
            f"{_WHY[reason].format(self._max_wait)} (limits.max_wait); try again in {seconds:g} s"
        )
        return MeshError(StatusCode.RESOURCE_EXHAUSTED, message, retry_after=seconds)

    def _fewest_replicas(self) -> int:
        stages = (
            self._membership.replicas[name] for name in self._membership.pipeline.graph_stages
        )
        counts = (sum(replica.state == "ready" for replica in each) for each in stages)
        return max(1, min(counts, default=1))
