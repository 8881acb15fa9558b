"""A request's input in one stage: a lane per inbound edge, and the ways to read them."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol, Self

from stagemesh.chunk import Chunk, has_content
from stagemesh.errors import exhausted
from stagemesh.limits import MIB
from stagemesh.v1 import chunk_pb2
from stagemesh.wire import codec
from stagemesh.wire.flow import Parcel, off_loop
from stagemesh.wire.memory.cuda_pool import CudaBlock, copies_done
from stagemesh.wire.signal import Signal


class Feeder(Protocol):
    def grant(self, size: int) -> None: ...
    def stop(self) -> None: ...


class Lane:
    """The chunks of one edge, still serialized. `held` hides them until the edge has ended."""

    def __init__(self, inbox: Inbox, source: str, held: bool) -> None:
        self.source = source
        self.held = held
        self.ended = False
        self.stopped = False
        self.turn = 0
        self.taken = 0
        self.queue: deque[Parcel] = deque()
        # When each queued chunk arrived, for merging lanes.
        self.arrivals: deque[int] = deque()
        # Bytes queued whose credit has been returned early, and whose has not.
        self.buffered = 0
        self._unpaid = 0
        # The messages of an interrupted turn, and which turn that was.
        self._context: chunk_pb2.Chunk | None = None
        self._context_turn = 0
        self._inbox = inbox
        self._feeder: Feeder | None = None

    def attach(self, feeder: Feeder) -> None:
        self._feeder = feeder
        if self.stopped:
            feeder.stop()

    def put(self, parcels: Sequence[Parcel]) -> None:
        if parcels and not self.stopped:
            self.queue.extend(parcels)
            self._unpaid += sum([parcel[2] for parcel in parcels])
            self.arrivals.extend([self._inbox.announce()] * len(parcels))
            if self.turn < self._inbox.first_wanted_turn or self._context is not None:
                self.skip()

    def skip(self) -> None:
        """Drops the chunks of interrupted turns.

        Their `messages` move on to the next turn, unless that opens with its own.
        """
        while self.queue and self.turn < self._inbox.first_wanted_turn:
            payload = self.queue[0][0]
            message = codec.outline(payload)
            self._remove_first()
            if message.messages:
                if self._context is None or self._context_turn != self.turn:
                    self._context, self._context_turn = chunk_pb2.Chunk(), self.turn
                self._context.messages.extend(codec.parse(payload).messages)
            self.turn += message.segment_end
        is_due = self.turn >= self._inbox.first_wanted_turn and (self.queue or self.ended)
        if self._context is not None and is_due:
            if not (self.queue and codec.outline(self.queue[0][0]).messages):
                self.queue.appendleft((self._context.SerializeToString(), (), 0))
                self.arrivals.appendleft(0)
            self._context = None

    def end(self) -> None:
        self.ended = True
        if self._context is not None and not self.stopped:
            self.skip()
        self._inbox.announce()

    def stop(self) -> None:
        """Drops what is unread, and tells the producer that no more is wanted."""
        if not self.stopped and not self.ended and self._feeder is not None:
            self._feeder.stop()
        self.stopped = True
        self.queue.clear()

    def release(self) -> None:
        """Lets go of everything now. Lanes are in cycles, which would wait for the next GC."""
        self.queue.clear()
        self._feeder = None

    @property
    def readable(self) -> bool:
        return bool(self.queue) and (self.ended or not self.held)

    @property
    def exhausted(self) -> bool:
        return (self.ended or self.stopped) and not self.queue

    def buffer(self) -> None:
        """Returns the credit of what is queued, so that the producer goes on."""
        if self._unpaid and self._feeder is not None:
            self._feeder.grant(self._unpaid)
        self.buffered += self._unpaid
        self._unpaid = 0

    async def pop(self, as_torch: bool) -> Chunk | None:
        """The next chunk, or None if another reader took it while it was being decoded."""
        parcel = payload, attached, _ = self.queue[0]
        if len(payload) < MIB and not (attached and any(map(_is_borrowed, attached))):
            chunk = codec.load(payload, attached, as_torch)
        else:
            # Still queued meanwhile, so a reader that is cancelled here loses nothing.
            chunk = await _decode(payload, attached, as_torch)
            if not self.queue or self.queue[0] is not parcel:
                return None
        self._remove_first()
        chunk.source, chunk.turn, chunk.to = self.source, self.turn, None
        if chunk.segment_end:
            self.turn += 1
        return chunk

    def _remove_first(self) -> None:
        cost = self.queue.popleft()[2]
        self.arrivals.popleft()
        self.taken += 1
        if self.buffered:
            self.buffered -= cost
        else:
            self._unpaid -= cost
            if self._feeder is not None:
                self._feeder.grant(cost)


def _is_borrowed(attachment: Any) -> bool:
    return isinstance(attachment, CudaBlock)


async def _decode(payload: bytes, attached: Sequence[Any], as_torch: bool) -> Chunk:
    owned = [each.copy_out() if _is_borrowed(each) else each for each in attached]
    chunk = await off_loop(len(payload), codec.load, payload, owned, as_torch)
    if any(map(_is_borrowed, attached)):
        await copies_done()
    return chunk


class Inbox:
    """Iterating it merges the lanes: in order of arrival, one turn after another."""

    def __init__(self, as_torch: bool, max_buffer_mb: int) -> None:
        self.lanes: dict[str, Lane] = {}
        # Awaited when a reader goes on after a chunk that closed a turn, with the turns closed.
        self.after_turn: Callable[[int], Awaitable[None]] | None = None
        self.first_wanted_turn = 0
        self._as_torch = as_torch
        self._max_buffer_mb = max_buffer_mb
        self.turn = 0
        self._turn_just_closed = False
        self._reader: asyncio.Task[None] | None = None
        self._clock = 0
        self.news = Signal()

    def add_lane(self, source: str, held: bool = False) -> Lane:
        lane = self.lanes[source] = Lane(self, source, held)
        return lane

    def announce(self) -> int:
        self.news.notify()
        self._clock += 1
        return self._clock

    def reserve_for(self, reader: asyncio.Task[None] | None) -> None:
        """While a stage unwinds, a task of its own that is about to die must not take input."""
        self._reader = reader
        self.announce()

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
            while self._reader is not None and self._reader is not asyncio.current_task():
                await self.news.wait()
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
        while lane is not None and not lane.exhausted:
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
