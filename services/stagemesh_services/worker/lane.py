"""The chunks that have come along one edge of a request, and what they cost until they are read."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any, Protocol

from stagemesh.budget import UNIT_BITS
from stagemesh.chunk import Chunk, MovedMessages
from stagemesh.limits import KIB
from stagemesh.telemetry.meter import CountHeld
from stagemesh.v1 import chunk_pb2
from stagemesh.wire import codec
from stagemesh.wire.flow import Parcel
from stagemesh.wire.memory.cuda_pool import CudaBlock, copies_done
from stagemesh.wire.weighing import PLAIN_BYTES
from stagemesh_services.worker.turns import TURN_SECONDS, loop_turn

# Of a backlog: how much is read between two looks at the clock, and skipped at one go.
_READ_BYTES = 16 * KIB
_SKIPPED_CHUNKS = 512


class Owner(Protocol):
    first_wanted_turn: int

    def announce(self) -> int: ...


class _NoOwner:
    first_wanted_turn = 0

    def announce(self) -> int:
        return 0


_NO_OWNER = _NoOwner()


class Feeder(Protocol):
    def grant(self, size: int) -> None: ...
    def stop(self) -> None: ...


class Lane:
    """The chunks of one edge, still serialized. `held` hides them until the edge has ended."""

    def __init__(self, inbox: Owner, source: str, held: bool, count_held: CountHeld) -> None:
        self.source = source
        self.held = held
        self.ended = False
        self.stopped = False
        # Whether its request was cancelled or has failed. Then no reader comes to its end.
        self.is_cut = False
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
        self._context_bytes = 0
        self._count_held, self._counted_units = count_held, 0
        self._is_dropped = self._is_skipping = False
        # While there is a backlog: bytes to the next look at the clock, and the loop's turn.
        self._until_look = _READ_BYTES
        self._loop_turn: list[bool] = []
        self._due = 0.0
        self._inbox = inbox
        self._feeder: Feeder | None = None

    def attach(self, feeder: Feeder) -> None:
        self._feeder = feeder
        if self.stopped:
            feeder.stop()

    def put(self, parcels: Sequence[Parcel]) -> None:
        if parcels and not (self.stopped or self._is_dropped):
            self.queue.extend(parcels)
            self._unpaid += sum([parcel[2] for parcel in parcels])
            self.arrivals.extend([self._inbox.announce()] * len(parcels))
            if self.turn < self._inbox.first_wanted_turn or self._context is not None:
                self.skip()
            if (self._unpaid + self.buffered) >> UNIT_BITS != self._counted_units:
                self._count()

    def _count(self) -> None:
        units = (self._unpaid + self.buffered) >> UNIT_BITS
        change, self._counted_units = units - self._counted_units, units
        self._count_held(change << UNIT_BITS)

    def _count_context(self, size: int) -> None:
        change, self._context_bytes = size - self._context_bytes, size
        self._count_held(change)

    def skip(self) -> None:
        """Drops the chunks of interrupted turns.

        Their `messages` move on to the next turn, unless that opens with its own.
        """
        last = self.taken + _SKIPPED_CHUNKS
        while self.queue and self.turn < self._inbox.first_wanted_turn:
            if self._is_skipping:
                return
            if self.taken > last and len(self.queue) > 1:
                self._is_skipping = True
                asyncio.get_running_loop().call_soon(self._skip_on)
                return
            payload, _, cost = self.queue[0]
            message = codec.outline(payload)
            self._remove_first()
            if message.messages:
                turn = self.turn if cost else self._context_turn  # They may have moved on before.
                if self._context is None or self._context_turn != turn:
                    self._context, self._context_turn = chunk_pb2.Chunk(), turn
                    self._count_context(0)
                messages = codec.parse(payload).messages
                self._context.messages.extend(messages)
                self._count_context(self._context_bytes + sum(each.ByteSize() for each in messages))
            self.turn += message.segment_end
        is_due = self.turn >= self._inbox.first_wanted_turn and (self.queue or self.ended)
        if self._context is not None and is_due:
            if not (self.queue and codec.outline(self.queue[0][0]).messages):
                self.queue.appendleft((self._context.SerializeToString(), (), 0))
                self.arrivals.appendleft(0)
            else:
                self._count_context(0)
            self._context = None

    def _skip_on(self) -> None:
        self._is_skipping = False
        self.skip()
        self._inbox.announce()

    def end(self) -> None:
        if self._is_dropped:
            return
        self.ended = True
        if self._context is not None and not self.stopped:
            self.skip()
        self._inbox.announce()

    def stop(self) -> None:
        """Drops what is unread, and tells the producer that no more is wanted."""
        if not self.stopped and not self.ended and self._feeder is not None:
            self._feeder.stop()
        self.stopped = True
        self._empty()

    def release(self) -> None:
        """The request is over. Its cycles would wait for the GC, whose pauses hit everyone."""
        self._empty()
        self._feeder, self._inbox = None, _NO_OWNER

    def drop(self) -> None:
        """It takes no more, and never ends."""
        self._is_dropped, self.ended = True, False
        self._empty()
        self._feeder = None

    def _empty(self) -> None:
        if self.queue:
            self.queue.clear()
            self.arrivals.clear()
        self._context, self._unpaid, self.buffered = None, 0, 0
        if self._counted_units or self._context_bytes:
            self._count()
            self._count_context(0)

    @property
    def readable(self) -> bool:
        return bool(self.queue) and (self.ended or not self.held) and not self._is_skipping

    @property
    def exhausted(self) -> bool:
        return (self.ended or self.stopped) and not self.queue and not self.is_cut

    def buffer(self) -> None:
        """Returns the credit of what is queued, so that the producer goes on."""
        if self._unpaid and self._feeder is not None:
            self._feeder.grant(self._unpaid)
        self.buffered += self._unpaid
        self._unpaid = 0

    async def pop(self, as_torch: bool) -> Chunk | None:
        """The next chunk, or None if others have run meanwhile and the reader must look again."""
        parcel = payload, attached, cost = self.queue[0]
        if len(self.queue) > 1:
            self._until_look -= cost
            if self._is_skipping or (self._until_look < 0 and self._has_had_its_turn()):
                await asyncio.sleep(0)
                return None
        if not attached and len(payload) <= PLAIN_BYTES:  # A token.
            chunk = codec.decode(codec.parse(payload), (), as_torch)
        elif not (codec.is_slow_to_load(payload) or any(map(_is_borrowed, attached))):
            chunk = codec.load(payload, attached, as_torch)
        else:
            # Still queued meanwhile, so a reader that is cancelled here loses nothing.
            chunk = await _decode(payload, attached, as_torch)
            if not self.queue or self.queue[0] is not parcel or self._is_skipping:
                return None
        self._remove_first()
        chunk.source, chunk.turn, chunk.to = self.source, self.turn, None
        if not cost:
            chunk.messages = moved = MovedMessages(chunk.messages)
            moved.turn = self._context_turn
        if chunk.segment_end:
            self.turn += 1
        return chunk

    def _has_had_its_turn(self) -> bool:
        """A stage that reads a backlog and yields nothing would never await."""
        self._until_look = _READ_BYTES
        if not self._loop_turn:
            self._loop_turn, self._due = loop_turn(), monotonic() + TURN_SECONDS
        return monotonic() > self._due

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
        if (
            self._counted_units
            and (self._unpaid + self.buffered) >> UNIT_BITS != self._counted_units
        ):
            self._count()
        if not cost:  # The messages that were moved on.
            self._count_context(0)


def _is_borrowed(attachment: Any) -> bool:
    return isinstance(attachment, CudaBlock)


async def _decode(payload: bytes, attached: Sequence[Any], as_torch: bool) -> Chunk:
    owned = [each.copy_out() if _is_borrowed(each) else each for each in attached]
    chunk = await codec.load_aside(payload, owned, as_torch)
    if any(map(_is_borrowed, attached)):
        await copies_done()
    return chunk
