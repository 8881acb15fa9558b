"""Who may start, who waits and who is refused. It has no I/O, and is told the time."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from stagemesh.urgency import LOW, FairLine
from stagemesh_coordinator.admission.audience import Audience, Survey, Ticket

# Callers who have been let in and have no sound yet. What they cost is not known until they do.
_MOST_STARTING = 24
# Some never make a sound, so each counts for only this long.
_STARTING_SECONDS = 1.0
# The same, for one whose client is still sending its question.
_SENDING_SECONDS = 0.2
# Room for this share more streams is kept from a client that has several requests waiting, or it
# would take every place as it comes free.
_RESERVE = 0.25
# A survey walks every stream, so it is kept for this long.
SURVEY_SECONDS = 0.025
# The line's speed is measured over at least this long.
_SPEED_SECONDS = 2.0
# A line that is this many times too long for its speed is not worth joining.
_HOPELESS = 1.5
_LEAST_RETRY_SECONDS = 1.0


class Verdict(NamedTuple):
    ticket: Ticket
    waited: float
    # Empty for one who may start. Else "timeout" or "line".
    refusal: str = ""


class _Waiter(NamedTuple):
    """They sort in the order of the line."""

    precedence: int
    place: int
    number: int
    since: float
    # Whether its client had no other request waiting.
    is_alone: bool
    ticket: Ticket


class Gate:
    """One pipeline's gate. With no `max_wait` it only watches, and lets everyone in.

    Call `advance` about every `SURVEY_SECONDS` while anyone is `waiting`, and `leave` for each
    ticket that has arrived, whatever became of it.
    """

    def __init__(self, max_wait: float | None, replicas: Callable[[], int] = lambda: 1) -> None:
        self.audience = Audience()
        self._max_wait = math.inf if max_wait is None else max_wait
        self._is_on = max_wait is not None
        self._replicas = replicas
        self._fair, self._numbers = FairLine(), itertools.count()
        self._line: list[_Waiter] = []
        # The same waiters, the oldest first.
        self._waiters: dict[Ticket, _Waiter] = {}
        self._waiting_by_caller: Counter[int] = Counter()
        self._starting: dict[Ticket, float] = {}
        self._survey, self._surveyed_at = Survey(), -math.inf
        # Streams whose first sound came after the survey.
        self._unsurveyed = 0
        self._full_since = math.inf
        self._window = max(_SPEED_SECONDS, max_wait or 0)
        # When each waiter of the last window was let in.
        self._let_in: deque[float] = deque()
        self._timed_out_at = self._refused_at = -math.inf

    @property
    def waiting(self) -> int:
        return len(self._line)

    def arrive(self, ticket: Ticket, now: float) -> Verdict | None:
        """None if it has to wait."""
        if not self._is_on or ticket.priority == LOW:
            return Verdict(ticket, 0.0)
        if ticket.is_turn or (not self._line and self._room(now) > 0):
            self._starting[ticket] = now
            return Verdict(ticket, 0.0)
        place, is_alone = self._fair.join(ticket.caller), not self._waiting_by_caller[ticket.caller]
        waiter = _Waiter(-ticket.priority, place, next(self._numbers), now, is_alone, ticket)
        ahead = bisect.bisect(self._line, waiter)
        self._line.insert(ahead, waiter)
        self._waiters[ticket] = waiter
        self._waiting_by_caller[ticket.caller] += 1
        if not self._max_wait:
            return self._refuse(waiter, "timeout", now)
        if is_alone:
            ahead = sum(each.is_alone for each in self._line[:ahead])
        # Until someone has waited in vain, the line's speed may only reflect the demand.
        is_stuck = now - self._timed_out_at < self._window
        if is_stuck and ahead > _HOPELESS * max(1.0, self._speed(now) * self._max_wait):
            return self._refuse(waiter, "line", now)
        return None

    def advance(self, now: float) -> list[Verdict]:
        """Lets in as many waiters as there is room for, and refuses those whose time is up."""
        verdicts = []
        for waiter in self._next_in(now):
            self._remove(waiter, was_served=True)
            self._starting[waiter.ticket] = now
            self._let_in.append(now)
            verdicts.append(Verdict(waiter.ticket, now - waiter.since))
        self._forget_old(now)
        while self._waiters:
            if now - (oldest := next(iter(self._waiters.values()))).since < self._max_wait:
                break
            self._timed_out_at = now
            verdicts.append(self._refuse(oldest, "timeout", now))
        return verdicts

    def hear(self, ticket: Ticket, slack: float | None, now: float) -> float | None:
        """Notes a chunk of sound as `Audience.hear` does, or with no `slack` the end of a turn."""
        self._starting.pop(ticket, None)
        if slack is None:
            self._stop_playing(ticket)
            return None
        if self._is_on:
            self._is_full(now)  # Live turns never ask, and yet `_full_since` has to follow them.
        left = self.audience.hear(ticket, slack, now)
        self._unsurveyed += left is None
        return left

    def leave(self, ticket: Ticket) -> None:
        self._starting.pop(ticket, None)
        self._stop_playing(ticket)
        if (waiter := self._waiters.get(ticket)) is not None:
            self._remove(waiter, was_served=False)

    def displace(self, caller: int, now: float) -> Verdict | None:
        """Frees a place for `caller` by refusing the last in line, if that is another's surplus."""
        if self._line:
            counts, last = self._waiting_by_caller, self._line[-1]
            if counts[last.ticket.caller] > counts[caller] + 1:
                return self._refuse(last, "line", now)
        return None

    def is_refusing(self, now: float) -> bool:
        """Whether a new client would probably be refused. One client's own surplus is no sign."""
        if not self._is_on or not (self._line or self._room(now) <= 0):
            return False
        is_recent = now - self._refused_at < _SPEED_SECONDS
        return is_recent or (self._is_full(now) and now - self._full_since >= self._max_wait)

    def retry_after(self, now: float) -> float:
        """About how long the present line will take."""
        speed = self._speed(now)
        seconds = min(self.waiting / speed if speed else math.inf, self._max_wait)
        return round(max(seconds, _LEAST_RETRY_SECONDS), 1)

    def spare(self, now: float) -> float:
        """From 0 to 1. A scrape may come between two refusals, so a recent one counts."""
        if now - self._refused_at < _SPEED_SECONDS:
            return 0.0
        return 0.0 if self._line else self.audience.survey(now).spare

    def _next_in(self, now: float) -> list[_Waiter]:
        room = self._room(now)
        chosen: list[_Waiter] = []
        unreserved = self._room_to_play() - _RESERVE * self._survey.judged
        for waiter in self._line if room > 0 else ():
            if waiter.is_alone or len(chosen) + 1 <= unreserved:
                chosen.append(waiter)
            if len(chosen) == room:
                break
        return chosen

    def _room(self, now: float) -> int:
        if self._is_full(now):
            return 0
        self._starting = {
            ticket: since
            for ticket, since in self._starting.items()
            if now - since < (_SENDING_SECONDS if ticket.is_held() else _STARTING_SECONDS)
        }
        room_to_start = _MOST_STARTING * self._replicas() - len(self._starting)
        return int(min(room_to_start, self._room_to_play()))

    def _room_to_play(self) -> float:
        return self._survey.room - len(self._starting) - self._unsurveyed

    def _is_full(self, now: float) -> bool:
        if now - self._surveyed_at >= SURVEY_SECONDS:
            self._survey, self._surveyed_at = self.audience.survey(now), now
            self._unsurveyed = 0
            self._full_since = min(self._full_since, now) if self._survey.is_full else math.inf
        return self._survey.is_full

    def _stop_playing(self, ticket: Ticket) -> None:
        # Among few streams, the one that left may be all that kept the gate closed.
        if self.audience.remove(ticket) and len(self.audience) < _MOST_STARTING:
            self._surveyed_at = -math.inf

    def _speed(self, now: float) -> float:
        self._forget_old(now)
        return len(self._let_in) / self._window

    def _forget_old(self, now: float) -> None:
        while self._let_in and now - self._let_in[0] > self._window:
            self._let_in.popleft()

    def _refuse(self, waiter: _Waiter, reason: str, now: float) -> Verdict:
        self._remove(waiter, was_served=False)
        if waiter.is_alone:
            self._refused_at = now
        return Verdict(waiter.ticket, now - waiter.since, reason)

    def _remove(self, waiter: _Waiter, was_served: bool) -> None:
        caller = waiter.ticket.caller
        del self._line[bisect.bisect_left(self._line, waiter)], self._waiters[waiter.ticket]
        self._fair.leave(caller, waiter.place, was_served)
        self._waiting_by_caller[caller] -= 1
        if not self._waiting_by_caller[caller]:
            del self._waiting_by_caller[caller]
