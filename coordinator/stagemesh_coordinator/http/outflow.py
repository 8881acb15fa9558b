"""The bytes of a response that have yet to leave the process, and their deadline."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
from typing import Any

from aiohttp import web

from stagemesh.budget import Hold, read_nothing
from stagemesh.errors import MeshError
from stagemesh.limits import KIB
from stagemesh.process.sockets import byte_counts, unsent_bytes
from stagemesh_coordinator.tasks.account import ACCOUNT

PIECE_BYTES = 128 * KIB
_POLL_SECONDS = (0.001, 0.05)
_ROOMY_BYTES = 32 * KIB


class Outflow:
    """In its block, a client that takes nothing for `stall_timeout` is cut off."""

    def __init__(self, request: web.Request, stall_timeout: float) -> None:
        self.stall_timeout = stall_timeout
        self._request, self._protocol = request, request.protocol
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._hold = Hold(self._cut_off)
        self._period = min(1, stall_timeout / 8)
        self._moved_at = self._loop.time()
        self._taken = self._seen = self._acknowledged = self._buffered = self._counted = 0

    def __enter__(self) -> Outflow:
        self._timer = self._loop.call_later(self._period, self._watch)
        return self

    def __exit__(self, *_: Any) -> None:
        self._timer.cancel()
        self._hold.close()
        if self.buffered():  # It would stay for as long as the client keeps the connection.
            self.abort()
        del self._task, self._request, self._hold

    def buffered(self) -> int:
        transport = self._protocol.transport
        return transport.get_write_buffer_size() if transport else 0

    def progress(self) -> int:
        """Grows while the client reads. Our own buffer alone would move only by megabytes."""
        counts = (link := self._socket()) and byte_counts(link)
        acknowledged, buffered = counts[0] if counts else 0, self.buffered()
        self._taken += max(acknowledged - self._acknowledged, self._buffered - buffered, 0)
        self._acknowledged, self._buffered = acknowledged, buffered
        return self._taken

    async def write(self, data: bytes) -> None:
        """For much at once. A transport would copy it all, and one with TLS would hide it too."""
        for at in range(0, len(data), PIECE_BYTES):
            await self._request.writer.write(data[at : at + PIECE_BYTES])
            await asyncio.sleep(0)

    def count(self, size: int) -> None:
        """For what waits to be written. A negative size takes it off again."""
        self._hold.resize(self._hold.size + size)

    async def flush(self) -> None:
        delay, longest = _POLL_SECONDS
        await asyncio.sleep(0)  # uvloop writes at the end of a round.
        while self._unsent():
            await asyncio.sleep(delay)
            delay = min(2 * delay, longest)

    def abort(self, with_reset: bool = True) -> None:
        """A reset also frees the kernel's buffer, and no client can take it for an end."""
        if transport := self._protocol.transport:
            if with_reset:
                self.set_option(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            transport.abort()

    def set_option(self, level: int, name: int, value: int | bytes) -> None:
        if link := self._socket():
            with contextlib.suppress(OSError):
                link.setsockopt(level, name, value)

    def _socket(self) -> Any:
        if (transport := self._protocol.transport) and not transport.is_closing():
            return transport.get_extra_info("socket")
        return None

    def _unsent(self) -> int:
        """TLS tells nothing of the buffer below it, which is empty unless the kernel's is full."""
        link = self._request.secure and self._socket()
        below = unsent_bytes(link) if link else 0
        return self.buffered() + (below if below > _ROOMY_BYTES else 0)

    def _watch(self) -> None:
        self._timer = self._loop.call_later(self._period, self._watch)
        now, unsent = self._loop.time(), self._unsent()
        if self._seen != self.progress():
            self._seen, self._moved_at = self._taken, now
            self._request[ACCOUNT].note_reading(self.stall_timeout / 4)
        elif not unsent:
            self._moved_at = now
        elif now - self._moved_at > self.stall_timeout:
            return self._cut_off(read_nothing(self.stall_timeout))
        try:
            self.count(unsent - self._counted)
            self._counted = unsent
        except MeshError as error:
            self._cut_off(error)

    def _cut_off(self, error: MeshError) -> None:
        self._timer.cancel()
        if self._task is not None:
            self._task.cancel(error)
        self.abort()


OUTFLOW = web.RequestKey("outflow", Outflow)
