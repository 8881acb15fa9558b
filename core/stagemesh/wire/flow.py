"""One request's edge over a link, with flow control by credits in bytes.

Credit is checked when a chunk starts, so a started chunk always finishes, and control frames need
none. A slow consumer therefore pauses its own producer and nothing else on the link.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from stagemesh.limits import MIB
from stagemesh.v1.mesh_pb2 import Interrupt
from stagemesh.v1.stage_pb2 import Block, Failure, Frame
from stagemesh.wire import codec, splice, tensors
from stagemesh.wire.fragments import FRAGMENT_BYTES, Assembler, Packer, check_chunk_size
from stagemesh.wire.link import Link
from stagemesh.wire.memory import cuda_pool
from stagemesh.wire.memory.sharing import Lender, Place, free
from stagemesh.wire.signal import Signal

WINDOW_BYTES = 1 * MIB
# What holding a chunk costs besides its bytes; without it, empty chunks would be free.
CHUNK_OVERHEAD = 128

# A serialized chunk, its attachments, and the credit that it took.
Parcel = tuple[Any, Sequence[tensors.Bytes], int]
Result = TypeVar("Result")


async def off_loop(size: int, function: Callable[..., Result], *args: Any) -> Result:
    """Copies `size` bytes: here while that is cheaper than a thread's hand-off, else on one."""
    return function(*args) if size < MIB else await asyncio.to_thread(function, *args)


class Credit:
    """How much a producer may still send."""

    def __init__(self) -> None:
        self.credit = WINDOW_BYTES
        self.closed = False
        self.granted = Signal()

    def grant(self, size: int) -> None:
        self.credit += size
        self.granted.notify()

    async def wait_for_credit(self) -> None:
        while self.credit <= 0 and not self.closed:
            await self.granted.wait()

    def close(self) -> None:
        self.closed = True
        self.granted.notify()


class Outbound(Credit):
    """The producer's end."""

    def __init__(self, link: Link, key: int) -> None:
        super().__init__()
        self.link = link
        self.traffic = {"inline": 0, "fragments": 0, "shm": 0, "cuda_ipc": 0}
        self.key = key
        self._opening: tuple[bytes, float] | None = None
        self._packer = Packer()
        self._blocks: list[Block] = []
        self._interrupts: list[Interrupt] = []
        self._count = 0
        self._last: tuple[Sequence[bytes], Failure | None] | None = None
        self._scheduled = False

    def open(self, opening: bytes, admitted_at: float) -> None:
        self._opening = (opening, admitted_at)
        self._schedule()

    def put(self, payload: splice.Payload) -> None:
        """Queues a serialized chunk, whatever the credit."""
        if self.closed:
            return
        size = len(payload)
        if size > FRAGMENT_BYTES:
            check_chunk_size(size)
            self.traffic["fragments"] += size
        else:
            self.traffic["inline"] += size
        self.credit -= size + CHUNK_OVERHEAD
        self._count += 1
        self._packer.queue.append(payload)
        if not self._scheduled:
            self._schedule()

    async def send(self, payload: bytes, detached: Sequence[Any] = ()) -> None:
        """Queues a chunk once there is credit. Its tensors may be changed once this returns."""
        await self.wait_for_credit()
        if detached and not self.closed:
            size = sum([tensor.nbytes for tensor in detached])
            check_chunk_size(size)
            await self.link.greeted.wait()
            if not (self.link.lender and await self._share(self.link.lender, detached)):
                return self.put(await off_loop(size, codec.inline, payload, detached))
        self.put(payload)

    async def _share(self, lender: Lender, detached: Sequence[Any]) -> bool:
        """Announces a block for each tensor, or none if the pools are too full."""
        sealed = [(tensor, lender.leases.seal(tensor)) for tensor in detached]
        copied = [tensor for tensor, offset in sealed if offset is None]
        if (places := await lender.reserve(copied)) is None:
            return False
        if copied:
            await _fill(places, copied)
        # Also on an edge that closed meanwhile: the consumer is the one that frees blocks.
        for tensor, offset in sealed:
            block, transport = Block(chunk=self._count, size=tensor.nbytes), "shm"
            if offset is None:
                pool, block.offset = places.pop(0)
                block.cuda, transport = pool.transport == "cuda_ipc", pool.transport
            else:
                block.offset, block.leased = offset, True
                lender.leases.note_sent(offset)
            self._blocks.append(block)
            self.credit -= block.size
            self.traffic[transport] += block.size
        self._schedule()
        return True

    @property
    def held(self) -> int:
        """At least what is queued here: all that the consumer has not paid for."""
        return WINDOW_BYTES - self.credit if self._packer.queue else 0

    def interrupt(self, interrupt: Interrupt) -> None:
        """It overtakes what has been queued, and nothing sent later overtakes it."""
        self._interrupts.append(interrupt)
        self._schedule()

    def finish(self, reports: Sequence[bytes] = (), failure: Failure | None = None) -> None:
        """Sends the edge's end, or a failure, after what has been queued."""
        self.close()
        self._last = (reports, failure)
        self._schedule()

    def discard(self) -> None:
        """Drops what has been queued, and anything that is sent later."""
        self.close()
        self._packer.clear()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self.link.send(self)

    def write_frame(self, frame: Frame) -> int:
        self._scheduled = False
        frame.key = self.key
        size = 16
        if self._opening is not None:
            (opening, admitted_at), self._opening = self._opening, None
            frame.open = opening
            frame.elapsed_seconds = time.monotonic() - admitted_at
            size += len(opening)
        if self._interrupts:
            frame.interrupt.CopyFrom(self._interrupts.pop(0))
            size += frame.interrupt.ByteSize()
            if self._interrupts:  # One a frame, since each may be large.
                self._schedule()
                return size
        if self._blocks:
            frame.blocks.extend(self._blocks)
            size += 32 * len(self._blocks)
            self._blocks = []
        chunks, fragment = self._packer.take()
        frame.chunks.extend(chunks)
        size += sum(map(len, chunks)) + 4 * len(chunks)
        if fragment is not None:
            frame.fragment.CopyFrom(fragment)
            size += FRAGMENT_BYTES
        if self._packer.queue:
            self._schedule()  # At the back of the line, so other requests get their turn.
        elif self._last is not None:
            (reports, failure), self._last = self._last, None
            frame.reports.extend(reports)
            size += sum(map(len, reports))
            if failure is None:
                frame.end = True
            else:
                frame.failure.CopyFrom(failure)
                size += failure.ByteSize()
        return size


