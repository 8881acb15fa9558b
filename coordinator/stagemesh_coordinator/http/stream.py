"""A response that is written while the stages work."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

from aiohttp import web

from stagemesh_coordinator.tasks.errors import ApiError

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
        self._failure = failure
        self._writing = asyncio.Lock()  # A batch's requests share one stream.
        fixed = {
            "Content-Type": content_type,
            "Cache-Control": "no-store",
            "X-Accel-Buffering": "no",
        }
        self.response = web.StreamResponse(headers={**headers, **fixed})

    async def write(self, data: bytes) -> None:
        if data:
            async with self._writing:
                await self.response.prepare(self._request)
                await self.response.write(data)

    async def send(self, *events: Any) -> None:
        await self.write("".join(map(self._lines, events)).encode())

    def _lines(self, event: Any) -> str:
        name = f"event: {event['type']}\n" if self._failure else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    async def __aenter__(self) -> Stream:
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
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
        if self._request.transport is not None:
            self._request.transport.abort()
        return True
