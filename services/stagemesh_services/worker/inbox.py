"""A request's input in one stage: a lane per inbound edge, and the ways to read them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Self

from stagemesh.chunk import Chunk, has_content
from stagemesh.errors import exhausted
from stagemesh.limits import MIB
from stagemesh.telemetry.meter import CountHeld, uncounted
from stagemesh.wire.signal import Signal
from stagemesh_services.worker.lane import Lane


class Inbox:
    """Iterating it merges the lanes: in order of arrival, one turn after another."""

    def __init__(
        self, as_torch: bool, max_buffer_mb: int, count_held: CountHeld = uncounted
    ) -> None:
        self.lanes: dict[str, Lane] = {}
        # Awaited when a reader goes on after a chunk that closed a turn, with the turns closed.
        self.after_turn: Callable[[int], Awaitable[None]] | None = None
        self.first_wanted_turn = 0
        self._as_torch = as_torch
        self._max_buffer_mb = max_buffer_mb
        self._count_held = count_held
        self._is_cut = False
        self.turn = 0
        self._turn_just_closed = False
        self._reader: asyncio.Task[None] | None = None
        self._clock = 0
        self.news = Signal()

    def add_lane(self, source: str, held: bool = False) -> Lane:
        lane = self.lanes[source] = Lane(self, source, held, self._count_held)
        return lane

    def announce(self) -> int:
        self.news.notify()
        self._clock += 1
        return self._clock

    def reserve_for(self, reader: asyncio.Task[None] | None) -> None:
        """While a stage unwinds, code of its own that is about to die must not take input."""
        self._reader = reader
        self.announce()

    async def _wait_out_unwinding(self) -> None:
        while self._reader is not None:
            if self._reader is asyncio.current_task():  # It has swallowed its interruption.
                await asyncio.sleep(0)  # Or a retry could spin.
                raise asyncio.CancelledError
            await self.news.wait()

    def skip_to(self, turn: int) -> None:
        self.first_wanted_turn = max(self.first_wanted_turn, turn)
        self.turn = max(self.turn, turn)
        for lane in self.lanes.values():
            lane.skip()
        self.announce()

    def stop(self) -> None:
        for lane in self.lanes.values():
            lane.stop()
        self.announce()

    def drop(self) -> None:
        """The request has failed."""
        for lane in self.lanes.values():
            lane.drop()
        self.cut()

    def cut(self) -> None:
        """Cancels whoever reads on, who would take what is missing for the input's end."""
        self._is_cut = True
        for lane in self.lanes.values():
            lane.is_cut = True
        self.announce()

    async def has_input(self) -> bool:
        """Waits until there is a chunk to read, or there never will be."""
        lanes = self.lanes.values()
        while not any(lane.readable for lane in lanes):
            if all(lane.exhausted for lane in lanes):
                return False
            await self._starve()
        return True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if self._turn_just_closed:
            self._turn_just_closed = False
            if self.after_turn is not None:
                await self.after_turn(self.turn)
        lanes = self.lanes.values()
        while True:
            if self._reader is not None:
                await self._wait_out_unwinding()
            oldest = None
            for lane in lanes:
                if (
                    lane.queue
                    and lane.turn <= self.turn
                    and (lane.ended or not lane.held)
                    and (oldest is None or lane.arrivals[0] < oldest.arrivals[0])
                ):
                    oldest = lane
            if oldest is not None:
                chunk = await oldest.pop(self._as_torch)
                if chunk is None:
                    continue
                if not chunk.segment_end or self._close_turn(lanes):
                    return chunk
                chunk.segment_end = False  # Other sources are still in this turn.
                if has_content(chunk):
                    return chunk
            elif closer := self._close_turn(lanes):
                # The last source ended instead of closing its turn.
                return Chunk(segment_end=True, turn=self.turn - 1, source=closer.source)
            elif all(lane.exhausted for lane in lanes):
                raise StopAsyncIteration
            else:
                await self._starve()

    def _close_turn(self, lanes: Iterable[Lane]) -> Lane | None:
        """Moves on if every source has closed this turn or ended, and returns one that closed."""
        closer = None
        for lane in lanes:
            if lane.turn > self.turn:
                closer = lane
            elif not lane.exhausted:
                return None
        if closer is not None:
            self.turn += 1
            self._turn_just_closed = True
        return closer

    async def read(self, source: str) -> AsyncIterator[Chunk]:
        lane = self.lanes.get(source)
        while lane is not None:
            if self._reader is not None:
                await self._wait_out_unwinding()
            if lane.exhausted:
                return
            if not lane.readable:
                await self._starve()
            elif (chunk := await lane.pop(self._as_torch)) is not None:
                yield chunk

    async def gather(self) -> dict[str, list[Any]]:
        while not all(lane.ended or lane.stopped for lane in self.lanes.values()):
            await self._starve()
        return {source: [chunk async for chunk in self.read(source)] for source in self.lanes}

    def _starve(self) -> Awaitable[None]:
        """Waits for news. Until it comes, no producer is paused for chunks that cannot be read.

        A paused branch of a diamond would stall the fork above it, and so the awaited branch too.
        """
        if self._is_cut:
            waiter = self.news.wait()
            waiter.get_loop().call_soon(waiter.cancel)  # Not at once, or a retry could spin.
            return waiter
        buffered = 0
        for lane in self.lanes.values():
            if lane.queue:
                lane.buffer()
            buffered += lane.buffered
        if buffered > self._max_buffer_mb * MIB:
            raise exhausted(
                f"more than {self._max_buffer_mb} MiB of input is waiting for the rest "
                "(limits.max_buffer_mb)"
            )
        return self.news.wait()