async def _fill(places: list[Place], detached: Sequence[Any]) -> None:
    pairs = list(zip(places, detached, strict=True))
    on_gpu = [pair for pair in pairs if pair[0][0].transport == "cuda_ipc"]
    on_host = [pair for pair in pairs if pair[0][0].transport != "cuda_ipc"]
    size = sum([tensor.nbytes for _, tensor in on_host])

    async def copy() -> None:
        _write(on_gpu)  # This only starts them.
        await off_loop(size, _write, on_host)
        await cuda_pool.copies_done()

    copying: asyncio.Future[None]
    if on_gpu:
        copying = asyncio.ensure_future(copy())
    elif size >= MIB:
        copying = asyncio.get_running_loop().run_in_executor(None, _write, on_host)
    else:
        try:
            return _write(on_host)
        except BaseException:
            free(places)
            raise
    try:
        await asyncio.shield(copying)
    except BaseException:
        # A cancelled copy runs on, so its blocks are not free until it is over.
        copying.add_done_callback(lambda _: free(places))
        raise


def _write(pairs: list[tuple[Place, Any]]) -> None:
    for (pool, offset), tensor in pairs:
        pool.write(offset, tensor)


class Inbound:
    """The consumer's end."""

    def __init__(self, link: Link, key: int) -> None:
        self.link = link
        self._key = key
        self._assembler = Assembler()
        self._attached: dict[int, list[tensors.Bytes]] = {}
        self._count = 0
        self._owed = 0

    def unpack(self, frame: Frame, blocks: Sequence[tensors.Bytes] = ()) -> list[Parcel]:
        """The chunks that this frame completes."""
        payloads: list[Any] = frame.chunks[:]
        if frame.HasField("fragment") and (whole := self._assembler.add(frame.fragment)):
            payloads.append(whole)
        if blocks:
            for block, view in zip(frame.blocks, blocks, strict=True):
                self._attached.setdefault(block.chunk, []).append(view)
        first, self._count = self._count, self._count + len(payloads)
        if not self._attached:
            return [(payload, (), len(payload) + CHUNK_OVERHEAD) for payload in payloads]
        return [
            parcel(payload, self._attached.pop(number, ()))
            for number, payload in enumerate(payloads, first)
        ]

    @property
    def held(self) -> int:
        """What has arrived of a chunk that is not whole yet."""
        return self._assembler.held

    def grant(self, size: int) -> None:
        """Returns credit in bulk. Half a window owed is never enough to leave a producer stuck."""
        self._owed += size
        if self._owed >= WINDOW_BYTES // 2:
            self.link.send(Frame(key=self._key, credit=self._owed))
            self._owed = 0

    def stop(self) -> None:
        self.link.send(Frame(key=self._key, stop=True))


def parcel(payload: splice.Payload, attached: Sequence[tensors.Bytes] = ()) -> Parcel:
    return payload, attached, len(payload) + CHUNK_OVERHEAD + sum(map(len, attached))
