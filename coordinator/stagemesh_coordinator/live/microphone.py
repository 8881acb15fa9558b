"""The sound that is not yet part of a turn, and the request that carries it to the detector."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable

from stagemesh.limits import MIB
from stagemesh.media import Audio
from stagemesh.wire.signal import Signal
from stagemesh_coordinator.live.settings import Detection
from stagemesh_coordinator.live.stages import Stages, is_passing
from stagemesh_coordinator.tasks.errors import ApiError

MAX_BUFFER_MIB = 16
RATES = range(8000, 48001)
# A chunk costs the detector about as much as 32 ms of sound does, and clients send 20 ms.
_LEAST_CHUNK_MS = 64
_MOST_CHUNK_MS = 1000
_RETRY_SECONDS = (0.05, 1.0)
# Some clients hang up at any error, so a replica gets this long to come back before we say so.
_OUTAGE_SECONDS = 30
# A failure after this long without one begins another outage.
_RECOVERED_SECONDS = 10


class Buffer:
    """Mono PCM. A time is in milliseconds of all the sound that was ever added."""

    def __init__(self) -> None:
        self.rate = RATES[0]
        self.pcm = bytearray()
        self.start = 0.0

    @property
    def end(self) -> float:
        return self.start + len(self.pcm) // 2 * 1000 / self.rate

    @property
    def is_full(self) -> bool:
        return len(self.pcm) > MAX_BUFFER_MIB * MIB

    def between(self, start: float, end: float) -> Audio:
        pcm = self.pcm[self._offset(start) : self._offset(end)]
        return Audio(pcm=bytes(pcm), sample_rate=self.rate)

    def drop_before(self, ms: float) -> None:
        size = self._offset(ms)
        del self.pcm[:size]
        self.start += size // 2 * 1000 / self.rate

    def clear(self) -> None:
        self.start = self.end
        self.pcm.clear()

    def _offset(self, ms: float) -> int:
        return 2 * min(max(round((ms - self.start) * self.rate / 1000), 0), len(self.pcm) // 2)


class Listener:
    """Has the detector judge the buffer from its start on, and starts again if the replica dies."""

    def __init__(
        self,
        stages: Stages,
        detection: Detection,
        buffer: Buffer,
        report: Callable[[str, float], None],
        complain: Callable[[ApiError], None],
    ) -> None:
        self._stages, self._detection, self._buffer = stages, detection, buffer
        self._report, self._complain = report, complain
        # How far the detector has been given the sound. None while it cannot be reached.
        self._sent: float | None = buffer.start
        self._is_ending = False
        self.changed = Signal()

    async def caught_up(self) -> None:
        while self._sent is not None and self._buffer.end - self._sent > _MOST_CHUNK_MS:
            await self.changed.wait()

    def end(self) -> None:
        """`run` returns once all the sound has been judged."""
        self._is_ending = True
        self.changed.notify()

    async def run(self) -> None:
        clock, (delay, longest) = asyncio.get_running_loop().time, _RETRY_SECONDS
        down_since, has_complained = None, False

        def report(event: str, ms: int) -> None:
            self._report(event, origin + ms)

        while True:
            origin, began = self._buffer.start, clock()
            try:
                await self._stages.detect(self._detection, self._sound(origin), report)
                if self._is_ending:
                    return
                raise ApiError("the detector stopped before the sound did", status=500)
            except ApiError as error:
                if down_since is None or clock() - began > _RECOVERED_SECONDS:
                    down_since, has_complained, delay = clock(), False, _RETRY_SECONDS[0]
                will_pass = is_passing(error) and clock() - down_since < _OUTAGE_SECONDS
                if not (will_pass or has_complained):
                    has_complained = True
                    self._complain(error)
                if self._is_ending and not will_pass:
                    return
            finally:
                self._sent = None
                self.changed.notify()
            await asyncio.sleep(delay)
            delay = min(2 * delay, longest)

    async def _sound(self, sent: float) -> AsyncIterator[Audio]:
        buffer = self._buffer
        while True:
            self._sent = sent
            self.changed.notify()
            while buffer.end - sent < _LEAST_CHUNK_MS and not self._is_ending:
                await self.changed.wait()
            end = min(buffer.end, sent + _MOST_CHUNK_MS)
            if not (audio := buffer.between(sent, end)).pcm:
                return
            yield audio
            sent = end
