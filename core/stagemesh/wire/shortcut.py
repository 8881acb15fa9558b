"""A Unix socket that carries a link's messages when both ends are on one host.

A message through grpc.aio passes three threads at each end and costs ten times as much. The gRPC
stream stays open beside the socket: it authenticated the peer, and its pings notice a frozen one.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import socket
from typing import Any

import grpc

from stagemesh.limits import MIB
from stagemesh.v1.stage_pb2 import ShortcutOffer

_MAX_MESSAGE_BYTES = 4 * MIB


def is_enabled() -> bool:
    return os.environ.get("STAGEMESH_SAME_HOST") != "0"


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def _address(offer: ShortcutOffer) -> bytes:
    # In the abstract namespace, so there is no file to leave behind.
    return b"\0stagemesh-" + offer.name.hex().encode()


class Listener:
    """The dialler's side. Any local user can connect, but only the peer knows the secret."""

    def __init__(self) -> None:
        self.offer = ShortcutOffer(name=secrets.token_bytes(16), secret=secrets.token_bytes(16))
        self._socket = _socket()
        self._socket.bind(_address(self.offer))
        self._socket.listen()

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
    connection = _socket()
    try:
        connection.connect(_address(offer))
        connection.sendall(offer.secret)
    except OSError:
        connection.close()
        return None
    return connection


class Shortcut:
    """Reads and writes as a gRPC stream does. Each message follows its length."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, inbound: Any):
        self._reader = reader
        self._writer = writer
        self._parse = inbound.FromString

    @classmethod
    async def open(cls, connection: socket.socket, inbound: Any) -> Shortcut:
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=MIB), inbound)

    async def read(self) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            if size > _MAX_MESSAGE_BYTES:
                raise ValueError(f"a message of {size} bytes")
            return self._parse(await self._reader.readexactly(size))
        except (EOFError, ConnectionError):
            return grpc.aio.EOF

    async def write(self, message: Any) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        data = message.SerializeToString()
        self._writer.write(len(data).to_bytes(4) + data)
        await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()
