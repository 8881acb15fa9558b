"""The gRPC port. Its core accepts connections by itself, so they are found among our sockets."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

import grpc

from stagemesh.budget import BUDGET
from stagemesh.limits import KIB, MIB
from stagemesh.process.descriptors import (
    MAX_IDLE,
    UNUSED_TIMEOUTS,
    YOUNG_SECONDS,
    Room,
    least_useful,
)
from stagemesh.process.grpc_calls import Methods
from stagemesh.process.grpc_connection import Connection
from stagemesh.process.sockets import Borrowed, Peer, bind, has_byte_counts, peer_of, sockets_at
from stagemesh.wire.channels import PATIENT_OPTIONS, SERVER_OPTIONS, join_address, split_address
from stagemesh.wire.waiting import first_of

# What a call may send ahead. A client's ping waits behind it, so on a slow link more would make
# the client give us up. A worker's callers are near, or do not ping.
_COORDINATOR_WINDOW, _WORKER_WINDOW = 256 * KIB, 4 * MIB
# What the kernel takes beyond what the network does. Our answer to a ping waits behind it.
_UNSENT_BYTES = 128 * KIB
_ROUND_SECONDS, _SEARCH_SECONDS = 0.2, 2
# When the port is full, this many of the newest connections are still given their moment.
_NEWEST = 32
_LONGEST_MS = 2**31 - 2
# Several short looks, since on a busy loop one long one may span a single turn.
_LULL_LOOKS, _LULL_LOOK_SECONDS, _LULL_WAIT_SECONDS = 4, 0.002, 0.5


class GrpcPort:
    def __init__(self, credentials: grpc.ServerCredentials | None, is_worker: bool) -> None:
        self.address = ""
        self.methods = Methods(self._connection_of)
        self.connections: dict[Peer, Connection] = {}
        self._credentials = credentials
        self._window = _WORKER_WINDOW if is_worker else _COORDINATOR_WINDOW
        self._can_count = has_byte_counts()
        # Without the counts only the core can notice a frozen peer, and a link needs that.
        self._is_patient = self._can_count or not is_worker
        self._servers: list[grpc.aio.Server] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._hosts: set[str] = set()
        self._listeners: list[int] = []
        self._news = asyncio.Event()

    async def start(self, listen: str, room: Room, is_shared: bool) -> None:
        self._room = room
        # gRPC does not say why it cannot bind, so a socket of our own finds out first.
        bind(listen, is_shared).close()
        host = split_address(listen)[0]
        self._hosts = {peer_of(str(each[4][0]), 0)[0] for each in socket.getaddrinfo(host, 0)}
        self._hosts |= {"::1"} if host == "localhost" else set()
        await self._listen(listen, room.for_grpc, is_shared)
        self._watch_listeners()
        self._tasks += map(asyncio.create_task, (self._keep_searching(), self._keep_looking()))

    async def _listen(self, address: str, most: int, shares_port: bool) -> None:
        timeout = BUDGET.client_timeout * 1000
        options = {
            **dict(SERVER_OPTIONS),
            **(PATIENT_OPTIONS if self._is_patient else {}),
            **({"grpc.so_reuseport": 1} if shares_port else {}),
            "grpc.http2.lookahead_bytes": self._window,
            "grpc.max_allowed_incoming_connections": min(most, _LONGEST_MS),
            "grpc.server_handshake_timeout_ms": int(min(timeout, _LONGEST_MS)),
            "grpc.max_connection_idle_ms": int(min(UNUSED_TIMEOUTS * timeout, _LONGEST_MS)),
        }
        server = grpc.aio.server(handlers=[self.methods], options=list(options.items()))
        if self._credentials is None:
            port = server.add_insecure_port(address)
        else:
            port = server.add_secure_port(address, self._credentials)
        self.address = join_address(split_address(address)[0], port)
        await server.start()
        self._servers.append(server)

    def _sockets(self) -> list[tuple[Peer | None, Borrowed]]:
        return list(sockets_at(self._hosts, split_address(self.address)[1]))

    def _watch_listeners(self) -> None:
        for peer, listener in self._sockets():
            if peer is None:
                self._listeners.append(os.dup(listener.fileno()))
                with contextlib.suppress(OSError, AttributeError):
                    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)

    def _unwatch_listeners(self) -> None:
        while self._listeners:
            asyncio.get_running_loop().remove_reader(self._listeners[-1])
            os.close(self._listeners.pop())

    def _connection_of(self, name: str) -> Connection:
        if (connection := self.connections.get(peer := _peer(name))) is None:
            connection = self.connections[peer] = Connection(self._window)
            self._news.set()
        return connection

    async def _keep_searching(self) -> None:
        loop = asyncio.get_running_loop()

        def search() -> tuple[dict[Any, Borrowed], float]:
            started = time.thread_time()
            return dict(self._sockets()), time.thread_time() - started

        # On a thread, since each system call may have to wait for the GIL afterwards.
        with ThreadPoolExecutor(1, "sockets") as thread:
            while True:
                for listener in self._listeners:
                    loop.add_reader(listener, self._news.set)
                timer = loop.call_later(_SEARCH_SECONDS, self._news.set)
                await self._news.wait()
                timer.cancel()
                for listener in self._listeners:
                    loop.remove_reader(listener)
                await asyncio.sleep(0.01)  # For the core to accept it.
                self._news.clear()
                began = time.monotonic()
                found, cost = await loop.run_in_executor(thread, search)
                found.pop(None, None)
                self._take_in(found, began)
                await asyncio.sleep(8 * cost)

    def _take_in(self, found: dict[Peer, Borrowed], began: float) -> None:
        for peer, connection in tuple(self.connections.items()):
            # One that a call has shown us may be newer than the search.
            is_gone = not connection.socket.is_same() if connection.socket else peer not in found
            if (
                is_gone
                and not connection.calls
                and (connection.socket or connection.used_at < began)
            ):
                del self.connections[peer]
        for peer, its_socket in found.items():
            if peer not in self.connections:
                self.connections[peer] = Connection(self._window)
            self.connections[peer].adopt(its_socket)
        if len(found) > self._room.grpc + _NEWEST:  # More are likely to have come since.
            self._news.set()
        self._room.grpc = len(found)
        self._make_room()

    def _make_room(self) -> None:
        """The core turns newcomers away when it is full, so it is kept from getting there."""
        room, now = self._room, time.monotonic()
        most = min(room.for_grpc, room.total - room.http)
        if room.grpc <= min(most * 3 // 4, MAX_IDLE):
            return
        idle = [each for each in self.connections.values() if each.socket and not each.is_working]
        spared = [each for each in idle if each.used_at > now - YOUNG_SECONDS]
        if room.grpc > most * 7 // 8:
            spared = sorted(spared, key=lambda each: each.used_at)[-_NEWEST:]
        excess = max(room.grpc - most * 5 // 8, len(idle) - MAX_IDLE)
        for connection in set(least_useful(idle, excess)).difference(spared):
            if not connection.is_behind:
                connection.sever()
                self._news.set()
        if spared:
            self._news.set()

    async def _keep_looking(self) -> None:
        last = time.monotonic()
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            now = time.monotonic()
            step, last = min(now - last, 1), now
            for each in tuple(self.connections.values()):
                if each.calls or each.begun or (self.methods.is_draining and each.is_trusted):
                    each.look(now, step, self._can_count)

    async def send_clients_away(self, keeps_port: bool) -> None:
        """Sends GOAWAY. With `keeps_port` a second server takes those who have nowhere else to go.

        The core sends GOAWAY only as it stops, and a drain still serves Cancel and health.
        """
        with contextlib.suppress(OSError, RuntimeError):  # Then clients stay, and are refused.
            if not self._listeners:
                return
            # First, since those who reach the second server get no GOAWAY.
            await first_of(self._lull(), timeout=_LULL_WAIT_SECONDS)
            if keeps_port:
                for listener in self._listeners:
                    Borrowed(listener).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                working = sum(each.is_working for each in self.connections.values())
                await self._listen(self.address, max(self._room.for_grpc - working, _NEWEST), True)
            self._unwatch_listeners()
            self._tasks.append(asyncio.create_task(self._servers[0].stop(_LONGEST_MS // 1000)))

    async def _lull(self) -> None:
        """The core hands us one call at a time, and cancels those that it has left as it stops."""
        await asyncio.sleep(0.03)  # For the core to read what has come.
        quiet = 0
        while quiet < _LULL_LOOKS:
            taken = self.methods.calls_taken
            await asyncio.sleep(_LULL_LOOK_SECONDS)
            quiet = quiet + 1 if taken == self.methods.calls_taken else 0

    @property
    def is_busy(self) -> bool:
        return any(
            any(call.is_trusted for call in each.calls) or each.is_behind
            for each in self.connections.values()
            if not each.is_peer  # Its link stays open without work.
        )

    async def stop(self) -> None:
        self.methods.is_draining = False
        self._unwatch_listeners()
        for peer, its_socket in self._sockets() if self._servers else ():
            known = peer and self.connections.get(peer)
            if peer and not (known and (known.is_trusted or known.calls)):
                its_socket.sever()  # The core would wait for it to answer a ping.
        # The grace lets the last statuses leave.
        await asyncio.gather(*(server.stop(0.5) for server in self._servers))
        for task in self._tasks:
            task.cancel()


@functools.lru_cache(1024)
def _peer(name: str) -> Peer:
    """From gRPC's name for it, such as ipv6:%5B::1%5D:50051."""
    try:
        return peer_of(*split_address(unquote(name.partition(":")[2])))
    except ValueError:  # The call was over before it began.
        return name, 0
