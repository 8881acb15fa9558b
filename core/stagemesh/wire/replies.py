"""The stream of responses to one client, coalesced as a link's frames are."""

from __future__ import annotations

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from stagemesh.chunk import INTERRUPTED
from stagemesh.errors import MeshError
from stagemesh.limits import KIB
from stagemesh.v1.chunk_pb2 import Chunk
from stagemesh.v1.mesh_pb2 import Summary
from stagemesh.v1.stage_pb2 import EncodedResponse
from stagemesh.wire import codec, tokens
from stagemesh.wire.begun import Begun
from stagemesh.wire.fragments import Packer

Write = Callable[[EncodedResponse], Awaitable[None]]
# Takes one serialized chunk without waiting, or says False and leaves it to the `Write`. It runs
# in no task. What it raises, `deliver` raises.
AtOnce = Callable[[bytes], bool | Begun]

_AT_ONCE_BYTES = 32 * KIB


def begin_with(write: Callable[[bytes], Awaitable[None]]) -> AtOnce:
    """For the write of a gRPC call, which also takes a serialized message."""
    return lambda payload: Begun(write(tokens.response_with(payload)))


class Replies:
    """A request's responses. `on_drained` is called whenever all are on their way."""

    def __init__(self, request_id: str, on_drained: Callable[[], None]) -> None:
        self._request_id = request_id
        self._on_drained = on_drained
        self._packer = Packer()
        self._first_wanted_turn = 0
        self._result: Summary | MeshError | None = None
        self._has_news = False
        # What `deliver` waits on while it has nothing to do. Cancelling its task cancels this.
        self._idle: asyncio.Future[None] | None = None
        self._at_once: AtOnce | None = None
        self._begun: Begun | None = None
        self._broke: Exception | None = None
        self._when_heard: Callable[[], None] | None = None
        self._writing_since: float | None = None

    @property
    def writing_since(self) -> float | None:
        """When the write that is in progress began."""
        if self._begun is not None and self._begun.is_waiting:
            return self._begun.since
        return self._writing_since

    @writing_since.setter
    def writing_since(self, since: float | None) -> None:
        self._writing_since = since
        if self._begun is not None:
            self._begun.since = time.monotonic() if since is None else since

    def put(self, payloads: Sequence[Any]) -> None:
        if self._first_wanted_turn:
            payloads = list(filter(None, map(self._unless_interrupted, payloads)))
        self._packer.queue.extend(payloads)
        if self._packer.queue:
            self._wake()
        else:
            self._on_drained()

    def put_at_once(self, payload: bytes) -> bool:
        """Whether it took a chunk that came alone, with no task woken and no `on_drained`."""
        at_once, idle = self._at_once, self._idle
        if at_once is None or idle is None or idle.done() or len(payload) > _AT_ONCE_BYTES:
            return False
        try:
            if self._first_wanted_turn and self._unless_interrupted(payload) is not payload:
                return False
            if self._begun is not None and not self._begun.poll():
                return False
            taken = at_once(payload)
        except Exception as error:  # It is this request's, and not the link's.
            self._broke = error
            self._wake()
            return True
        if type(taken) is Begun:
            self._begun = taken
        return taken is not False

    def _wake(self) -> None:
        self._has_news = True
        if self._idle is not None and not self._idle.done():
            self._idle.set_result(None)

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
        self._wake()

    def when_heard(self, action: Callable[[], None]) -> None:
        """Calls it once a response that leaves from now on has left, an empty one if need be."""
        self._when_heard = action
        self._wake()

    def finish(self, result: Summary | MeshError) -> None:
        """An error is copied both ways: its traceback would tie the request's input to us."""
        if self._result is None:
            self._result = copy.copy(result) if isinstance(result, MeshError) else result
            self._wake()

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

    async def deliver(self, write: Write, at_once: AtOnce | None = None) -> None:
        """Writes until the request is over. Its error is raised after the output before it."""
        try:
            await self._deliver(write, at_once)
        finally:
            if self._begun is not None:
                self._begun.abandon()
            self._at_once = self._idle = self._begun = self._broke = None

    async def _deliver(self, write: Write, at_once: AtOnce | None) -> None:
        request_id = self._request_id
        while True:
            if not self._has_news:
                self._idle = asyncio.get_running_loop().create_future()
                await self._idle
            if self._broke is not None:
                raise self._broke
            if self._begun is not None:
                await self._begun.wait()
            chunks, fragment = self._packer.take()
            response = EncodedResponse(request_id=request_id, chunks=chunks, fragment=fragment)
            request_id = ""
            result = None
            when_heard, self._when_heard = self._when_heard, None
            if not self._packer.queue:
                result = self._result
                self._has_news = False
                self._on_drained()
            if isinstance(result, Summary):
                response.summary.CopyFrom(result)
            if chunks or fragment or not isinstance(result, MeshError):
                self._writing_since = time.monotonic()
                await write(response)
                self._writing_since = None
            if isinstance(result, MeshError):
                raise copy.copy(result)
            if result is not None:
                return
            if when_heard is not None:
                when_heard()
            self._at_once = at_once  # From now on, since the first response has the id.
            del chunks, fragment, response  # The next may be long in coming.


def _nobody() -> None:
    pass
