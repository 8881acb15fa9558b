"""Work whose length a client chooses, done in slices so that the event loop stays free.

A thread would not do: it holds the GIL for 5 ms whenever the loop wants it.
"""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from collections.abc import Awaitable, Generator
from time import perf_counter
from typing import TypeVar

Result = TypeVar("Result")
# It yields wherever it may be paused.
Steps = Generator[None, None, Result]

# Ordinary work ends within its first slice, and so never waits.
_FIRST_SLICE_SECONDS = 0.001
_SLICE_SECONDS = 0.0005
_REST_SECONDS = 0.001
# On a busy loop a rest takes longer, and the slice after it grows, or the work would never end.
_LEAST_SHARE = 1 / 4
_LONGEST_SLICE_SECONDS = 0.01

_resting: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]
_resting = weakref.WeakKeyDictionary()


def first_slice(steps: Steps[None]) -> bool:
    """Whether that finished them. If not, `paced` can go on with them."""
    due = perf_counter() + _FIRST_SLICE_SECONDS
    return all(perf_counter() < due for _ in steps)


async def paced(steps: Steps[Result]) -> Result:
    due = perf_counter() + _FIRST_SLICE_SECONDS
    try:
        while True:
            next(steps)
            if perf_counter() > due:
                earned = await rest() * _LEAST_SHARE
                due = perf_counter() + min(max(earned, _SLICE_SECONDS), _LONGEST_SLICE_SECONDS)
    except StopIteration as end:
        return end.value
    finally:
        steps.close()


async def rest() -> float:
    """One at a time, so that a hundred long jobs hold the loop no longer than one."""
    async with _resting.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        began = perf_counter()
        await asyncio.sleep(_REST_SECONDS)
        return perf_counter() - began


class Turns:
    """Lets one client's short jobs through in their order, a few in each turn of the loop.

    A burst of them then holds up nobody else, and loses no time on a loop that is otherwise idle.
    """

    def __init__(self) -> None:
        self._left = 1.0
        self._waiting = deque[tuple[asyncio.Future[None], float]]()

    async def wait(self, share: float = 1) -> None:
        """The job takes that `share` of a turn."""
        if self._left <= 0:
            self._waiting.append((turn := asyncio.get_running_loop().create_future(), share))
            return await turn
        self._left -= share
        if self._left <= 0:
            self._end_turn()

    async def waiting_if_cancelled(self, work: Awaitable[None], share: float = 1) -> None:
        """What follows a cancellation is a job too, and they may come by the hundred."""
        try:
            await work
        except asyncio.CancelledError:
            await self.wait(share)
            raise

    def _end_turn(self) -> None:
        self._left = 0
        asyncio.get_running_loop().call_soon(self._begin_turn)

    def _begin_turn(self) -> None:
        self._left = 1
        while self._waiting and self._left > 0:
            turn, share = self._waiting.popleft()
            if not turn.done():
                turn.set_result(None)
                self._left -= share
        if self._left < 1:  # Or a newcomer could run before those who have just been woken.
            self._end_turn()
