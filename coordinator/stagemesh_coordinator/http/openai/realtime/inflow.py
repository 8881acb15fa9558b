"""Takes a connection's input away from aiohttp, once it is a WebSocket."""

from __future__ import annotations

import asyncio
import math
import time
from typing import Any

from aiohttp import web

from stagemesh.limits import KIB
from stagemesh.wire.signal import Signal

_AHEAD_BYTES = 64 * KIB


class Inflow(asyncio.Protocol):
    """Adds what comes to `unread`, and holds the client back while much is there."""

    def __init__(self, request: web.Request, unread: bytearray) -> None:
        if request.transport is None:
            raise ConnectionResetError
        self._transport, self._unread = request.transport, unread
        self._others: Any = self._transport.get_protocol()
        self._transport.set_protocol(self)
        self._came = Signal()
        self._heard_at = time.monotonic()
        self._is_paused = False
        # What an eager client sent right behind its handshake.
        early, request.protocol._message_tail = request.protocol._message_tail, b""
        unread += early

    @property
    def heard_at(self) -> float:
        """A client that we hold back cannot be heard."""
        return math.inf if self._is_paused else self._heard_at

    async def more(self) -> int:
        """Says how many bytes came."""
        before = len(self._unread)
        if self._is_paused:
            self._is_paused, self._heard_at = False, time.monotonic()
            self._transport.resume_reading()
        await self._came.wait()
        return len(self._unread) - before

    def data_received(self, data: bytes) -> None:
        self._unread += data
        self._heard_at = time.monotonic()
        self._came.notify()
        if len(self._unread) > _AHEAD_BYTES:
            self._is_paused = True
            self._transport.pause_reading()

    def eof_received(self) -> bool | None:
        return self._others.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._others.connection_lost(error)

    def pause_writing(self) -> None:
        self._others.pause_writing()

    def resume_writing(self) -> None:
        self._others.resume_writing()
