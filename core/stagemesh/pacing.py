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
    """Lets one client's short jobs go `at_once` in each turn of the loop, in their order.

    A burst of them then holds up nobody else, and loses no time on a loop that is otherwise idle.
    """

    def __init__(self, at_once: int) -> None:
        self._at_once = self._left = at_once
        self._waiting = deque[asyncio.Future[None]]()

    async def wait(self) -> None:
        if self._left:
            self._take()
        else:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn

    async def waiting_if_cancelled(self, work: Awaitable[None]) -> None:
        """What follows a cancellation is a job too, and they may come by the hundred."""
        try:
            await work
        except asyncio.CancelledError:
            await self.wait()
            raise

    def _take(self) -> None:
        self._left -= 1
        if not self._left:
            asyncio.get_running_loop().call_soon(self._renew)

    def _renew(self) -> None:
        self._left = self._at_once
        while self._waiting and self._left:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                self._take()
