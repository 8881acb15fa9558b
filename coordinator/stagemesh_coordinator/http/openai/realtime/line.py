"""An open WebSocket: whole messages in and out, each counted and timed, and its pings."""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import WebSocketError, WSCloseCode, WSMsgType, web

from stagemesh.budget import Hold, steadily
from stagemesh.errors import MeshError
from stagemesh.limits import KIB, MIB
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.http.body import MAX_BODY_MIB
from stagemesh_coordinator.http.openai.realtime.frames import Frames
from stagemesh_coordinator.http.openai.realtime.inflow import Inflow
from stagemesh_coordinator.http.outflow import OUTFLOW, PIECE_BYTES
from stagemesh_coordinator.http.templates import HOLE, quoted, template
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.patience import while_moving

# A ping waits behind our data, in buffers that we cannot see. So one goes out after every few
# messages, and a client that reads them answers all along, however far behind it is.
_PING_BYTES = 32 * KIB
# The time that a client is given for what lies between two pings.
_SLOWEST_BYTES_PER_SECOND = 16 * KIB
_LEAST_REST_SECONDS, _MOST_REST_SECONDS = 0.001, 0.5
# The work around a block, which is most of what a tiny frame costs.
_AROUND_SECONDS = 40e-6
# Of a frame's head. What is sent at once is under _PING_BYTES, so two bytes hold its length.
_WHOLE_TEXT, _TWO_BYTE_LENGTH = 0x81, 126


def event_template(event: dict[str, Any]) -> str:
    """Of an event with one hole, for `send_at_once`."""
    return template(json.dumps({"event_id": HOLE, **event}))


