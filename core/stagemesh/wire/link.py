"""The one stream between two mesh processes, shared by all their requests.

gRPC in Python costs per message, not per frame, so the writer sends whatever has queued as one
message. It never waits on a timer. Under load it waits for the peer: a heavy message asks for a
receipt, and while receipts are outstanding, frames pile up here, where they merge, instead of in
the peer's socket, where they cannot.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import grpc

from stagemesh.chunk import CLIENT, INPUT
from stagemesh.errors import invalid
from stagemesh.v1.stage_pb2 import Frame, Hello, LinkRequest, LinkResponse, Welcome
from stagemesh.v1.stage_pb2_grpc import StageServiceStub
from stagemesh.wire import tokens, unix_socket
from stagemesh.wire.fragments import FRAGMENT_BYTES
from stagemesh.wire.loop_channel import LoopCall, LoopChannel
from stagemesh.wire.memory.pool import Pool
from stagemesh.wire.memory.sharing import Borrower, Lender
from stagemesh.wire.security import Metadata
from stagemesh.wire.signal import Signal
from stagemesh.wire.tensors import Bytes
from stagemesh.wire.waiting import first_of

log = logging.getLogger(__name__)

_HEAVY_FRAMES = 16
# More than fit in a message that `_fill` makes.
_MAX_CLIENT_FRAMES = 1 << 16
# With two, the peer has the next message at hand when it finishes one.
_MAX_UNREAD = 2

Channel = grpc.aio.Channel | LoopChannel


class Writer(Protocol):
    def write_frame(self, frame: Frame) -> int:
        """Fills in the frame as it is about to leave, and returns roughly its size."""


class Link:
    """One end of a link. `peer` is the stage at the other, or "input" for a coordinator."""

    def __init__(
        self,
        peer: str,
        on_frame: Callable[[Link, Frame, list[Bytes]], None],
        on_chunk: Callable[[int, bytes], bool] | None = None,
    ) -> None:
        """For a dialler, `on_chunk` may take a frame that is only a key and a chunk, unparsed."""
        self.peer = peer
        self.closed = False
        # Set once it is known whether the peer shares memory, or that it never will.
        self.greeted = asyncio.Event()
        self.lender: Lender | None = None
        self._borrower: Borrower | None = None
        self._on_frame, self._on_chunk = on_frame, on_chunk
        self._queue: deque[Frame | Writer] = deque()
        # Tells whatever writes that there may be a message.
        self._wake: Callable[[], None] = _nobody
        self._unread = 0
        self._receipts_owed = 0
        self._dialling: asyncio.Task[str] | None = None

    @property
    def backlog(self) -> int:
        return len(self._queue)

    def send(self, item: Frame | Writer) -> None:
        if not self.closed:
            self._queue.append(item)
            self._wake()

    async def dial(self, channel: Channel, hello: Hello, metadata: Metadata) -> str:
        """Runs the link as its caller until it breaks, and returns why it did."""
        # A task to cancel, since cancelling a call that is still connecting strands its write.
        task = self._dialling = asyncio.create_task(self._dial(channel, hello, metadata))
        try:
            await asyncio.wait([task])
            return "the link was closed" if task.cancelled() else task.result()
        finally:
            task.cancel()
            self._close()

    async def _dial(self, channel: Channel, hello: Hello, metadata: Metadata) -> str:
        if isinstance(channel, LoopChannel):
            call: Any = channel.call("Link", LinkResponse, metadata)
        else:
            call = StageServiceStub(channel).Link(metadata=metadata)
        try:
            with contextlib.ExitStack() as offers:
                pool, listener = _make_offers(hello, offers)
                await call.write(LinkRequest(hello=hello))
                first = await call.read()
                if first is grpc.aio.EOF:
                    return "it closed the connection"
                if pool is not None and first.welcome.pool_accepted:
                    self.lender = Lender(pool, self.send, first.welcome.leases_accepted)
                local = listener.accept() if listener and first.welcome.shortcut_accepted else None
            await self._run(call, local, LinkResponse, LinkRequest)
            return "it closed the connection"
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            if await call.code() is grpc.StatusCode.UNAUTHENTICATED:
                return "it refused our mesh token"
            return await call.details() or "the connection broke"
        except grpc.aio.UsageError:
            return "the channel was closed"
        except Exception as error:
            log.exception("closing the link to %s", self.peer)
            return f"the link failed: {error}"
        finally:
            call.cancel()
            pool = None  # The error that ends a link can keep this frame until the next GC.

    def hang_up(self) -> None:
        if self._dialling is not None:
            self._dialling.cancel()

    async def accept(self, context: Any, hello: Hello, wants_cuda: Callable[[], bool]) -> None:
        """Runs the link as its callee until it breaks."""
        try:
            if hello.HasField("pool"):
                borrower = Borrower(hello.pool, self.send, wants_cuda)
                self._borrower = borrower if borrower.pool else None
                del borrower  # This frame too may outlive the link.
            local = unix_socket.connect(hello.shortcut) if hello.HasField("shortcut") else None
            welcome = Welcome(pool_accepted=bool(self._borrower), shortcut_accepted=bool(local))
            welcome.leases_accepted = welcome.pool_accepted
            await context.write(LinkResponse(welcome=welcome))
            await self._run(context, local, LinkRequest, LinkResponse)
        finally:
            self._close()

    async def _run(
        self, stream: Any, local: socket.socket | None, inbound: Any, outbound: Any
    ) -> None:
        self.greeted.set()
        if local is None:
            return await first_of(self._read(stream), self._write(stream, outbound))

        def take() -> bytes | None:
            message = self._next_message(outbound)
            return None if message is None else message.SerializeToString()

        fast = unix_socket.Shortcut(partial(self._read_serialized, inbound), take)
        self._wake = fast.wake
        await first_of(self._read(stream), fast.run(local))

    async def _read(self, stream: Any) -> None:
        if isinstance(stream, LoopCall):
            return await stream.hand_each(partial(self._read_serialized, LinkResponse))
        while (message := await stream.read()) is not grpc.aio.EOF:
            self._read_message(message)

    def _read_serialized(self, kind: Any, data: bytes) -> None:
        if self._on_chunk is not None:
            data = tokens.read_frames(data, self._on_chunk, self._receive)
        if data:
            self._read_message(kind.FromString(data))

    def _read_message(self, message: Any) -> None:
        frames = message.frames
        if len(frames) > _MAX_CLIENT_FRAMES and self.peer == CLIENT:
            raise invalid(f"a message has more than {_MAX_CLIENT_FRAMES} frames")
        for frame in frames:
            self._receive(frame)
        if message.wants_receipt or message.receipts:
            self._receipts_owed += message.wants_receipt
            self._unread -= message.receipts
            self._wake()

    def _receive(self, frame: Frame) -> None:
        if not frame.key and (sharer := self.lender or self._borrower):
            return sharer.receive(frame)
        blocks = []
        if self._borrower is not None and frame.blocks:
            # Viewed even when the request is gone: dropping the view is what frees the block.
            blocks = [self._borrower.view(block) for block in frame.blocks]
        self._on_frame(self, frame, blocks)

    async def _write(self, stream: Any, message_type: Any) -> None:
        news = Signal()
        self._wake = news.notify
        while True:
            while (message := self._next_message(message_type)) is None:
                await news.wait()
            await stream.write(message)

    def _next_message(self, message_type: Any) -> Any:
        may_send = self._queue and self._unread < _MAX_UNREAD
        if not (may_send or self._receipts_owed):
            return None
        message = message_type()
        if self._receipts_owed:
            message.receipts, self._receipts_owed = self._receipts_owed, 0
        if may_send and self._fill(message.frames):
            message.wants_receipt = True
            self._unread += 1
        return message

    def _fill(self, frames: Any) -> bool:
        """Moves queued frames into a message, and returns whether that made it heavy."""
        queue, size = self._queue, 0
        while queue and size < FRAGMENT_BYTES:
            item = queue.popleft()
            if type(item) is Frame:
                frames.append(item)
                size += item.ByteSize()
            else:
                size += item.write_frame(frames.add())  # type: ignore[union-attr]
        return size >= FRAGMENT_BYTES or len(frames) >= _HEAVY_FRAMES

    def _close(self) -> None:
        self.closed = True
        if self.lender is not None:
            self.lender.close()
        if self._borrower is not None:
            self._borrower.close()
        self.lender = self._borrower = None
        self._wake = _nobody
        self._queue.clear()
        self.greeted.set()


def _nobody() -> None:
    pass


def _make_offers(
    hello: Hello, stack: contextlib.ExitStack
) -> tuple[Pool | None, unix_socket.Listener | None]:
    """Peers find out what they share by trying it. Without either, all goes through gRPC."""
    pool = listener = None
    if unix_socket.is_enabled():
        with contextlib.suppress(OSError):
            listener = stack.enter_context(contextlib.closing(unix_socket.Listener()))
            hello.shortcut.CopyFrom(listener.offer)
        if hello.source != INPUT:  # A coordinator passes chunks on without looking for tensors.
            with contextlib.suppress(OSError):
                pool = Pool()
                hello.pool.CopyFrom(pool.offer)
    return pool, listener
