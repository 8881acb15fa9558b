"""The asyncio client."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from functools import cached_property
from typing import Any, Self, Unpack

import grpc

from stagemesh.chunk import Chunk
from stagemesh.client import messages
from stagemesh.client.aio_ending import Ending, cancelled_error, read
from stagemesh.client.call_messages import Settings, opening
from stagemesh.client.calls import AsyncCall
from stagemesh.client.shared_stream import SharedCall, SharedStream
from stagemesh.errors import MeshError
from stagemesh.v1 import mesh_pb2
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub
from stagemesh.wire.status import from_rpc_error


class AsyncStream(messages.Responses):
    """The chunks of one request. Leaving an `async with`, or dropping the stream, cancels it."""

    def __init__(
        self,
        stub: MeshServiceStub,
        request: mesh_pb2.GenerateRequest,
        inputs: Any,
        options: dict[str, Any],
        share: Callable[[mesh_pb2.GenerateRequest], SharedCall | None],
    ) -> None:
        super().__init__(request.request_id)
        self._ending = None
        streamed = messages.add_whole_input(request, inputs)
        if streamed is None:
            self._call = share(request)
            if self._call is None:
                self._resend = messages.Resend(stub.Generate, request, options)
                self._call = stub.Generate(request, **options)
        else:
            self._call = stub.Converse(**options)
            self._ending = Ending(self._call)
            self._sender = _Sender(self._call, request, streamed)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while (chunk := self._take()) is None:
            try:
                response = await read(self._call, self._ending)
            except MeshError as error:
                if self._cancelled:
                    raise StopAsyncIteration from None
                if self._is_sent_again(error):
                    continue
                raise
            if response is None:
                raise self._why_cancelled()
            if response is grpc.aio.EOF:
                raise StopAsyncIteration
            self._read(response)
        return chunk

    def _why_cancelled(self) -> Exception:
        if self._sender is not None and self._sender.error is not None:
            return self._sender.error
        if self._cancelled:
            return StopAsyncIteration()
        return cancelled_error()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if self._call is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._call.cancel()


class _Sender:
    """Feeds a Converse call from a task, so that an interruption need not wait for the input."""

    def __init__(self, call: Any, request: mesh_pb2.GenerateRequest, inputs: Any) -> None:
        self.error: Exception | None = None
        self._call = call
        self._outgoing = messages.Outgoing()
        self._outbox: asyncio.Queue[mesh_pb2.ConverseRequest | None] = asyncio.Queue()
        self._outbox.put_nowait(messages.converse_opening(request))
        self._tasks = [asyncio.create_task(each) for each in (self._feed(inputs), self._write())]
        call.add_done_callback(self._stop)

    def interrupt(self, heard: str) -> int | None:
        if (message := self._outgoing.interruption(heard)) is None:
            return None
        self._outbox.put_nowait(message)
        return message.interrupt.turn

    async def _feed(self, inputs: Any) -> None:
        try:
            async for item in inputs if isinstance(inputs, AsyncIterable) else _each(inputs):
                for message in self._outgoing.messages(item):
                    self._outbox.put_nowait(message)
                    await self._outbox.join()
            self._outbox.put_nowait(None)
        except Exception as error:
            # Cancelled, not closed: half an input must not pass for a whole one.
            self.error = error
            self._call.cancel()
        except BaseException:
            self._call.cancel()
            raise
        finally:
            self._outgoing.is_open = False

    async def _write(self) -> None:
        # When the call is over, its reader learns why.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            while (message := await self._outbox.get()) is not None:
                await self._call.write(message)
                self._outbox.task_done()
            await self._call.done_writing()

    def _stop(self, _: object) -> None:
        for task in self._tasks:
            task.cancel()


async def _each(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item


class AsyncClient(messages.Connection):
    """A connection to a coordinator, for one event loop.

    Its requests share one stream, unless `shared_stream` is off for a proxy that balances calls.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        shared_stream: bool = True,
    ) -> None:
        super().__init__(address, token, tls)
        self._shares = shared_stream
        self._channel: grpc.aio.Channel | None = None
        self._shared: SharedStream | None = None

    @cached_property
    def _connected(self) -> grpc.aio.Channel:
        # Made on first use, because a channel belongs to the loop that is running then.
        self._channel = self._open_channel(grpc.aio)
        if self._shares:
            self._shared = SharedStream(self._channel, self._metadata)
        return self._channel

    @cached_property
    def _stub(self) -> MeshServiceStub:
        return MeshServiceStub(self._connected)

    def generate(
        self,
        inputs: str | Chunk | Iterable[str | Chunk] | AsyncIterable[str | Chunk],
        *,
        outputs: Iterable[str] | None = None,
        params: messages.Params | None = None,
        timeout: float | None = None,
        entry: str = "",
        request_id: str = "",
        traceparent: str = "",
        model: str = "",
        priority: str = "normal",
    ) -> AsyncStream:
        """Starts a request. An iterable of inputs is sent while outputs arrive.

        `priority` is "low", "normal" or "high", and decides who goes first in a busy mesh.
        """
        request = messages.opening(outputs, params, entry, request_id, model, priority)

        def share(whole: mesh_pb2.GenerateRequest) -> SharedCall | None:
            return self._shared.start(whole, timeout, traceparent) if self._shared else None

        return AsyncStream(self._stub, request, inputs, self._options(timeout, traceparent), share)

    def call(
        self,
        *,
        model: str = "",
        transcribe_only: bool = False,
        timeout: float | None = None,
        traceparent: str = "",
        **settings: Unpack[Settings],
    ) -> AsyncCall:
        """Opens a live conversation, in which the server finds the turns."""
        start = opening(model, transcribe_only, settings)
        return AsyncCall(self._connected, start, self._options(timeout, traceparent))

    async def cancel(self, request_id: str, *, timeout: float | None = 10) -> bool:
        """Cancels any client's request by its id. False when it was not running."""
        request = mesh_pb2.CancelRequest(request_id=request_id)
        return (await _unary(self._stub.Cancel, request, self._options(timeout))).cancelled

    async def describe(
        self, *, timeout: float | None = 10, model: str = ""
    ) -> mesh_pb2.DescribeResponse:
        """The pipeline that `model` names, or the first. Its `pipelines` names them all."""
        request = mesh_pb2.DescribeRequest(model=model)
        return await _unary(self._stub.Describe, request, self._options(timeout))

    async def close(self) -> None:
        if self._shared is not None:
            await self._shared.close()
        if self._channel is not None:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _unary(method: Any, request: Any, options: dict[str, Any]) -> Any:
    try:
        return await method(request, **options)
    except grpc.RpcError as error:
        raise from_rpc_error(error) from None
