"""The blocking client."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Self, Unpack

import grpc

from stagemesh.chunk import Chunk
from stagemesh.client import messages
from stagemesh.client.call_messages import Settings, opening
from stagemesh.client.calls import Call
from stagemesh.v1 import mesh_pb2
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub
from stagemesh.wire.status import from_rpc_error


class Stream(messages.Responses):
    """The chunks of one request. Leaving a `with` block, or dropping the stream, cancels it."""

    def __init__(
        self,
        stub: MeshServiceStub,
        request: mesh_pb2.GenerateRequest,
        inputs: Any,
        options: dict[str, Any],
    ) -> None:
        super().__init__(request.request_id)
        streamed = messages.add_whole_input(request, inputs)
        if streamed is None:
            self._resend = messages.Resend(stub.Generate, request, options)
            self._call = stub.Generate(request, **options)
        else:
            self._sender = _Sender(stub, request, iter(streamed), options)
            self._call = self._sender.call

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        while (chunk := self._take()) is None:
            try:
                self._read(next(self._call))
            except grpc.RpcError as error:
                if self._sender is not None and self._sender.error is not None:
                    raise self._sender.error from None
                if self._cancelled:
                    raise StopIteration from None
                if not self._is_sent_again(failure := from_rpc_error(error)):
                    raise failure from None
        return chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if self._call is not None:
            self._call.cancel()


class _Sender:
    """Feeds a Converse call from a thread, so that an interruption need not wait for the input."""

    def __init__(
        self,
        stub: MeshServiceStub,
        request: mesh_pb2.GenerateRequest,
        inputs: Iterator[Any],
        options: dict[str, Any],
    ) -> None:
        self.error: BaseException | None = None
        self._outgoing = messages.Outgoing()
        self._outbox = deque([messages.converse_opening(request)])
        self._changed = threading.Condition()
        self.call = stub.Converse(self._messages(), **options)
        if not self.call.add_callback(self._close):
            self._close()
        threading.Thread(target=self._feed, args=(inputs,), daemon=True).start()

    def interrupt(self, heard: str) -> int | None:
        with self._changed:
            if (message := self._outgoing.interruption(heard)) is None:
                return None
            self._outbox.append(message)
            self._changed.notify_all()
            return message.interrupt.turn

    def _feed(self, inputs: Iterator[Any]) -> None:
        try:
            for item in inputs:
                with self._changed:
                    for message in self._outgoing.messages(item):
                        self._outbox.append(message)
                        self._changed.notify_all()
                        while self._outbox and self._outgoing.is_open:
                            self._changed.wait()
                    if not self._outgoing.is_open:
                        return
        except BaseException as error:
            # Cancelled, not closed: half an input must not pass for a whole one.
            self.error = error
            self.call.cancel()
        finally:
            self._close()

    def _close(self) -> None:
        with self._changed:
            self._outgoing.is_open = False
            self._changed.notify_all()

    def _messages(self) -> Iterator[mesh_pb2.ConverseRequest]:
        while True:
            with self._changed:
                while not self._outbox and self._outgoing.is_open:
                    self._changed.wait()
                if not self._outbox:
                    return
                message = self._outbox.popleft()
                self._changed.notify_all()
            yield message


class Client(messages.Connection):
    """A connection to a coordinator. Threads may share it."""

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
    ) -> None:
        super().__init__(address, token, tls)
        self._channel = self._open_channel(grpc)
        self._stub = MeshServiceStub(self._channel)

    def generate(
        self,
        inputs: str | Chunk | Iterable[str | Chunk],
        *,
        outputs: Iterable[str] | None = None,
        params: messages.Params | None = None,
        timeout: float | None = None,
        entry: str = "",
        request_id: str = "",
        traceparent: str = "",
        model: str = "",
        priority: str = "normal",
    ) -> Stream:
        """Starts a request. An iterable of inputs is sent while outputs arrive.

        `priority` is "low", "normal" or "high", and decides who goes first in a busy mesh.
        """
        request = messages.opening(outputs, params, entry, request_id, model, priority)
        return Stream(self._stub, request, inputs, self._options(timeout, traceparent))

    def call(
        self,
        *,
        model: str = "",
        transcribe_only: bool = False,
        timeout: float | None = None,
        traceparent: str = "",
        **settings: Unpack[Settings],
    ) -> Call:
        """Opens a live conversation, in which the server finds the turns."""
        start = opening(model, transcribe_only, settings)
        return Call(self._channel, start, self._options(timeout, traceparent))

    def cancel(self, request_id: str, *, timeout: float | None = 10) -> bool:
        """Cancels any client's request by its id. False when it was not running."""
        request = mesh_pb2.CancelRequest(request_id=request_id)
        return _unary(self._stub.Cancel, request, self._options(timeout)).cancelled

    def describe(self, *, timeout: float | None = 10, model: str = "") -> mesh_pb2.DescribeResponse:
        """The pipeline that `model` names, or the first. Its `pipelines` names them all."""
        request = mesh_pb2.DescribeRequest(model=model)
        return _unary(self._stub.Describe, request, self._options(timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _unary(method: Any, request: Any, options: dict[str, Any]) -> Any:
    try:
        return method(request, **options)
    except grpc.RpcError as error:
        raise from_rpc_error(error) from None
