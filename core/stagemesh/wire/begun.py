"""A gRPC write that no task waits for."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable
from typing import Any


class Begun:
    """It hands the message to gRPC's core now, and looks at the outcome when that is needed.

    A task would be woken once to write and once to learn that it has written. This suits only
    work that waits once, for what it has already set going, and needs no task of its own.
    """

    __slots__ = ("_awaited", "_steps", "since")

    def __init__(self, writing: Awaitable[None]) -> None:
        self.since = time.monotonic()
        self._steps = writing.__await__()
        self._awaited: asyncio.Future[Any] | None = next(self._steps, None)

    def poll(self) -> bool:
        """Whether it is over. It raises the write's failure."""
        if self._awaited is not None and self._awaited.done():
            self._awaited = None
            self._awaited = next(self._steps, None)
        return self._awaited is None

    @property
    def is_waiting(self) -> bool:
        return self._awaited is not None and not self._awaited.done()

    async def wait(self) -> None:
        while not self.poll():
            assert self._awaited is not None
            await asyncio.wait([self._awaited])

    def abandon(self) -> None:
        """Ends it as cancelling its task would."""
        if self._awaited is not None:
            self._awaited.cancel()
            with contextlib.suppress(Exception, asyncio.CancelledError):
                self.poll()
