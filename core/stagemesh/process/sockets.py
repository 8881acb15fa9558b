"""What the kernel knows of this process's TCP sockets, among them those that gRPC's core owns."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
import sys
import termios
from collections.abc import Iterator
from typing import Any

from stagemesh.wire.channels import split_address

Peer = tuple[str, int]

_IS_LINUX = sys.platform == "linux"
_TCP_INFO = getattr(socket, "TCP_INFO", None) if _IS_LINUX else None
# tcpi_bytes_acked and tcpi_bytes_received, in Linux's struct tcp_info.
_COUNTS = struct.Struct("120xQQ")
# Python has no names for these. The first is Linux's, and the second macOS's.
_SO_COOKIE, _SO_NWRITE = 57, 0x1024
_GUESSED_DESCRIPTORS = 4096


class ListenError(Exception):
    """An address could not be bound."""


def bind(address: str, is_shared: bool = False) -> socket.socket:
    try:
        host, port = split_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024, reuse_port=is_shared)
    except (OSError, ValueError) as error:
        raise ListenError(f"cannot listen on {address}: {error}") from None


def reserve(address: str) -> socket.socket:
    """Keeps the address for those who `bind` it as shared. It takes no connection itself.

    Any other `bind` fails, also while none of those listens, and so does a second `reserve`.
    """
    with bind(address) as first:
        first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        kept = socket.socket(first.family)
        if first.family == socket.AF_INET6:
            kept.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        # The second is for connections that an earlier server has left in TIME_WAIT.
        for option in (socket.SO_REUSEPORT, socket.SO_REUSEADDR):
            kept.setsockopt(socket.SOL_SOCKET, option, 1)
        kept.bind(first.getsockname())
        kept.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        return kept


def byte_counts(connection: socket.socket) -> tuple[int, int] | None:
    """How many bytes the next host has acknowledged, and how many have come from it."""
    with contextlib.suppress(OSError, struct.error):
        if _TCP_INFO is not None:
            info = connection.getsockopt(socket.IPPROTO_TCP, _TCP_INFO, _COUNTS.size)
            return _COUNTS.unpack(info)
    return None


def has_byte_counts() -> bool:
    """Some sandboxes answer TCP_INFO with zeros, so this tries it."""
    with (
        contextlib.suppress(OSError),
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), 1) as near,
        listener.accept()[0] as far,
    ):
        far.sendall(b"?")
        near.recv(1)
        return (byte_counts(near) or (0, 0))[1] > 0
    return False


def unsent_bytes(connection: socket.socket) -> int:
    """Those that the kernel holds for the peer, or 0 where it does not say."""
    with contextlib.suppress(OSError, ValueError):
        if _IS_LINUX:
            return struct.unpack("i", fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))[0]
        if sys.platform == "darwin":
            return connection.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
    return 0


def peer_of(host: str, port: int) -> Peer:
    """In one spelling, since a socket for both families gives IPv4 addresses as IPv6 ones."""
    return host.partition("%")[0].removeprefix("::ffff:"), port


class Borrowed(socket.socket):
    """Another's socket. Its owner may close it at any time, and its number may then be reused."""

    def __init__(self, descriptor: int) -> None:
        # With this flag, Python leaves the socket's mode alone whatever the default timeout is.
        super().__init__(type=socket.SOCK_STREAM | _NONBLOCK, fileno=descriptor)
        self.identity = _identity(self)

    def __del__(self) -> None:
        self.detach()

    def is_same(self) -> bool:
        return _identity(self) == self.identity

    def sever(self) -> None:
        """Its owner then reads the end of the connection, and closes it."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            target: socket.socket = self
            with contextlib.suppress(OSError):  # A copy cannot become another after the check.
                if self.is_same():
                    target = Borrowed(os.dup(self.fileno()))
                    stack.callback(os.close, target.fileno())
            if _identity(target) == self.identity:
                target.shutdown(socket.SHUT_RDWR)


_NONBLOCK = getattr(socket, "SOCK_NONBLOCK", 0)


def _identity(connection: socket.socket) -> Any:
    with contextlib.suppress(OSError):
        if _IS_LINUX:  # Unlike the names, this keeps the GIL, which a stage may be slow to return.
            return connection.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8)
    with contextlib.suppress(OSError):
        return connection.getsockname(), connection.getpeername()
    return None


def sockets_at(hosts: set[str], port: int) -> Iterator[tuple[Peer | None, Borrowed]]:
    """Our TCP sockets with that local address, each with its peer. A listener has none."""
    is_any = any(ipaddress.ip_address(host).is_unspecified for host in hosts)
    for descriptor in _descriptors():
        try:
            found = Borrowed(descriptor)
            if found.family not in (socket.AF_INET, socket.AF_INET6):
                continue
            host, its_port = peer_of(*found.getsockname()[:2])
            if its_port != port or not (is_any or host in hosts):
                continue
            if found.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_STREAM:
                continue
            yield None if _listens(found) else peer_of(*found.getpeername()[:2]), found
        except (OSError, TypeError, ValueError):  # It is no socket, or has just become another.
            continue


def _listens(found: socket.socket) -> bool:
    try:
        return bool(found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:  # macOS does not say.
        return False


def _descriptors() -> Iterator[int]:
    try:
        return map(int, os.listdir("/dev/fd"))
    except OSError:
        return iter(range(_GUESSED_DESCRIPTORS))
