"""The stream of responses to one client, coalesced as a link's frames are."""

from __future__ import annotations

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from stagemesh.chunk import INTERRUPTED
from stagemesh.errors import MeshError
from stagemesh.v1.chunk_pb2 import Chunk
from stagemesh.v1.mesh_pb2 import Summary
from stagemesh.v1.stage_pb2 import EncodedResponse
from stagemesh.wire import codec
from stagemesh.wire.fragments import Packer


class Replies:
    """A request's responses. `on_drained` is called whenever all are on their way."""

    def __init__(self, request_id: str, on_drained: Callable[[], None]) -> None:
        self._request_id = request_id
        self._on_drained = on_drained
        self._packer = Packer()
        self._first_wanted_turn = 0
        self._result: Summary | MeshError | None = None
        self._news = asyncio.Event()
        self._when_heard: Callable[[], None] | None = None
        # When the write that is in progress began.
        self.writing_since: float | None = None

    def put(self, payloads: Iterable[Any]) -> None:
        if self._first_wanted_turn:
            payloads = filter(None, map(self._unless_interrupted, payloads))
        self._packer.queue.extend(payloads)
        if self._packer.queue:
            self._news.set()
        else:
            self._on_drained()

    def skip_to(self, turn: int) -> None:
        """Drops the output of earlier turns, queued or yet to come, but for their closing."""
        self._first_wanted_turn = max(self._first_wanted_turn, turn)
        self._packer.rewrite(self._unless_interrupted)

    def _unless_interrupted(self, payload: bytes) -> bytes | None:
        chunk = codec.outline(payload)
        if chunk.turn >= self._first_wanted_turn:
            return payload
        if not chunk.segment_end:
            return None
        return Chunk(
            segment_end=True, finish_reason=INTERRUPTED, turn=chunk.turn, source=chunk.source
        ).SerializeToString()

    def announce(self) -> None:
        """Sends the id now, for a client that did not choose it and may want to cancel."""
        self._news.set()

    def when_heard(self, action: Callable[[], None]) -> None:
        """Calls it once a response that leaves from now on has left, an empty one if need be."""
        self._when_heard = action
        self._news.set()

    def finish(self, result: Summary | MeshError) -> None:
        """An error is copied both ways: its traceback would tie the request's input to us."""
        if self._result is None:
            self._result = copy.copy(result) if isinstance(result, MeshError) else result
            self._news.set()

    def cut(self, error: MeshError) -> None:
        """Drops the unread output. The client then has to get an error, whatever the end was."""
        self._packer.clear()
        if not isinstance(self._result, MeshError):
            self._result = None
            self.finish(error)

    def discard(self) -> None:
        """Its owner and it refer to each other, so unread output would wait for the next GC."""
        self._packer.clear()
        self._when_heard, self._on_drained = None, _nobody

    async def deliver(self, write: Callable[[EncodedResponse], Awaitable[None]]) -> None:
        """Writes until the request is over. Its error is raised after the output before it."""
        request_id = self._request_id
        while True:
            await self._news.wait()
            chunks, fragment = self._packer.take()
            response = EncodedResponse(request_id=request_id, chunks=chunks, fragment=fragment)
            request_id = ""
            result = None
            when_heard, self._when_heard = self._when_heard, None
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
                raise copy.copy(result)
            if result is not None:
                return
            if when_heard is not None:
                when_heard()
            del chunks, fragment, response  # The next may be long in coming.


def _nobody() -> None:
    pass
