"""What was lately said, so that a conversation's history need not be sent or heard again."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections import OrderedDict
from typing import Protocol

from stagemesh.budget import Hold

_MAX_ENTRIES = 10_000
_MAX_CHARACTERS = 4_000_000
_ENTRY_BYTES = 300


class Texts(Protocol):
    """A Memory, or the way to one that another process keeps."""

    def get(self, key: str) -> str | None: ...
    def put(self, key: str, text: str) -> None: ...
    def forget(self, key: str) -> None: ...


class Memory:
    """Texts by key. The one that has gone unused for longest is forgotten first.

    So is each once it has gone unused for `seconds`. Only `get` may be called from a thread.
    """

    def __init__(self, seconds: float, max_characters: int = _MAX_CHARACTERS) -> None:
        self._seconds, self._max_characters = seconds, max_characters
        # Each with the time of its last use.
        self._texts: OrderedDict[str, tuple[str, float]] = OrderedDict()
        self._characters = 0
        self._order = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        # Never evicted, since the budget has emptied its caches by then.
        self._hold = Hold(lambda _: None)

    def get(self, key: str) -> str | None:
        now = self._loop.time()
        with self._order:
            if (entry := self._texts.get(key)) is None:
                return None
            self._texts[key] = entry[0], now
            self._texts.move_to_end(key)
        return entry[0]

    def put(self, key: str, text: str) -> None:
        self.forget(key)
        if len(text) > self._max_characters:  # It would only drive out the others first.
            return
        self._characters += len(text)
        with self._order:
            self._texts[key] = text, self._loop.time()
        self._hold.grow(_size(text))
        while len(self._texts) > _MAX_ENTRIES or self._characters > self._max_characters:
            self.forget_oldest()
        if self._timer is None:
            self._expire()

    def forget(self, key: str) -> None:
        with self._order:
            entry = self._texts.pop(key, None)
        if entry is not None:
            self._characters -= len(entry[0])
            self._hold.shrink(_size(entry[0]))

    def forget_oldest(self) -> bool:
        """Says whether there was any."""
        if oldest := self._oldest():
            self.forget(oldest[0])
        return oldest is not None

    def _oldest(self) -> tuple[str, float] | None:
        with self._order:
            return next(((key, used_at) for key, (_, used_at) in self._texts.items()), None)

    def _expire(self) -> None:
        self._timer = None
        while oldest := self._oldest():
            if (left := oldest[1] + self._seconds - self._loop.time()) > 0:
                self._timer = self._loop.call_later(left, self._expire)
                return
            self.forget(oldest[0])


def _size(text: str) -> int:
    return _ENTRY_BYTES + sys.getsizeof(text)
