"""gRPC calls from a coordinator to a worker, made on the event loop itself.

In grpc.aio a message wakes three or four threads before Python sees it, which costs more than all
else that a coordinator does for a token. Here the loop reads the socket, and the message is handled
in that callback. The loop also answers the pings, so this is not for a worker, whose stage may
block its loop.
"""

from __future__ import annotations

import asyncio
import ssl
from collections import deque
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import grpc
from grpc import StatusCode

from stagemesh.limits import MAX_MESSAGE_BYTES
from stagemesh.wire.channels import split_address
from stagemesh.wire.http2 import Connection, Stream
from stagemesh.wire.signal import Signal

_CONNECT_SECONDS = 5
_CODES = {str(code.value[0]): code for code in StatusCode}
# Whether the message is compressed, and its length.
_PREFIX_BYTES = 5


class LoopChannel:
    """It connects for its first call, and again after a GOAWAY."""

    def __init__(self, address: str, server_name: str, tls: ssl.SSLContext | None) -> None:
        self._address = address
        self._server_name = server_name.rstrip(".") if tls else None
        self._tls = tls
        self._connections: list[Connection] = []
        self._connecting = asyncio.Lock()
        self._is_closed = False

    def call(self, method: str, answer: Any, metadata: tuple[tuple[str, str], ...]) -> LoopCall:
        """`answer` is the class of the messages that come back. The first write starts it."""
        headers = [
            (":method", "POST"),
            (":scheme", "https" if self._tls else "http"),
            (":path", f"/stagemesh.v1.StageService/{method}"),
            (":authority", self._server_name or self._address),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
        ]
        return LoopCall(self, [*headers, *metadata], answer.FromString)

    async def connection(self) -> Connection:
        async with self._connecting, asyncio.timeout(_CONNECT_SECONDS):
            if not (self._connections and self._connections[-1].takes_streams):
                _, connection = await asyncio.get_running_loop().create_connection(
                    Connection,
                    *split_address(self._address),
                    ssl=self._tls,
                    server_hostname=self._server_name,
                )
                self._connections.append(connection)
            if self._is_closed:
                self.close()
            if not self._connections[-1].takes_streams:
                raise ConnectionError("it closed the connection")
            return self._connections[-1]

    def close(self) -> None:
        self._is_closed = True
        for connection in self._connections:
            connection.close("the channel was closed")


class LoopCall(Stream):
    """Used as grpc.aio's call with two streams is, and fails with the same error."""

    def __init__(
        self, channel: LoopChannel, headers: list[tuple[str, str]], parse: Callable[[bytes], Any]
    ) -> None:
        super().__init__()
        self._channel, self._request_headers, self._parse = channel, headers, parse
        self._connection: Connection | None = None
        self._unread = bytearray()
        self._messages: deque[bytes] = deque()
        self._handle: Callable[[bytes], object] = self._keep
        self._code: StatusCode | None = None
        self._details = ""
        self._error: Exception | None = None
        self._news = Signal()

    async def write(self, message: Any, is_last: bool = False) -> None:
        """If the call has failed, it is the next read that says so."""
        if self._connection is None:
            try:
                self._connection = await self._channel.connection()
            except OSError as error:
                return self.end(f"failed to connect: {str(error) or 'it did not answer'}")
            self._connection.open(self, self._request_headers)
        data = message.SerializeToString()
        await self._connection.send(self, len(data).to_bytes(_PREFIX_BYTES) + data, is_last)

    async def read(self) -> Any:
        while not self._messages and self._code is None:
            await self._news.wait()
        if self._messages:
            return self._parse(self._messages.popleft())
        if self._error is not None:
            raise self._error
        if self._code is not None and self._code is not StatusCode.OK:
            none = grpc.aio.Metadata()
            raise grpc.aio.AioRpcError(self._code, none, none, self._details, "")
        return grpc.aio.EOF

    async def hand_each(self, handle: Callable[[bytes], None]) -> None:
        """Calls it with every message from now on, unparsed, and raises what it raises."""
        while self._messages:
            handle(self._messages.popleft())
        self._handle = handle
        await self.read()

    async def code(self) -> StatusCode | None:
        return self._code

    async def details(self) -> str:
        return self._details

    def cancel(self) -> None:
        if self._connection is not None:
            self._connection.cancel(self)

    def receive(self, data: bytes) -> None:
        unread = self._unread
        try:
            if not unread and int.from_bytes(data[:_PREFIX_BYTES]) == len(data) - _PREFIX_BYTES:
                self._handle(data[_PREFIX_BYTES:])  # One whole message, as a token is.
                return
            unread += data
            while len(unread) >= _PREFIX_BYTES and self._code is None:
                # We offer no compression, so that flag too makes it too large.
                end = _PREFIX_BYTES + int.from_bytes(unread[:_PREFIX_BYTES])
                if end > MAX_MESSAGE_BYTES:
                    self.cancel()
                    self._details = "its answer is not a worker's, and may be a proxy's error page"
                    return
                if len(unread) < end:
                    return
                message = bytes(unread[_PREFIX_BYTES:end])
                del unread[:end]
                self._handle(message)
        except Exception as error:
            self._error = error
            self.cancel()

    def end(self, why: str) -> None:
        self._code = _CODES.get(self.headers.get("grpc-status", ""), StatusCode.UNAVAILABLE)
        self._details = why or unquote(self.headers.get("grpc-message", ""))
        self._handle = id  # Whoever handled the messages refers to us.
        self._news.notify()

    def _keep(self, message: bytes) -> None:
        self._messages.append(message)
        self._news.notify()
