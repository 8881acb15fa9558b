"""Lets an engine charge queue time and prompt tokens to the request that it is serving."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar

from stagemesh.urgency import Urgency

# Told, on the event loop, by how many bytes what a request makes its worker hold has changed.
# It may end the request before it returns.
CountHeld = Callable[[int], None]


def uncounted(size: int) -> None:
    """For a request outside a worker."""


class Meter:
    """What one request has used in one stage. Engines may call it from their own threads."""

    def __init__(self, max_buffer_mb: int | None = None, count_held: CountHeld = uncounted) -> None:
        # The most unread output that an engine which cannot pause may hold for it.
        self.max_buffer_mb = max_buffer_mb
        self.count_held = count_held
        self.urgency = Urgency()
        self.input_tokens = 0
        self.cached_tokens = 0
        self.context_tokens = 0
        self.queue_seconds = 0.0
        self.waiting = 0
        self._since = 0.0
        self._lock = threading.Lock()

    def enter_queue(self) -> None:
        with self._lock:
            if not self.waiting:
                self._since = time.monotonic()
            self.waiting += 1

    def leave_queue(self) -> None:
        with self._lock:
            self.waiting -= 1
            if not self.waiting:
                self.queue_seconds += time.monotonic() - self._since


METER: ContextVar[Meter] = ContextVar("meter")


def current_meter() -> Meter:
    """The meter of the request that this task serves; outside a request, one that nobody reads."""
    return METER.get(None) or Meter()
