"""Gathers the streams' sound for a short time, and gives it to Silero as one batch."""

from __future__ import annotations

import asyncio

from stagemesh_services.models.detector.silero import Floats, Silero

TICK_SECONDS = 0.01
# A larger batch is slower for each stream, since its arrays outgrow the CPU's cache.
_MAX_BATCH_SIZE = 48


class Ticks:
    """Not a Batcher: thousands of calls a second, of microseconds each, cannot pay for a thread."""

    def __init__(self, silero: Silero) -> None:
        self._silero = silero
        self._next: _Tick | None = None

    def chances(self, run: Floats, state: Floats, hurry: bool) -> asyncio.Future[list[float]]:
        """With `hurry`, the batch starts as soon as the other tasks have had a turn."""
        loop, tick = asyncio.get_running_loop(), self._next
        if tick is None or tick.has_run or tick.loop is not loop:
            tick = self._next = _Tick(self._silero, loop)
        if hurry:
            loop.call_soon(tick.run)
        future = loop.create_future()
        tick.waiting.append((run, state, future))
        return future


class _Tick:
    def __init__(self, silero: Silero, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.has_run = loop, False
        self.waiting: list[tuple[Floats, Floats, asyncio.Future[list[float]]]] = []
        self._silero = silero
        self._timer = loop.call_later(TICK_SECONDS, self.run)

    def run(self) -> None:
        self._timer.cancel()
        waiting = [each for each in self.waiting if not each[2].cancelled()]
        self.waiting, self.has_run = [], True
        for start in range(0, len(waiting), _MAX_BATCH_SIZE):
            runs, states, futures = zip(*waiting[start : start + _MAX_BATCH_SIZE], strict=True)
            try:
                results = self._silero(runs, states)
            except Exception as error:  # Or its streams would wait for ever.
                for future in futures:
                    future.set_exception(error)
            else:
                for future, chances in zip(futures, results, strict=True):
                    future.set_result(chances)
