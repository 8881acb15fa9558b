"""One gate for each pipeline. The hub runs it, and each front tells it of its own listeners."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from stagemesh.errors import MeshError
from stagemesh.urgency import LOW
from stagemesh.v1.stage_pb2 import Listener
from stagemesh_coordinator.admission.audience import Ticket
from stagemesh_coordinator.admission.gate import SURVEY_SECONDS
from stagemesh_coordinator.admission.keeper import Entrant, OwnKeeper, slack_of
from stagemesh_coordinator.mesh.commons import Count
from stagemesh_coordinator.multiprocess.line import BlockingLine, Line


@dataclass(slots=True)
class _Entry:
    number: int
    ticket: Ticket
    # As the hub last heard.
    is_held: bool
    # Until the hub has decided, with the count of its pipeline's waiters.
    waiter: tuple[Entrant, Count] | None = None


class Listeners:
    """A front's requests for sound, of all its pipelines."""

    def __init__(self, line: Line) -> None:
        self.line = line
        self.entries: dict[Ticket, _Entry] = {}
        self._by_number: dict[int, _Entry] = {}
        self._numbers = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        line.serve(self.decide)

    def add(self, ticket: Ticket) -> _Entry:
        entry = _Entry(next(self._numbers), ticket, ticket.is_held())
        self.entries[ticket] = self._by_number[entry.number] = entry
        self._keep_time()
        return entry

    def remove(self, ticket: Ticket) -> None:
        entry = self._by_number.pop(self.entries.pop(ticket).number)
        if entry.waiter:
            entry.waiter[1].add(-1)
            self.line.tell("leave", entry.number)
        else:
            self.line.mention("leave", entry.number)

    def decide(self, number: int, refusal: MeshError | None) -> None:
        if (entry := self._by_number.get(number)) and entry.waiter:
            (entrant, waiting), entry.waiter = entry.waiter, None
            waiting.add(-1)
            if refusal:
                entrant.finish(refusal)
            else:
                entrant.open()

    def update(self, entry: _Entry) -> None:
        if (is_held := entry.ticket.is_held()) != entry.is_held:
            entry.is_held = is_held
            self.line.mention("hold", entry.number, is_held)

    def _keep_time(self) -> None:
        if self._timer is None and self.entries:
            self._timer = asyncio.get_running_loop().call_later(2 * SURVEY_SECONDS, self._survey)

    def _survey(self) -> None:
        """A client that stops reading causes no event."""
        self._timer = None
        for entry in self.entries.values():
            self.update(entry)
        self._keep_time()


class RemoteKeeper:
    """A front's Keeper for one pipeline."""

    def __init__(
        self, pipeline: str, is_on: bool, waiting: Count, listeners: Listeners, hub: BlockingLine
    ) -> None:
        self._pipeline, self._is_on, self._waiting = pipeline, is_on, waiting
        self._listeners, self._hub = listeners, hub

    @property
    def has_waiters(self) -> bool:
        return self._waiting.total() > 0

    def arrive(self, ticket: Ticket, entrant: Entrant) -> None:
        entry = self._listeners.add(ticket)
        # The gate lets the others in whatever its state, so they need not wait for its word.
        may_wait = self._is_on and ticket.priority != LOW and not ticket.is_turn
        who = (ticket.caller, ticket.priority, ticket.is_turn)
        send = self._listeners.line.tell if may_wait else self._listeners.line.mention
        send("arrive", entry.number, self._pipeline, who, entry.is_held, may_wait)
        if may_wait:
            entry.waiter = entrant, self._waiting
            self._waiting.add(1)
        else:
            entrant.open()

    def hear(self, ticket: Ticket, listener: Listener) -> None:
        self._listeners.update(entry := self._listeners.entries[ticket])
        self._listeners.line.mention("hear", entry.number, slack_of(listener))

    def leave(self, ticket: Ticket) -> None:
        self._listeners.remove(ticket)

    def displace(self, caller: int) -> bool:
        return self.has_waiters and self._hub.ask("displace", self._pipeline, caller)

    def dismiss_waiters(self, error: MeshError) -> None:
        for entry in tuple(self._listeners.entries.values()):
            self._listeners.decide(entry.number, error)

    def check_new_session(self) -> None:
        if self._is_on:
            self._hub.ask("check_new_session", self._pipeline)

    def record_load(self) -> None:
        """The hub records it."""


@dataclass(slots=True)
class _Guest:
    """The hub's stand-in for a front's request."""

    number: int
    keeper: OwnKeeper
    is_held: bool
    # None if the front has not waited.
    line: Line | None

    def open(self) -> None:
        self.finish(None)

    def finish(self, error: MeshError | None) -> None:
        if self.line:
            self.line.tell("decide", self.number, error)


class Guests:
    """What the hub's gates know of one front."""

    def __init__(self, keepers: Mapping[str, OwnKeeper], line: Line, blocking: Line) -> None:
        self._keepers, self._line = keepers, line
        self._guests: dict[int, tuple[_Guest, Ticket]] = {}
        line.serve(self.arrive, self.hold, self.hear, self.leave)
        blocking.serve(self.displace, self.check_new_session)

    def arrive(
        self, number: int, pipeline: str, who: tuple[int, int, bool], is_held: bool, waits: bool
    ) -> None:
        guest = _Guest(number, self._keepers[pipeline], is_held, self._line if waits else None)
        ticket = Ticket(*who, lambda: guest.is_held)
        self._guests[number] = guest, ticket
        guest.keeper.arrive(ticket, guest)

    def hold(self, number: int, is_held: bool) -> None:
        self._guests[number][0].is_held = is_held

    def hear(self, number: int, slack: float | None) -> None:
        guest, ticket = self._guests[number]
        guest.keeper.note_slack(ticket, slack)

    def leave(self, number: int) -> None:
        guest, ticket = self._guests.pop(number)
        guest.keeper.leave(ticket)

    def leave_all(self) -> None:
        for number in tuple(self._guests):
            self.leave(number)

    def displace(self, pipeline: str, caller: int) -> bool:
        return self._keepers[pipeline].displace(caller)

    def check_new_session(self, pipeline: str) -> None:
        self._keepers[pipeline].check_new_session()
