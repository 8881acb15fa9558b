"""The memory that the two ends of a link share, on the host and on a GPU."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from stagemesh.v1.stage_pb2 import Block, CudaOffer, Frame, PoolOffer
from stagemesh.wire.memory import cuda_pool
from stagemesh.wire.memory.cuda_pool import CudaPool, PeerCudaPool
from stagemesh.wire.memory.leases import Leases, PrivateViews, call_soon
from stagemesh.wire.memory.pool import Blocks, PeerPool, Pool
from stagemesh.wire.tensors import Bytes

log = logging.getLogger(__name__)

Place = tuple[Blocks, int]

# Memory that no tensor has needed for this long goes back, within as long again.
IDLE_SECONDS = 5
# Longer, since taking a GPU's memory and giving it back both wait for the GPU.
CUDA_IDLE_SECONDS = 30


class Lender:
    """The producer's end. A GPU pool is made, and offered, when a tensor calls for one."""

    def __init__(self, pool: Pool, send: Callable[[Frame], None], may_lease: bool = False) -> None:
        self.leases = Leases(pool, may_lease)
        self._pool = pool
        self._send = send
        self._cuda: CudaPool | None = None
        self._offering: asyncio.Task[None] | None = None
        self._withdrawing: asyncio.Task[None] | None = None
        # The consumer's, to an offer or a withdrawal.
        self._answer: asyncio.Future[Frame] = asyncio.Future()
        self._shrinking: asyncio.Task[None] | None = None
        self._is_closed = False

    def lease(self, size: int) -> Bytes | None:
        """Memory for a stage to fill, unless it would be copied anyway."""
        if (block := self.leases.lease(size)) is not None:
            self._shrink_later()
        return block

    async def reserve(self, tensors: Sequence[Any]) -> list[Place] | None:
        """A place for every tensor, or None when the pools are too full."""
        if any(map(cuda_pool.is_worth_it, tensors)):
            self._offering = self._offering or asyncio.create_task(self._offer_cuda())
            if not self._offering.done():
                await asyncio.shield(self._offering)
        self._shrink_later()
        places: list[Place] = []
        for tensor in tensors:
            for pool in (self._cuda if cuda_pool.is_worth_it(tensor) else None, self._pool):
                if pool is not None and (offset := pool.allocate(tensor.nbytes)) is not None:
                    places.append((pool, offset))
                    break
            else:
                free(places)
                return None
        return places

    def _shrink_later(self) -> None:
        if self._shrinking is None and not self._is_closed:
            self._shrinking = asyncio.create_task(self._shrink())

    async def _shrink(self) -> None:
        """Runs while the host's pool has any pages."""
        with contextlib.suppress(OSError):  # Some sandboxes do not let pages go.
            while self._pool.reach or self._pool.filled:
                await asyncio.sleep(IDLE_SECONDS)
                for _ in self._pool.give_back():
                    await asyncio.sleep(0)
            self._shrinking = None

    async def _offer_cuda(self) -> None:
        if self._withdrawing is not None:
            await asyncio.wait([self._withdrawing])
        try:
            pool = await asyncio.to_thread(CudaPool)
        except OSError as error:
            # There may be room later.
            asyncio.get_running_loop().call_later(CUDA_IDLE_SECONDS, self._forget_offer)
            return log.warning("GPU tensors will go through the host: %s", error)
        answer = await self._ask(Frame(cuda_offer=pool.offer))
        if answer.cuda_accepted and not self._is_closed:
            self._cuda = pool
            if answer.cuda_returnable:
                self._withdrawing = asyncio.create_task(self._withdraw_when_idle(pool))

    async def _withdraw_when_idle(self, pool: CudaPool) -> None:
        while True:
            pool.reach = 0
            await asyncio.sleep(CUDA_IDLE_SECONDS)
            if pool.is_empty and not pool.reach:
                break
        self._forget_offer()
        # CUDA lets memory be freed only after every other process has closed it.
        await self._ask(Frame(cuda_withdrawn=True))
        await asyncio.to_thread(pool.close)

    def _forget_offer(self) -> None:
        self._cuda = self._offering = None

    async def _ask(self, frame: Frame) -> Frame:
        if self._is_closed:
            return Frame()
        self._answer = asyncio.Future()
        self._send(frame)
        return await self._answer

    def receive(self, frame: Frame) -> None:
        self.leases.release(frame.released)
        if frame.copies_wanted:
            self.leases.is_open = False
        if self._cuda is not None:
            self._cuda.free(frame.cuda_released)
        if frame.HasField("cuda_accepted") and not self._answer.done():
            self._answer.set_result(frame)

    def close(self) -> None:
        self._is_closed, self.leases.is_open = True, False
        self._pool.close()
        self.receive(Frame(cuda_accepted=False))
        self._cuda = None
        for task in filter(None, (self._shrinking, self._withdrawing)):
            task.cancel()
        self._shrinking = self._withdrawing = None


def free(places: Sequence[Place]) -> None:
    for pool, offset in places:
        pool.free([offset])


class Borrower:
    """The consumer's end. `wants_cuda` says whether its stage can use tensors on a GPU."""

    def __init__(
        self, offer: PoolOffer, send: Callable[[Frame], None], wants_cuda: Callable[[], bool]
    ) -> None:
        self._send = send
        self._wants_cuda = wants_cuda
        # Not a method: a pool that referred back to us would outlive its link until the next GC.
        self._release = partial(_release, asyncio.get_running_loop(), send)
        self.pool = PeerPool.open(offer, partial(self._release, "released"))
        self._private: PrivateViews | None = None
        self._cuda: PeerCudaPool | None = None
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    def view(self, block: Block) -> Any:
        pool = self._cuda if block.cuda else self.pool
        if pool is None:
            raise ValueError("a block is in a pool that was not accepted")
        view: Any = pool.view(block.offset, block.size)
        if block.leased and isinstance(pool, PeerPool):
            if self._private is None:
                want_copies = partial(self._send, Frame(copies_wanted=True))
                self._private = PrivateViews(pool.fd, want_copies)
            return self._private.view(view, block.offset)
        return view

    def receive(self, frame: Frame) -> None:
        if frame.HasField("cuda_offer") and self._opening is None:
            self._opening = asyncio.create_task(self._open_cuda(frame.cuda_offer))
        if frame.cuda_withdrawn and self._cuda is not None:
            self._closing = asyncio.create_task(self._close_cuda(self._cuda))
            self._cuda = None

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()

    async def _open_cuda(self, offer: CudaOffer) -> None:
        try:
            if self._wants_cuda():
                on_release = partial(self._release, "cuda_released")
                self._cuda = await asyncio.to_thread(PeerCudaPool, offer, on_release)
        except Exception as error:
            log.info("GPU tensors will come through the host: %s", error)
        self._send(Frame(cuda_accepted=self._cuda is not None, cuda_returnable=True))

    async def _close_cuda(self, pool: PeerCudaPool) -> None:
        """The producer asks only when all its blocks have been released."""
        try:
            await asyncio.to_thread(pool.close)
        finally:
            self._opening = None
            self._send(Frame(cuda_accepted=False))


def _release(
    loop: asyncio.AbstractEventLoop, send: Callable[[Frame], None], field: str, offset: int
) -> None:
    frame = Frame()
    getattr(frame, field).append(offset)
    call_soon(loop, send, frame)
