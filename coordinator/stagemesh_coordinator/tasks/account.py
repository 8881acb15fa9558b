"""What one HTTP request, or one turn of a live session, makes the coordinator hold."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from aiohttp import web

from stagemesh.budget import Hold
from stagemesh.errors import MeshError, exhausted
from stagemesh.limits import MIB
from stagemesh.wire.replies import Replies

MAX_COLLECTED_MIB = 256


class Account:
    def __init__(self, hold: Hold | None = None) -> None:
        # Lasts until the handler returns. Without it, each request to the mesh counts its own.
        self.hold = hold
        # Of its requests to the mesh that are running.
        self.replies: set[Replies] = set()
        self.began = time.monotonic()
        self._room = MAX_COLLECTED_MIB * MIB

    def collect(self, size: int) -> None:
        """Puts output that is kept under the limit of a whole answer."""
        self._room -= size
        if self._room < 0:
            raise _too_much()

    def keep(self, size: int) -> None:
        """For what a route keeps of the output, beyond what `Caller.run` knows of."""
        self.collect(size)
        if self.hold is not None:
            self.hold.grow(size)

    def counter(self) -> Callable[[int], object]:
        """A function with which a thread can add to the hold."""
        loop, hold = asyncio.get_running_loop(), self.hold
        return lambda size: hold and loop.call_soon_threadsafe(hold.add, size)

    def note_reading(self, patience: float) -> None:
        """The client is taking bytes, so a write that has waited this long has not stalled."""
        now = time.monotonic()
        for replies in self.replies:
            if replies.writing_since is not None and now - replies.writing_since > patience:
                replies.writing_since = now


def _too_much() -> MeshError:
    return exhausted(f"a response that is not streamed holds at most {MAX_COLLECTED_MIB} MiB")


ACCOUNT = web.RequestKey("account", Account)
