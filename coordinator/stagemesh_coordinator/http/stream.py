"""A response that is written while the stages work."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from stagemesh_coordinator.http.errors import ApiError

log = logging.getLogger(__name__)

EVENTS = "text/event-stream"
_LAST_WORDS_SECONDS = 1


class Stream:
    """A response whose headers wait for its first output, so an early failure has its status."""

    def __init__(self, request: web.Request, content_type: str, headers: Mapping[str, str]) -> None:
        self._request = request
        fixed = {
            "Content-Type": content_type,
            "Cache-Control": "no-store",
            "X-Accel-Buffering": "no",
        }
        self.response = web.StreamResponse(headers={**headers, **fixed})

    async def write(self, data: bytes) -> None:
        if data:
            await self.response.prepare(self._request)
            await self.response.write(data)

    async def send(self, *events: Any) -> None:
        await self.write("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())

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
                    await self.send(error.body())
                    await self.response.write_eof()
                    return True
        # A proper end would make half an answer look whole.
        if self._request.transport is not None:
            self._request.transport.abort()
        return True
