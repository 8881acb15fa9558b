"""The HTTP port. It accepts connections itself, so that it can wait, and close the useless ones."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
import struct
import time
from typing import Any

from aiohttp import hdrs, web

from stagemesh.budget import BUDGET
from stagemesh.limits import KIB, MIN_BYTES_PER_SECOND
from stagemesh.process.descriptors import (
    MAX_IDLE,
    UNUSED_TIMEOUTS,
    YOUNG_SECONDS,
    Room,
    least_useful,
)
from stagemesh.process.sockets import bind, byte_counts, unsent_bytes
from stagemesh.telemetry.malformed import cause_of
from stagemesh.wire.channels import join_address, split_address

_MAX_HEAD_BYTES = 64 * KIB
_HEAD_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n\r\n"
    b"a request's head may have up to %d bytes\n" % _MAX_HEAD_BYTES
)
_ROUND_SECONDS = 0.25
# A client's first bytes follow its connecting at once.
_MUTE_SECONDS = 0.05
# For a handler that has been told to end, and has to say so.
_LAST_WORDS_SECONDS = 1.5
_NEVER = 10**9


class Connection(web.RequestHandler):
    """It is made before its TLS handshake, which has to fit in the time for the first head."""

    def __init__(self, server: Any, accepted: socket.socket, others: set[Connection]) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=_NEVER,
            # aiohttp would inflate even a body that it drops, without a pause.
            auto_decompress=False,
            # This also bounds how many pieces of a chunked body it parses in one go.
            read_bufsize=4 * KIB,
        )
        self.is_trusted = False
        self.used_at = time.monotonic()
        self.due = self.used_at + BUDGET.client_timeout
        self.is_handling = False
        # Whether the latest request got past the check of the token.
        self.is_for_client = False
        # Whether some of an answer may not have reached the client.
        self.is_sending = False
        self.body: Any = None
        self._accepted = accepted
        self._others = others
        self._wire: Any = None
        self._progress: object = None
        # The bytes that have come since the last request began or ended.
        self._fresh = 0
        self._checking: asyncio.Task[None] | None = None
        others.add(self)
        self.opening: asyncio.Task[None] | None = None

    async def open(self, tls: ssl.SSLContext | None) -> None:
        options: Any = {"ssl": tls, "ssl_handshake_timeout": _NEVER} if tls else {}
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: self, self._accepted, **options)
        except OSError:
            self._others.discard(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._wire = transport  # aiohttp forgets it on closing, however much it still holds.
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._others.discard(self)
        self._wire = self.body = None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.is_receiving:
            self._fresh += len(data)
            if self.is_for_client and self._fresh >= MIN_BYTES_PER_SECOND:
                self._fresh, self.used_at = 0, time.monotonic()
        elif data and not self.is_handling:
            if self.body is not None:  # A new head begins.
                self.body, self._fresh = None, 0
                self.due = time.monotonic() + BUDGET.client_timeout
            self._fresh += len(data)
            if self._fresh > _MAX_HEAD_BYTES and self._checking is None:
                self._checking = asyncio.create_task(self._refuse_long_head())
        super().data_received(data)

    async def _refuse_long_head(self) -> None:
        for _ in range(4):  # If the bytes were a head and a body, its handler starts by then.
            await asyncio.sleep(0.01)
        self._checking = None
        if self.body is None and self._fresh > _MAX_HEAD_BYTES and self.transport:
            self.transport.write(_HEAD_TOO_LARGE)
            self.force_close()

    def handle_error(
        self, request: Any, status: int = 500, exc: Any = None, message: str | None = None
    ) -> web.StreamResponse:
        # aiohttp's own words quote the request, token and all.
        return super().handle_error(request, status, exc, cause_of(exc) or message)

    def begin(self, request: web.BaseRequest) -> None:
        self.is_handling, self.is_for_client = True, False
        self.body, self._fresh = request.content, 0
        if self._checking is not None:  # Or it would judge the next request before its handler.
            self._checking.cancel()
            self._checking = None
        self.due = time.monotonic() + BUDGET.client_timeout

    def end(self) -> None:
        now = time.monotonic()
        self.is_handling, self.is_sending, self._progress = False, True, None
        self.due = now + UNUSED_TIMEOUTS * BUDGET.client_timeout
        if self.is_for_client:
            self.used_at = now

    def trust(self) -> None:
        self.is_trusted = self.is_for_client = True
        self.used_at = time.monotonic()

    @property
    def has_spoken(self) -> bool:
        counts = byte_counts(self._accepted)
        return counts is None or counts[1] > 0

    @property
    def is_receiving(self) -> bool:
        return self.body is not None and not self.body.is_eof()

    @property
    def is_working(self) -> bool:
        """Half a body is no work, but one that keeps coming is among the last to be closed."""
        if self.is_for_client and self.is_handling:
            return not self.is_receiving
        return self.is_for_client and self.is_sending and self._has_unsent()

    def _has_unsent(self) -> bool:
        held = self._wire.get_write_buffer_size() if self._wire else 0
        return bool(held or unsent_bytes(self._accepted))

    def follow_answer(self, now: float) -> None:
        """TLS hides a buffer, so an answer has left only when nothing is unsent or has moved."""
        held = self._wire.get_write_buffer_size() if self._wire else 0
        counts = byte_counts(self._accepted)
        progress = (held + unsent_bytes(self._accepted), counts and counts[0])
        if progress == self._progress:
            self.is_sending = bool(progress[0])
        elif progress[0] and self.is_for_client:
            self.due = now + UNUSED_TIMEOUTS * BUDGET.client_timeout
        self._progress = progress

    def cut(self) -> None:
        self._others.discard(self)
        with contextlib.suppress(OSError):
            if self.is_handling or self._has_unsent():
                # A reset, or an answer to HTTP/1.0, which has no other end, would look whole.
                self._accepted.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
            if self._wire is None:
                self._accepted.shutdown(socket.SHUT_RDWR)
        if self._wire is not None:
            self._wire.abort()


class HttpPort:
    def __init__(self, app: web.Application, tls: ssl.SSLContext | None) -> None:
        self.address = ""
        self.connections: set[Connection] = set()
        # While it is set, each answer is its connection's last.
        self.is_draining = False
        self._app = app
        self._tls = tls
        self._runner: web.AppRunner | None = None
        self._tasks: list[asyncio.Task[None]] = []
        app.on_response_prepare.append(self._on_response)

    async def start(self, address: str, room: Room, is_shared: bool) -> None:
        self._room = room
        self._listener = bind(address, is_shared)
        self._listener.setblocking(False)
        self.address = join_address(split_address(address)[0], self._listener.getsockname()[1])
        self._runner = web.AppRunner(self._app, shutdown_timeout=1, handler_cancellation=True)
        await self._runner.setup()
        server: Any = self._runner.server
        handle = server.request_handler

        async def handle_and_note(request: Any) -> web.StreamResponse:
            connection = request.protocol
            connection.begin(request)
            try:
                return await handle(request)
            finally:
                connection.end()

        server.request_handler = handle_and_note
        self._tasks += map(asyncio.create_task, (self._accept(server), self._keep_looking()))

    async def _on_response(self, _: web.Request, response: web.StreamResponse) -> None:
        if self.is_draining and response.status != 101:
            response.force_close()
            response.headers[hdrs.CONNECTION] = "close"

    async def _accept(self, server: Any) -> None:
        """Those that there is no place for wait in the kernel, where they cost no descriptor."""
        loop = asyncio.get_running_loop()
        while True:
            places = self._make_room()
            try:
                for _ in range(places):
                    accepted, _ = await loop.sock_accept(self._listener)
                    connection = Connection(server, accepted, self.connections)
                    connection.opening = asyncio.create_task(connection.open(self._tls))
                    self._room.http = len(self.connections)
            except OSError:
                places = 0
            await asyncio.sleep(0 if places else 0.05)

    def _make_room(self) -> int:
        """Returns how many more to take. Only those that work may exceed HTTP's own share."""
        room, connections = self._room, self.connections
        share = min(room.for_http, MAX_IDLE)
        batch = max(share // 8, 1)
        if len(connections) + batch <= share:
            return batch
        idle = [each for each in connections if not each.is_working]
        for_grpc = min(room.grpc + room.total // 16, room.for_grpc)
        places = min(share - len(idle), room.total - for_grpc - len(connections))
        now = time.monotonic()
        for connection in least_useful(idle, batch - places):
            if now - connection.used_at > (
                YOUNG_SECONDS if connection.has_spoken else _MUTE_SECONDS
            ):
                connection.cut()
                places += 1
        return min(max(places, 0), batch)

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            now = time.monotonic()
            for connection in tuple(self.connections):
                if connection.is_sending and not connection.is_handling:
                    connection.follow_answer(now)
                if connection.due < now and not (
                    connection.is_handling and connection.is_for_client
                ):
                    connection.cut()
            self._room.http = len(self.connections)

    def close_unused(self) -> None:
        """Those between requests. Any other will be told to close with its answer."""
        for each in tuple(self.connections):
            is_between = each.body is not None and not (each.is_handling or each.is_receiving)
            if is_between and not self._is_in_flight(each):
                each.cut()

    @property
    def is_busy(self) -> bool:
        return any(map(self._is_in_flight, self.connections))

    def _is_in_flight(self, connection: Connection) -> bool:
        """A client that is still sending its body would not get to read our refusal."""
        if not connection.is_for_client:
            return False
        if connection.is_sending and not connection.is_handling:
            connection.follow_answer(time.monotonic())
        return connection.is_handling or connection.is_sending or connection.is_receiving

    async def stop_listening(self) -> None:
        if self._tasks:
            self._tasks[0].cancel()
            await asyncio.wait(self._tasks[:1])
            self._listener.close()

    async def stop(self) -> None:
        if self._runner is None:
            return
        for task in self._tasks:
            task.cancel()
        await self.stop_listening()
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        while self.is_busy and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for connection in tuple(self.connections):
            connection.cut()
        await self._runner.cleanup()
