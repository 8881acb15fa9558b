"""Wakes tasks that wait for something to change."""

from __future__ import annotations

import asyncio
from time import monotonic


class Signal:
    """Like asyncio.Event without its flag, and several times cheaper on the path of every token.

    A waiter checks its own condition, then waits.
    """

    __slots__ = ("_since", "_waiters", "waited_seconds")

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []
        self._since = 0.0
        # For how long, in all, anyone has waited.
        self.waited_seconds = 0.0

    def wait(self) -> asyncio.Future[None]:
        waiters = self._waiters
        if waiters and waiters[-1].cancelled():
            waiters.pop()  # Or polling with a timeout would make the list grow.
        if not waiters:
            self._since = monotonic()
        waiters.append(asyncio.Future())
        return waiters[-1]

    @property
    def is_awaited(self) -> bool:
        return any(not waiter.done() for waiter in self._waiters)

    def notify(self) -> None:
        if self._waiters:
            self.waited_seconds += monotonic() - self._since
            for waiter in self._waiters:
                if not waiter.done():
                    waiter.set_result(None)
            self._waiters.clear()
