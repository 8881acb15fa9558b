"""A gRPC call's way to its handler: the token, its messages, and its status."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError

from stagemesh.budget import Hold
from stagemesh.errors import MeshError, exhausted, invalid
from stagemesh.limits import KIB
from stagemesh.pacing import Turns
from stagemesh.process.grpc_connection import CallState, Connection
from stagemesh.wire.parsing import parse_from_client
from stagemesh.wire.security import NO_TOKEN, is_authorized
from stagemesh.wire.status import abort

Handler = Callable[[Any, Any], Awaitable[Any]]

_MAX_OPEN_MESSAGE_BYTES = 16 * KIB


class Call(CallState):
    """Stands in for gRPC's context, so that each read is known and what it brings is counted."""

    __slots__ = (
        "_connection",
        "_context",
        "_first_cost",
        "_hold",
        "_kind",
        "_write",
        "first_write",
    )

    def __init__(
        self, context: Any, connection: Connection, kind: Any, is_trusted: bool, is_link: bool
    ) -> None:
        task: Any = asyncio.current_task()
        super().__init__(task, is_trusted, is_link)
        self.first_write: asyncio.Task[None] | None = None
        self._write = context.write
        self._context = context
        self._connection = connection
        self._kind = kind
        self._hold = Hold(self.fail)
        self._first_cost = 0
        connection.calls.add(self)
        connection.begun += 1
        connection.is_trusted |= is_trusted
        # The task goes on after the handler, until the status has left.
        task.add_done_callback(self._forget)

    @property
    def turns(self) -> Turns:
        return self._connection.turns

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def read(self) -> Any:
        """A handler keeps its first message, and each other one until it reads again."""
        hold, connection = self._hold, self._connection
        hold.shrink(hold.size - self._first_cost)
        self.mark = connection.received
        try:
            data = await self._context.read()
        finally:
            self.mark = None
        is_first, self.waited = self.waited is not None, None
        if data is grpc.aio.EOF:
            # So ends a cancelled call too, which stays open for whatever it had half sent.
            return data
        connection.note_message(len(data))
        if not self.is_trusted and len(data) > _MAX_OPEN_MESSAGE_BYTES:
            raise exhausted(f"this method takes messages of up to {_MAX_OPEN_MESSAGE_BYTES} bytes")
        try:
            message = await parse_from_client(self._kind, data, hold)
        except DecodeError as error:
            raise _malformed(error) from None
        if is_first:
            self._first_cost = hold.size
            await connection.turns.wait()
        return message

    def write(self, message: Any) -> Awaitable[None]:
        if self.first_write is not None:
            return self._write(message)
        # It takes the headers along. Were it cancelled, gRPC would send them again with the
        # status, which would fail and leave the client waiting.
        self.first_write = asyncio.ensure_future(self._write(message))
        return asyncio.shield(self.first_write)

    def _forget(self, _: object) -> None:
        self._connection.remove(self)
        if self.first_write is not None and not self.first_write.cancel():
            _ = self.first_write.cancelled() or self.first_write.exception()  # Or it is logged.
        self._hold.release()


def _malformed(error: DecodeError) -> MeshError:
    return invalid(f"the message is malformed or too deeply nested: {error}")


class Methods(grpc.GenericRpcHandler):
    """Checks the token while picking the handler, which is before a stranger's message is read."""

    def __init__(self, connection_of: Callable[[str], Connection]) -> None:
        # While it is set, a status waits for the answer before it to arrive.
        self.is_draining = False
        self.calls_taken = 0
        self._connection_of = connection_of
        self._by_path: dict[str, tuple[Any, tuple[str, ...]]] = {}
        self._no_token = self._refusal(grpc.StatusCode.UNAUTHENTICATED, NO_TOKEN)
        self._no_method = self._refusal(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")

    def service(self, handler_call_details: Any) -> Any:
        self.calls_taken += 1
        handler, tokens = self._by_path.get(handler_call_details.method, (self._no_method, ()))
        if tokens:
            header = dict(handler_call_details.invocation_metadata).get("authorization", "")
            if not is_authorized(header, tokens):
                return self._no_token
        return handler

    def add(
        self,
        method: MethodDescriptor,
        function: Handler,
        tokens: tuple[str, ...] | None,
        from_peers: bool = False,
    ) -> None:
        """With None for `tokens`, anyone may call it, and its calls do not count as work."""
        kind = message_factory.GetMessageClass(method.input_type)
        is_link, is_unary = method.name == "Link", not method.client_streaming

        async def serve(call: Call, context: Any) -> Any:
            if from_peers:
                call.waited = None
                self._connection_of(context.peer()).is_peer = True
                return await function(None, context)
            if not is_unary:
                return await function(None, call)
            if (request := await call.read()) is grpc.aio.EOF:
                raise invalid("the call ended before its message")
            call.is_open = False
            return await function(request, call)

        async def handle(_: Any, context: Any) -> Any:
            connection = self._connection_of(context.peer())
            call = Call(context, connection, kind, tokens is not None, is_link)
            return await self._run(serve(call, context), call, connection, context)

        # All as if the client streamed, or the core would wait for a message with no deadline.
        make: Any = grpc.stream_unary_rpc_method_handler
        if method.server_streaming:
            make = grpc.stream_stream_rpc_method_handler
        # Not the declared type's serializer: a stream may write an EncodedResponse instead.
        handler = make(handle, kind.FromString if from_peers else None, _serialize)
        path = f"/{method.containing_service.full_name}/{method.name}"
        self._by_path[path] = (handler, tokens or ())

    def _refusal(self, code: grpc.StatusCode, message: str) -> Any:
        async def refuse(_: Any, context: Any) -> None:
            call = Call(context, self._connection_of(context.peer()), None, False, False)
            await _end(call, context, MeshError(code, message))

        return grpc.stream_stream_rpc_method_handler(refuse)

    async def _run(
        self, serving: Awaitable[Any], call: Call, connection: Connection, context: Any
    ) -> Any:
        try:
            result = await serving
            call.ending_at = time.monotonic()
            if self.is_draining:
                await self._let_answer_arrive(connection, context)
            return result
        except DecodeError as error:
            failure = _malformed(error)
        except MeshError as error:
            failure = error
        except asyncio.CancelledError as cancelled:
            if not (cancelled.args and isinstance(cancelled.args[0], MeshError)):
                raise
            failure = cancelled.args[0]
        except grpc.aio.BaseError:
            return None  # The caller has left, or the server is stopping.
        # gRPC keeps the exception that aborts a call, and with it every frame that it can reach.
        failure.__traceback__ = failure.__context__ = None
        await _end(call, context, failure)

    async def _let_answer_arrive(self, connection: Connection, context: Any) -> None:
        """After a GOAWAY the core closes a connection with its last call, whatever is unread."""
        while self.is_draining and connection.is_behind and not connection.is_working:
            if (left := context.time_remaining()) is not None and left < 1:
                return
            await asyncio.sleep(0.05)


async def _end(call: Call, context: Any, failure: MeshError) -> None:
    call.ending_at = time.monotonic()
    with contextlib.suppress(grpc.aio.InternalError, grpc.aio.UsageError):  # The caller has left.
        if call.first_write is not None:
            await call.first_write
        await abort(context, failure)


def _serialize(message: Any) -> bytes:
    return message if type(message) is bytes else message.SerializeToString()
