"""A Unix socket that carries a link's messages when both ends are on one host.

A message through grpc.aio passes three threads at each end and costs ten times as much. The gRPC
stream stays open beside the socket: it authenticated the peer, and its pings notice a frozen one.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Callable
from typing import Any

from stagemesh.limits import MIB
from stagemesh.v1.stage_pb2 import ShortcutOffer

# A request's params, with their files, go in one message.
_MAX_MESSAGE_BYTES = 16 * MIB


def is_enabled() -> bool:
    return os.environ.get("STAGEMESH_SAME_HOST") != "0"


def _socket() -> socket.socket:
    """Raises OSError but on Linux, since no other system has the abstract namespace."""
    if not hasattr(socket, "SOCK_NONBLOCK"):
        raise OSError("this system has no abstract Unix sockets")
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def _address(offer: ShortcutOffer) -> bytes:
    # In the abstract namespace, so there is no file to leave behind.
    return b"\0stagemesh-" + offer.name.hex().encode()


class Listener:
    """The dialler's side. Any local user can connect, but only the peer knows the secret."""

    def __init__(self) -> None:
        self.offer = ShortcutOffer(name=secrets.token_bytes(16), secret=secrets.token_bytes(16))
        self._socket = _socket()
        try:
            self._socket.bind(_address(self.offer))
            self._socket.listen()
        except OSError:
            self._socket.close()
            raise

    def accept(self) -> socket.socket:
        """The peer connects before it answers the offer, so this does not wait."""
        while True:
            connection, _ = self._socket.accept()
            try:
                secret = connection.recv(len(self.offer.secret), socket.MSG_DONTWAIT)
            except OSError:
                secret = b""
            if secrets.compare_digest(secret, self.offer.secret):
                return connection
            connection.close()

    def close(self) -> None:
        self._socket.close()


def connect(offer: ShortcutOffer) -> socket.socket | None:
    """None unless the dialler is on this host."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as unless_connected:
        connection = unless_connected.enter_context(_socket())
        connection.connect(_address(offer))
        connection.sendall(offer.secret)
        unless_connected.pop_all()
        return connection
    return None


class Shortcut(asyncio.Protocol):
    """Each message follows its length. Callbacks and not tasks, whose wake-ups cost every hop.

    `take` gives the next message to send, or None until the next `wake`.
    """

    def __init__(self, receive: Callable[[bytes], None], take: Callable[[], bytes | None]) -> None:
        self._receive = receive
        self._take = take
        self._loop = asyncio.get_running_loop()
        self._over: asyncio.Future[None] = self._loop.create_future()
        self._transport: Any = None
        self._unread = bytearray()
        self._paused = True
        self._flush_is_due = False

    async def run(self, connection: socket.socket) -> None:
        """Returns when the peer has gone, and raises what a callback raised."""
        transport, _ = await self._loop.create_unix_connection(lambda: self, sock=connection)
        try:
            await self._over
        finally:
            transport.abort()

    def wake(self) -> None:
        if not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        try:
            while (
                not (self._paused or self._transport.is_closing())
                and (data := self._take()) is not None
            ):
                self._transport.write(len(data).to_bytes(4) + data)
        except Exception as error:
            self._end(error)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        try:
            if not unread and int.from_bytes(data[:4]) == len(data) - 4 and not self._over.done():
                return self._receive(data[4:])  # One whole message, as most reads are.
            unread += data
            while len(unread) >= 4 and not self._over.done():
                size = int.from_bytes(unread[:4])
                if size > _MAX_MESSAGE_BYTES:
                    raise ValueError(f"a message of {size} bytes")
                if len(unread) < 4 + size:
                    return
                message = bytes(memoryview(unread)[4 : 4 + size])
                del unread[: 4 + size]
                self._receive(message)
        except Exception as error:
            self._end(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self.resume_writing()

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self.wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(None)

    def _end(self, error: Exception | None) -> None:
        if self._over.done():
            return
        if error is None:
            self._over.set_result(None)
        else:
            self._over.set_exception(error)
