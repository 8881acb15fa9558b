"""Who is served first: a listener whose sound runs out, then new callers, each client in turn."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

LOW, NORMAL, HIGH = -1, 0, 1
# By the number of the protos' `Priority`. One from a later release counts as NORMAL.
PRIORITIES = {0: NORMAL, 1: LOW, 2: HIGH}

# Work that has no deadline yet counts as a listener with this much sound left. So it goes before
# the streams that are further ahead, and never before one that is about to run dry.
FIRST_SOUND_SECONDS = 0.5
_UNHEARD_SECONDS = 1.5
# About what a first chunk takes, with the frame after it.
_FIRST_CHUNK_SECONDS = 0.2

Rank = tuple[float, int, int, float]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Urgency:
    """One request's claim on a stage. The event loop writes it, and engines read it."""

    priority: int = NORMAL
    # Whether the client asked for sound.
    is_heard: bool = False
    # From a `FairLine`.
    place: int = 0
    # Times are this process's `time.monotonic()`.
    admitted_at: float = field(default_factory=time.monotonic)
    # When the listener will have played all it has. Infinite before a turn's first sound.
    runs_out_at: float = math.inf
    # When the turn's sound began, once it has.
    began_at: float = -math.inf
    # The seconds of the turn's sound that later stages can make of this stage's output so far.
    supplied: float = 0.0

    def follow(self, slack: float, now: float) -> None:
        """Takes the listener's slack, which is infinite once a turn's sound is complete."""
        if self.runs_out_at == math.inf:
            self.began_at = now
        self.runs_out_at = now + slack

    @property
    def is_starting(self) -> bool:
        """Whether a caller's first sound waits for this stage."""
        is_silent = self.is_heard and self.runs_out_at == math.inf and self.priority != LOW
        return is_silent and self.supplied <= _FIRST_CHUNK_SECONDS

    def slack(self, now: float) -> float:
        """The seconds until the listener needs more of this stage. Infinite if nobody listens."""
        if self.priority == LOW:
            return math.inf
        return max(self.runs_out_at, self.began_at + self.supplied) - now

    def rank(self, now: float) -> Rank:
        """The lowest goes first."""
        if (slack := self.slack(now)) == math.inf and self.priority != LOW:
            is_pressing = self.is_heard or self.priority == HIGH
            slack = FIRST_SOUND_SECONDS if is_pressing else _UNHEARD_SECONDS
            slack += max(0.0, self.supplied - _FIRST_CHUNK_SECONDS)
        return slack, -self.priority, self.place, self.admitted_at


class FairLine:
    """Numbers requests so that, served in that order, their clients take turns.

    A client's requests count up from the place that is being served. So its thousandth waits for
    its own 999, and another client's first goes next.
    """

    def __init__(self) -> None:
        self._served = 0
        # For each client with requests: its last place, and how many it has.
        self._callers: dict[Hashable, tuple[int, int]] = {}

    def join(self, caller: Hashable) -> int:
        last, count = self._callers.get(caller, (0, 0))
        place = max(last, self._served) + 1
        self._callers[caller] = place, count + 1
        return place

    def leave(self, caller: Hashable, place: int, was_served: bool) -> None:
        """One that was cancelled or refused says nothing of how far the line has moved."""
        last, count = self._callers.pop(caller)
        if count > 1:
            self._callers[caller] = last, count - 1
        if was_served:
            # A step at a time, or one quick request from the back would send newcomers there.
            self._served = min(max(self._served, place), self._served + 1)
