"""The asyncio client."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from functools import cached_property
from typing import Any, Self

import grpc

from stagemesh import calls
from stagemesh.chunk import Chunk
from stagemesh.errors import MeshError
from stagemesh.v1 import mesh_pb2
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub
from stagemesh.wire.status import from_rpc_error

_END = object()


class AsyncStream(calls.Responses):
    """The chunks of one request. Leaving an `async with`, or dropping the stream, cancels it."""

    def __init__(
        self,
        stub: MeshServiceStub,
        request: mesh_pb2.GenerateRequest,
        inputs: Any,
        options: dict[str, Any],
    ) -> None:
        super().__init__(request.request_id)
        self._chunks: deque[Chunk] = deque()
        self._sending: asyncio.Task[Exception | None] | None = None
        streamed = calls.add_whole_input(request, inputs)
        if streamed is None:
            self._call = stub.Generate(request, **options)
        else:
            self._call = stub.Converse(**options)
            sending = self._sending = asyncio.create_task(_send(self._call, request, streamed))
            self._call.add_done_callback(lambda _: sending.get_loop().call_soon(sending.cancel))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while not self._chunks:
            try:
                response = await self._call.read()
            except grpc.RpcError as error:
                raise from_rpc_error(error) from None
            except asyncio.CancelledError:
                # gRPC raises this for a cancelled call too, when no task was cancelled.
                task = asyncio.current_task()
                if task is not None and task.cancelling():
                    raise
                raise self._why_cancelled() from None
            if response is grpc.aio.EOF:
                raise StopAsyncIteration
            self._chunks.extend(self._read(response))
        return self._chunks.popleft()

    def _why_cancelled(self) -> Exception:
        sending = self._sending
        if sending and sending.done() and not sending.cancelled() and (error := sending.result()):
            return error
        if self._cancelled:
            return StopAsyncIteration()
        return MeshError(grpc.StatusCode.CANCELLED, "the call was cancelled or its client closed")

    def cancel(self) -> None:
        """Stops the request in every stage. Iteration ends after the chunks already received."""
        self._cancelled = True
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if hasattr(self, "_call"):
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._call.cancel()


async def _send(call: Any, request: mesh_pb2.GenerateRequest, inputs: Any) -> Exception | None:
    """Feeds a Converse call. Returns what the caller's own iterator raised, if it did."""

    async def write(message: mesh_pb2.ConverseRequest) -> None:
        try:
            await call.write(message)
        except (grpc.RpcError, asyncio.InvalidStateError):
            raise asyncio.CancelledError from None  # The call is over; its reader learns why.

    try:
        await write(calls.converse_opening(request))
        async for item in inputs if isinstance(inputs, AsyncIterable) else _each(inputs):
            for message in calls.converse_messages(item):
                await write(message)
    except Exception as error:
        # Cancelled, not closed: half an input must not pass for a whole one.
        call.cancel()
        return error
    await call.done_writing()
    return None


async def _each(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item


class AsyncClient(calls.Connection):
    """A connection to a coordinator, for one event loop."""

    _channel: grpc.aio.Channel | None = None

    @cached_property
    def _stub(self) -> MeshServiceStub:
        # Made on first use, because a channel belongs to the loop that is running then.
        self._channel = self._open_channel(grpc.aio)
        return MeshServiceStub(self._channel)

    def generate(
        self,
        inputs: str | Chunk | Iterable[str | Chunk] | AsyncIterable[str | Chunk],
        *,
        outputs: Iterable[str] | None = None,
        params: calls.Params | None = None,
        timeout: float | None = None,
        entry: str = "",
        request_id: str = "",
        traceparent: str = "",
    ) -> AsyncStream:
        """Starts a request. An iterable of inputs is sent while outputs arrive."""
        request = calls.opening(outputs, params, entry, request_id)
        return AsyncStream(self._stub, request, inputs, self._options(timeout, traceparent))

    async def cancel(self, request_id: str, *, timeout: float | None = 10) -> bool:
        """Cancels any client's request by its id. False when it was not running."""
        request = mesh_pb2.CancelRequest(request_id=request_id)
        return (await _unary(self._stub.Cancel, request, self._options(timeout))).cancelled

    async def describe(self, *, timeout: float | None = 10) -> mesh_pb2.DescribeResponse:
        return await _unary(self._stub.Describe, mesh_pb2.DescribeRequest(), self._options(timeout))

    async def close(self) -> None:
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
