"""The stream of responses to one client, coalesced as a link's frames are."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from stagemesh.errors import MeshError
from stagemesh.v1.mesh_pb2 import Summary
from stagemesh.v1.stage_pb2 import EncodedResponse
from stagemesh.wire.fragments import Packer


class Replies:
    """`on_drained` is called whenever all that was put is on its way to the client."""

    def __init__(self, request_id: str, on_drained: Callable[[], None]) -> None:
        self._request_id = request_id
        self._on_drained = on_drained
        self._packer = Packer()
        self._result: Summary | MeshError | None = None
        self._news = asyncio.Event()
        # When the write that is in progress began.
        self.writing_since: float | None = None

    def put(self, payloads: Iterable[Any]) -> None:
        self._packer.queue.extend(payloads)
        if self._packer.queue:
            self._news.set()

    def announce(self) -> None:
        """Sends the id now, for a client that did not choose it and may want to cancel."""
        self._news.set()

    def finish(self, result: Summary | MeshError) -> None:
        if self._result is None:
            self._result = result
            self._news.set()

    async def deliver(self, write: Callable[[EncodedResponse], Awaitable[None]]) -> None:
        """Writes until the request is over. Its error is raised after the output before it."""
        request_id = self._request_id
        while True:
            await self._news.wait()
            chunks, fragment = self._packer.take()
            response = EncodedResponse(request_id=request_id, chunks=chunks, fragment=fragment)
            request_id = ""
            result = None
            if not self._packer.queue:
                result = self._result
                self._news.clear()
                self._on_drained()
            if isinstance(result, Summary):
                response.summary.CopyFrom(result)
            if chunks or fragment or not isinstance(result, MeshError):
                self.writing_since = time.monotonic()
                await write(response)
                self.writing_since = None
            if isinstance(result, MeshError):
                raise result
            if result is not None:
                return
