"""The one stream between two mesh processes, shared by all their requests.

gRPC in Python costs per message, not per frame, so the writer sends whatever has queued as one
message. It never waits on a timer: under load, frames pile up while the last write is in flight.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from stagemesh.v1.stage_pb2 import Frame, Hello, LinkRequest, LinkResponse, Welcome
from stagemesh.v1.stage_pb2_grpc import StageServiceStub
from stagemesh.wire.fragments import FRAGMENT_BYTES
from stagemesh.wire.pool import PeerPool, Pool
from stagemesh.wire.tensors import Bytes

log = logging.getLogger(__name__)


class Writer(Protocol):
    def write_frame(self, frame: Frame) -> int:
        """Fills in the frame as it is about to leave, and returns roughly its size."""


class Link:
    """`peer` is the stage at the other end, or "input" for a coordinator."""

    def __init__(self, peer: str, on_frame: Callable[[Link, Frame, list[Bytes]], None]) -> None:
        self.peer = peer
        self.closed = False
        # Set once it is known whether the peer shares `pool`, or that it never will.
        self.greeted = asyncio.Event()
        self.pool: Pool | None = None
        self._peer_pool: PeerPool | None = None
        self._on_frame = on_frame
        self._queue: deque[Frame | Writer] = deque()
        self._queued = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._call: grpc.aio.Call | None = None

    def send(self, item: Frame | Writer) -> None:
        if not self.closed:
            self._queue.append(item)
            self._queued.set()

    async def dial(self, channel: grpc.aio.Channel, hello: Hello, pool: Pool | None = None) -> str:
        """Runs the link as its caller until it breaks, and returns why it did."""
        call = self._call = StageServiceStub(channel).Link()
        try:
            await call.write(LinkRequest(hello=hello))
            first = await call.read()
            if first is grpc.aio.EOF:
                return "it closed the connection"
            self.pool = pool if first.welcome.pool_accepted else None
            return await self._run(call, LinkRequest)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            return await call.details() or "the connection broke"
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            return "we hung up"  # gRPC raises this for a cancelled call, too.
        finally:
            self._close()
            call.cancel()

    def hang_up(self) -> None:
        if self._call is not None:
            self._call.cancel()

    async def accept(self, context: grpc.aio.ServicerContext, hello: Hello) -> None:
        """Runs the link as its callee until it breaks."""
        try:
            if hello.HasField("pool"):
                self._peer_pool = PeerPool.open(hello.pool, self._release)
            welcome = Welcome(pool_accepted=self._peer_pool is not None)
            await context.write(LinkResponse(welcome=welcome))
            await self._run(context, LinkResponse)
        finally:
            self._close()

    async def _run(self, stream: Any, message_type: Any) -> str:
        self.greeted.set()
        writer = asyncio.create_task(self._write(stream, message_type))
        try:
            while (message := await stream.read()) is not grpc.aio.EOF:
                for frame in message.frames:
                    self._receive(frame)
            return "it closed the connection"
        except grpc.aio.AioRpcError:
            raise
        except Exception as error:
            log.exception("closing the link to %s", self.peer)
            return f"it broke the protocol: {error}"
        finally:
            writer.cancel()

    def _receive(self, frame: Frame) -> None:
        blocks: list[Bytes] = []
        if self._peer_pool is not None and frame.blocks:
            # Viewed even when the request is gone: dropping the view is what frees the block.
            blocks = [self._peer_pool.view(block.offset, block.size) for block in frame.blocks]
        if self.pool is not None and not frame.key:
            self.pool.free(list(frame.released))
        else:
            self._on_frame(self, frame, blocks)

    async def _write(self, stream: Any, message_type: Any) -> None:
        queue = self._queue
        while True:
            await self._queued.wait()
            message, size = message_type(), 0
            while queue and size < FRAGMENT_BYTES:
                item = queue.popleft()
                if isinstance(item, Frame):
                    message.frames.append(item)
                    size += item.ByteSize()
                else:
                    size += item.write_frame(message.frames.add())
            if not queue:
                self._queued.clear()
            try:
                await stream.write(message)
            except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
                return  # The stream is gone; the reader finds out why.

    def _release(self, offset: int) -> None:
        with contextlib.suppress(RuntimeError):  # The loop closed before the tensor died.
            self._loop.call_soon_threadsafe(self.send, Frame(released=[offset]))

    def _close(self) -> None:
        self.closed = True
        self.pool = self._peer_pool = None
        self._queue.clear()
        self.greeted.set()