class Line:
    def __init__(self, request: web.Request, response: web.WebSocketResponse) -> None:
        self._request, self._response, self._outflow = request, response, request[OUTFLOW]
        self._frames = Frames(MAX_BODY_MIB * MIB)
        self._inflow = Inflow(request, self._frames.unread)
        self._reading, self._writing = _Share(), _Share()
        self._pings = self._pongs = 0
        # Bytes since the last ping, and the most that lie before any that is unanswered.
        self._unpinged = self._longest = 0
        self._has_said_close = False
        self._protocol = request.protocol
        self._event_number = secrets.randbits(95)
        if option := getattr(socket, "TCP_NOTSENT_LOWAT", None):
            # Or our answer to the client's own ping would wait behind megabytes.
            self._outflow.set_option(socket.IPPROTO_TCP, option, PIECE_BYTES)

    def progress(self) -> int:
        return self._outflow.progress() + self._pongs

    async def listen(
        self, handle: Callable[[str | bytes, Hold], Awaitable[None]], ready: Callable[[], Any]
    ) -> None:
        """Returns once the connection is closed. It awaits `ready` after each message."""
        try:
            while True:
                with Hold() as hold:
                    if (message := await self._receive(hold)) is None:
                        return await self._hang_up(WSCloseCode.OK, "")
                    with self._reading:
                        await handle(message, hold)
                    del message
                await ready()
        except WebSocketError as error:
            await self._hang_up(error.code, str(error))
        except MeshError as error:
            raise ApiError.of_sending(error) from None
        finally:
            self._frames.drop_messages()

    async def _receive(self, hold: Hold) -> str | bytes | None:
        """None is the client's close."""
        frames = self._frames
        while True:
            if not frames.unread and frames.is_between_messages:
                await self._inflow.more()
            if frames.can_step and (whole := await self._step()):
                break
            if frames.unread or not frames.is_between_messages:
                async with steadily("a message") as moved:
                    if whole := await self._the_rest(hold, moved):
                        break
        kind, data = whole
        hold.resize(len(data))
        if kind != WSMsgType.TEXT:
            return None if kind == WSMsgType.CLOSE else bytes(data)
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise WebSocketError(WSCloseCode.INVALID_TEXT, "a text is not UTF-8") from None

    async def _the_rest(
        self, hold: Hold, moved: Callable[[int], None]
    ) -> tuple[int, bytearray] | None:
        frames = self._frames
        while frames.unread or not frames.is_between_messages:
            hold.resize(frames.held)
            if not frames.can_step:
                moved(await self._inflow.more())
            elif whole := await self._step():
                return whole
        hold.resize(0)
        return None

    async def _step(self) -> tuple[int, bytearray] | None:
        await self._reading.rest()
        with self._reading:
            whole = self._frames.step()
        if whole is None or whole[0] not in (WSMsgType.PING, WSMsgType.PONG):
            return whole
        if whole[0] == WSMsgType.PONG:
            self._pongs = min(self._pongs + 1, self._pings)
            self._longest *= self._pongs < self._pings
        elif not self._has_said_close:
            await self._write(bytes(whole[1]), WSMsgType.PONG)
        return None

    async def send(self, event: dict[str, Any], waits: bool = True) -> None:
        await self._writing.rest()
        with self._writing:
            data = json.dumps({"event_id": self._next_id(), **event}).encode()
            await self._response.send_frame(data, WSMsgType.TEXT)
        self._unpinged += (size := len(data))
        del data
        if self._unpinged >= _PING_BYTES:
            await self._ping()
        if waits and max(size, self._outflow.buffered()) > PIECE_BYTES:
            await self._outflow.flush()

    def send_at_once(self, template: str, text: str) -> bool:
        """False if it would have to wait or to ping. aiohttp has no write that needs no task."""
        data = (template % (quoted(self._next_id()), quoted(text))).encode()
        size, transport = len(data), self._protocol.transport
        if self._unpinged + size >= _PING_BYTES or self._has_said_close:
            return False
        if transport is None or transport.is_closing() or self._protocol.writing_paused:
            return False
        self._unpinged += size
        length = (size,) if size < _TWO_BYTE_LENGTH else (_TWO_BYTE_LENGTH, *divmod(size, 256))
        transport.write(bytes((_WHOLE_TEXT, *length)) + data)
        return True

    def _next_id(self) -> str:
        self._event_number += 1
        return f"event_{self._event_number:024x}"

    async def _write(self, data: bytes, kind: WSMsgType) -> None:
        await self._response.send_frame(data, kind)
        if self._outflow.buffered() > PIECE_BYTES:
            await self._outflow.flush()

    async def _ping(self) -> None:
        self._pings += 1
        self._longest, self._unpinged = max(self._longest, self._unpinged), 0
        await self._response.ping()

    async def keep_alive(self, seconds: float) -> None:
        """Pings after that much quiet. It cuts off a client that then stays silent, and returns."""
        while True:
            if (quiet := time.monotonic() - self._inflow.heard_at) < seconds:
                await asyncio.sleep(seconds - max(quiet, 0))
                continue
            pinged_at = time.monotonic()
            await self._ping()
            while self._inflow.heard_at < pinged_at:
                due = pinged_at + seconds / 2 + self._longest / _SLOWEST_BYTES_PER_SECOND
                if time.monotonic() >= due:
                    return self._outflow.abort(with_reset=False)
                await asyncio.sleep(min(due - time.monotonic(), seconds / 2))

    async def close(self, code: int, reason: str) -> None:
        """Waits for the client's own close while it is still reading what came before ours."""
        self._frames.drop_messages()
        await self._say_close(code, reason)
        with contextlib.suppress(WebSocketError, MeshError), Hold() as hold:
            await while_moving(self._receive(hold), self.progress, self._outflow.stall_timeout)
        await self._hang_up(code, reason)

    async def _say_close(self, code: int, reason: str) -> None:
        if not self._has_said_close:
            self._has_said_close = True
            await self._response.send_frame(code.to_bytes(2) + reason.encode(), WSMsgType.CLOSE)

    async def _hang_up(self, code: int, reason: str) -> None:
        await self._say_close(code, reason)
        await first_of(self._outflow.flush(), timeout=_LEAST_REST_SECONDS)
        if self._request.transport is not None:
            self._request.transport.close()


class _Share:
    """Keeps the work in its blocks to a third of the loop's time. A real call needs far less."""

    def __init__(self) -> None:
        self._began = self._free_at = 0.0

    def __enter__(self) -> None:
        self._began = time.thread_time()

    def __exit__(self, *_: Any) -> None:
        worked = time.thread_time() - self._began + _AROUND_SECONDS
        self._free_at = max(self._free_at, time.monotonic() - worked) + 3 * worked

    async def rest(self) -> None:
        if (owed := self._free_at - time.monotonic()) > _LEAST_REST_SECONDS:
            await asyncio.sleep(min(owed, _MOST_REST_SECONDS))
            self._free_at = time.monotonic()
