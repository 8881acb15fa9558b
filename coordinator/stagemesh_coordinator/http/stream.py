"""A response that is written while the stages work, or whole after them."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from aiohttp import HttpVersion11, web

from stagemesh.errors import MeshError
from stagemesh_coordinator.http.outflow import OUTFLOW, PIECE_BYTES
from stagemesh_coordinator.http.templates import template
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.json_text import json_bytes, write_json

log = logging.getLogger(__name__)

EVENTS = "text/event-stream"
_LAST_WORDS_SECONDS = 1


class Stream:
    """A response whose headers wait for its first output, so an early failure has its status.

    With `failure`, which makes the last events of one that fails, each event is named by its type.
    """

    def __init__(
        self,
        request: web.Request,
        content_type: str,
        headers: Mapping[str, str],
        failure: Callable[[ApiError], list[Any]] | None = None,
    ) -> None:
        self._request = request
        self._protocol = request.protocol
        self._is_chunked = request.version >= HttpVersion11
        self._failure = failure
        self._writing = asyncio.Lock()  # A batch's requests share one stream.
        self._is_between_writes = False
        fixed = {
            "Content-Type": content_type,
            "Cache-Control": "no-store",
            "X-Accel-Buffering": "no",
        }
        self.response = web.StreamResponse(headers={**headers, **fixed})

    async def write(self, data: bytes) -> None:
        if data:
            async with self._writing:
                self._is_between_writes = False
                await self._write(data)
                self._is_between_writes = True

    async def _write(self, data: bytes) -> None:
        await self.response.prepare(self._request)
        if len(data) <= PIECE_BYTES:
            return await self.response.write(data)
        outflow = self._request[OUTFLOW]
        outflow.count(len(data))
        try:
            await outflow.write(data)
        except asyncio.CancelledError:
            outflow.abort()  # Whatever came next would be read as the rest of this.
            raise
        finally:
            outflow.count(-len(data))

    def template(self, event: Any) -> str:
        """Of an event with holes. Filled in, it is for `send_at_once`."""
        return template(self._lines(event, json.dumps))

    @property
    def has_room(self) -> bool:
        """Whether it has begun, and a short write would not have to wait."""
        transport = self._protocol.transport
        is_open = transport is not None and not transport.is_closing()
        return is_open and self._is_between_writes and not self._protocol.writing_paused

    def send_at_once(self, lines: str) -> None:
        """If it `has_room`. aiohttp has no write that needs no task."""
        assert self._protocol.transport is not None
        framed = f"{len(lines):x}\r\n{lines}\r\n" if self._is_chunked else lines
        self._protocol.transport.write(framed.encode("ascii"))

    async def send(self, *events: Any) -> None:
        await self.write(self._joined(events, json.dumps))

    async def send_large(self, events: list[Any]) -> None:
        """For those that may repeat much of the request or of the answer."""
        await self.write(await gently(lambda: self._joined(events, write_json), events))

    def _joined(self, events: Iterable[Any], dumps: Callable[[Any], str]) -> bytes:
        return "".join([self._lines(each, dumps) for each in events]).encode()

    def _lines(self, event: Any, dumps: Callable[[Any], str]) -> str:
        name = f"event: {event['type']}\n" if self._failure else ""
        return f"{name}data: {dumps(event)}\n\n"

    async def __aenter__(self) -> Stream:
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, MeshError):
            error = ApiError.of(error)
        if not isinstance(error, Exception) or not self.response.prepared:
            return False
        if not isinstance(error, ApiError | ConnectionError):
            log.error("%s failed", self._request.path, exc_info=error)
        if isinstance(error, ApiError) and self.response.content_type == EVENTS:
            # The failure may be that the client has stopped reading.
            with contextlib.suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(_LAST_WORDS_SECONDS):
                    await self.send(*self._failure(error) if self._failure else [error.body()])
                    await self.response.write_eof()
                    return True
        # A proper end would make half an answer look whole.
        self._request[OUTFLOW].abort(with_reset=self._request.version < HttpVersion11)
        return True


async def whole(body: Any, headers: Mapping[str, str] | None = None) -> web.Response:
    data = await gently(lambda: json_bytes(body), body)
    return web.Response(
        body=data, headers=headers, content_type="application/json", charset="utf-8"
    )
