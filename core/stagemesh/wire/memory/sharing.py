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
from stagemesh.wire.memory.pool import Blocks, PeerPool, Pool

log = logging.getLogger(__name__)

Place = tuple[Blocks, int]


class Lender:
    """The producer's end. A GPU pool is made, and offered, when a tensor first calls for one."""

    def __init__(self, pool: Pool, send: Callable[[Frame], None]) -> None:
        self._pool = pool
        self._send = send
        self._cuda: CudaPool | None = None
        self._offering: asyncio.Task[None] | None = None
        self._accepted: asyncio.Future[bool] = asyncio.Future()

    async def reserve(self, tensors: Sequence[Any]) -> list[Place] | None:
        """A place for every tensor, or None when the pools are too full."""
        if any(map(cuda_pool.is_worth_it, tensors)):
            self._offering = self._offering or asyncio.create_task(self._offer_cuda())
            if not self._offering.done():
                await asyncio.shield(self._offering)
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

    async def _offer_cuda(self) -> None:
        try:
            pool = await asyncio.to_thread(CudaPool)
        except OSError as error:
            return log.warning("GPU tensors will go through the host: %s", error)
        self._send(Frame(cuda_offer=pool.offer))
        if await self._accepted:
            self._cuda = pool

    def receive(self, frame: Frame) -> None:
        self._pool.free(frame.released)
        if self._cuda is not None:
            self._cuda.free(frame.cuda_released)
        if frame.HasField("cuda_accepted") and not self._accepted.done():
            self._accepted.set_result(frame.cuda_accepted)

    def close(self) -> None:
        self.receive(Frame(cuda_accepted=False))
        self._cuda = None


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
        self._cuda: PeerCudaPool | None = None
        self._opening: asyncio.Task[None] | None = None

    def view(self, block: Block) -> Any:
        pool = self._cuda if block.cuda else self.pool
        if pool is None:
            raise ValueError("a block is in a pool that was not accepted")
        return pool.view(block.offset, block.size)

    def receive(self, frame: Frame) -> None:
        if frame.HasField("cuda_offer") and self._opening is None:
            self._opening = asyncio.create_task(self._open_cuda(frame.cuda_offer))

    async def _open_cuda(self, offer: CudaOffer) -> None:
        try:
            if self._wants_cuda():
                on_release = partial(self._release, "cuda_released")
                self._cuda = await asyncio.to_thread(PeerCudaPool, offer, on_release)
        except Exception as error:
            log.info("GPU tensors will come through the host: %s", error)
        self._send(Frame(cuda_accepted=self._cuda is not None))


def _release(
    loop: asyncio.AbstractEventLoop, send: Callable[[Frame], None], field: str, offset: int
) -> None:
    """Runs on whichever thread drops a block's last view."""
    frame = Frame()
    getattr(frame, field).append(offset)
    with contextlib.suppress(RuntimeError):  # The loop closed before the tensor died.
        loop.call_soon_threadsafe(send, frame)
