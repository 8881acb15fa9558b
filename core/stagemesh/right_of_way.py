"""Lets the stages on one GPU give way to the one whose listener is nearest to running dry.

A GPU shares its time equally among the processes that have work for it, urgent or not. So each
engine posts its step's slack on a board in shared memory, and reads the others' before a step.
"""

from __future__ import annotations

import itertools
import math
import mmap
import os
import tempfile
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stagemesh.urgency import FIRST_SOUND_SECONDS, Urgency


class _Post(NamedTuple):
    """What an engine says of its step."""

    lapses_at: float
    slack: float
    depth: float
    is_starting: float


# A seat is a process, and each of its engines has a cell for its post.
_CELLS_A_SEAT, _CELL_NUMBERS = 8, len(_Post._fields)
# A process that has died or hung holds up nobody for longer.
_POST_SECONDS = 0.25
_POLL_SECONDS = 0.0002
# An engine waits for at most this many times its own step, so that it is slowed and never stopped:
# for a stage whose step is pressing, and for a later one that is as urgent.
_PATIENCE, _COURTESY = 3, 1
# With less slack than this, a step waits for nobody.
_RESERVE_SECONDS = 0.2
# Stages hear of one listener's slack at slightly different times.
_SAME_SLACK = 0.1


def new_board(seats: int) -> int:
    """A file descriptor for the workers of one GPU."""
    if hasattr(os, "memfd_create"):
        board = os.memfd_create("stagemesh-right-of-way")
    else:
        with tempfile.TemporaryFile() as file:
            board = os.dup(file.fileno())
    os.ftruncate(board, seats * _CELLS_A_SEAT * _CELL_NUMBERS * 8)
    return board


@dataclass
class Seat:
    numbers: memoryview[float]
    own: range
    # How far down its pipeline the stage is.
    depth: int
    free: Iterator[int]

    @classmethod
    def on(cls, board: int, index: int, depth: int) -> Seat:
        size = _CELLS_A_SEAT * _CELL_NUMBERS
        own = range(index * size, (index + 1) * size, _CELL_NUMBERS)
        return cls(memoryview(mmap.mmap(board, 0)).cast("d"), own, depth, itertools.cycle(own))


_seat: Seat | None = None


def take_seat(seat: Seat) -> None:
    """For the engines that this process makes from now on."""
    global _seat
    _seat = seat


class RightOfWay:
    """One engine's place on the board. Where its process has no seat, it never waits.

    An engine that `feeds` later stages also lets them work off what it has given them.
    """

    def __init__(self, feeds: bool = False) -> None:
        self._seat, self._feeds = _seat, feeds
        self._cell = next(self._seat.free) if self._seat else 0
        self._step_seconds, self._waiting_since = 0.0, math.inf

    def give_way(self, step: Iterable[Urgency], has_news: Callable[[], bool]) -> bool:
        """Whether it has waited, after which the step should be chosen again.

        `step` has the most urgent first.
        """
        if (seat := self._seat) is None:
            return False
        now, step = time.monotonic(), list(step)
        is_starting = any(each.is_starting for each in step)
        ours = _Post(now + _POST_SECONDS, step[0].rank(now)[0], seat.depth, is_starting)
        seat.numbers[self._cell : self._cell + _CELL_NUMBERS] = memoryview(array("d", ours))
        self._waiting_since = min(self._waiting_since, now)
        feeds, has_waited = self._feeds and step[0].is_heard, False
        while self._must_wait(seat, ours, feeds) and not (has_waited and has_news()):
            time.sleep(_POLL_SECONDS)
            has_waited = True
        return has_waited

    def stepped(self, seconds: float) -> None:
        self._step_seconds, self._waiting_since = seconds, math.inf

    def rest(self) -> None:
        """The engine has nothing to do."""
        self._waiting_since = math.inf
        if self._seat:
            self._seat.numbers[self._cell] = 0

    def _must_wait(self, seat: Seat, ours: _Post, feeds: bool) -> bool:
        now, numbers = time.monotonic(), seat.numbers.tolist()
        cells = (at for at in range(0, len(numbers), _CELL_NUMBERS) if at not in seat.own)
        others = (_Post(*numbers[at : at + _CELL_NUMBERS]) for at in cells if numbers[at] > now)
        steps = max((_steps_to_wait(ours, theirs, feeds) for theirs in others), default=0)
        return now - self._waiting_since < steps * self._step_seconds


def _steps_to_wait(ours: _Post, theirs: _Post, feeds: bool) -> float:
    if ours.is_starting or ours.slack <= _RESERVE_SECONDS:
        return 0
    is_fed = feeds and theirs.depth > ours.depth
    if ours.slack <= FIRST_SOUND_SECONDS:
        return _PATIENCE if is_fed and theirs.is_starting else 0
    if theirs.slack <= FIRST_SOUND_SECONDS:
        return _PATIENCE
    # They need no more input yet, and this engine's batches grow meanwhile.
    return _COURTESY if is_fed and theirs.slack <= ours.slack + _SAME_SLACK else 0
