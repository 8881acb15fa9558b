"""The events that a caller has yet to read."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable

from stagemesh.limits import KIB, MIB
from stagemesh.wire.signal import Signal
from stagemesh_coordinator.live import events
from stagemesh_coordinator.live.events import Event

MAX_UNREAD_MIB = 96
# Beyond this an answer waits, so a slow reader costs the stages and not our memory.
_PATIENT_BYTES = 1 * MIB
# Its size is told in such steps, and so not for every token.
STEP_BYTES = 64 * KIB

# Sends the event without waiting, or says False and leaves it to its turn.
AtOnce = Callable[[events.Text], bool]


class Outbox:
    def __init__(self, on_full: Callable[[], None], on_size: Callable[[int], None]) -> None:
        self.delivered = 0
        self._on_full, self._on_size = on_full, on_size
        self._steps = 0
        self._events: deque[tuple[Event, int]] = deque()
        self._size = 0
        self._is_closed = False
        self._changed = Signal()
        self._at_once: AtOnce | None = None

    def put(self, event: Event) -> None:
        if self._is_closed:
            return
        at_once = None if self._size else self._at_once  # An event counts until it is written.
        if at_once and type(event) is events.Text and at_once(event):
            self.delivered += 1
            return
        self._events.append((event, size := _size(event)))
        self._resize(size)
        if self._size > MAX_UNREAD_MIB * MIB:
            self.discard()
            self._on_full()

    @property
    def is_empty(self) -> bool:
        return not self._size

    def _resize(self, more: int) -> None:
        self._size += more
        self._changed.notify()
        if (steps := self._size // STEP_BYTES) != self._steps:
            self._steps = steps
            self._on_size(steps * STEP_BYTES)

    @property
    def has_room(self) -> bool:
        return self._size <= _PATIENT_BYTES

    async def room(self) -> None:
        while not self.has_room:
            await self._changed.wait()

    async def read(self) -> None:
        while self._size:
            await self._changed.wait()

    def close(self) -> None:
        self._is_closed, self._at_once = True, None
        self._changed.notify()

    def discard(self) -> None:
        size = sum(size for _, size in self._events)
        self._events.clear()
        self.close()
        self._resize(-size)

    async def deliver(
        self, write: Callable[[Event], Awaitable[None]], at_once: AtOnce | None = None
    ) -> None:
        """Returns once it is closed and empty."""
        self._at_once = None if self._is_closed else at_once
        while self._events or not self._is_closed:
            if not self._events:
                await self._changed.wait()
                continue
            event, size = self._events.popleft()
            await write(event)
            del event  # It may hold a turn's sound, and the next may be long in coming.
            self.delivered += 1
            self._resize(-size)


def _size(event: Event) -> int:
    match event:
        case events.Speech(audio=audio):
            return KIB + len(audio.pcm)
        case events.Text(text=text) | events.Transcribed(text=text) | events.Truncated(text=text):
            return KIB + len(text)
        case events.ItemAdded(item=item) | events.ItemDone(item=item):
            return KIB + item.size
        case events.Note(size=size):
            return KIB + size
    return KIB
