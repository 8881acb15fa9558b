"""Lets the stages on one GPU give way to the one whose listener is nearest to running dry.

A GPU shares its time equally among the processes that have work for it, urgent or not. So each
engine posts its step's slack on a board in shared memory, and reads the others' before a step.
"""

from __future__ import annotations

import itertools
import math
import mmap
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stagemesh.urgency import FIRST_SOUND_SECONDS

# A seat is a process, and each of its engines has a cell: when the post lapses, slack and depth.
_CELLS_A_SEAT, _CELL_NUMBERS = 8, 3
# A process that has died or hung holds up nobody for longer.
_POST_SECONDS = 0.25
_POLL_SECONDS = 0.0002
# An engine waits for at most this many times its own step, so that it is slowed and never stopped:
# for a stage whose step is pressing, and for a later one that is as urgent.
_PATIENCE, _COURTESY = 3, 1
# Stages hear of one listener's slack at slightly different times.
_SAME_SLACK = 0.1


def new_board(seats: int) -> int:
    """A file descriptor for the workers of one GPU."""
    board = os.memfd_create("stagemesh-right-of-way")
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
    """One engine's place on the board. Where its process has no seat, it never waits."""

    def __init__(self) -> None:
        self._seat, self._feeds = _seat, False
        self._cell = next(self._seat.free) if self._seat else 0
        self._step_seconds, self._waiting_since = 0.0, math.inf

    def give_way(self, slack: float, has_news: Callable[[], bool], feeds: bool = False) -> bool:
        """Whether it has waited, after which the step should be chosen again.

        `slack` is the first number of the step's most urgent `rank`. A step that is pressing never
        waits. With `feeds`, others also give way to later stages that are as urgent, which have no
        need of more input yet. The engine's batches grow meanwhile.
        """
        if self._seat is None:
            return False
        now, numbers, cell = time.monotonic(), self._seat.numbers, self._cell
        numbers[cell + 1], numbers[cell + 2] = slack, self._seat.depth
        numbers[cell] = now + _POST_SECONDS
        self._waiting_since, self._feeds = min(self._waiting_since, now), feeds
        if not self._must_wait(self._seat, slack):
            return False
        time.sleep(_POLL_SECONDS)
        while self._must_wait(self._seat, slack) and not has_news():
            time.sleep(_POLL_SECONDS)
        return True

    def stepped(self, seconds: float) -> None:
        self._step_seconds, self._waiting_since = seconds, math.inf

    def rest(self) -> None:
        """The engine has nothing to do."""
        self._waiting_since = math.inf
        if self._seat:
            self._seat.numbers[self._cell] = 0

    def _must_wait(self, seat: Seat, slack: float) -> bool:
        if slack <= FIRST_SOUND_SECONDS:
            return False
        now, numbers = time.monotonic(), seat.numbers.tolist()
        for cell in range(0, len(numbers), _CELL_NUMBERS):
            if numbers[cell] > now and cell not in seat.own:
                theirs, depth = numbers[cell + 1], numbers[cell + 2]
                steps = self._steps_to_wait(slack, theirs, depth > seat.depth)
                if now - self._waiting_since < steps * self._step_seconds:
                    return True
        return False

    def _steps_to_wait(self, slack: float, theirs: float, is_later: bool) -> float:
        if theirs <= FIRST_SOUND_SECONDS:
            return _PATIENCE
        return _COURTESY if self._feeds and is_later and theirs <= slack + _SAME_SLACK else 0
