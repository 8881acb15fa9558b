"""Many `Generate` calls over one link to the coordinator.

A gRPC call of its own costs a request more than the whole mesh does, and its tokens cannot share
a message with another request's.
"""

from __future__ import annotations

import asyncio
import copy
import itertools
import time
from collections import deque
from typing import Any

import grpc
from grpc import StatusCode

from stagemesh.chunk import INPUT
from stagemesh.client.messages import WHOLE_INPUT_BYTES
from stagemesh.errors import MeshError
from stagemesh.v1.mesh_pb2 import GenerateRequest, GenerateResponse
from stagemesh.v1.stage_pb2 import Frame, Hello
from stagemesh.wire.flow import CHUNK_OVERHEAD, Inbound
from stagemesh.wire.link import Link
from stagemesh.wire.security import Metadata
from stagemesh.wire.signal import Signal
from stagemesh.wire.status import from_failure, to_failure

_REDIAL_SECONDS = 5


class SharedStream:
    def __init__(self, channel: grpc.aio.Channel, metadata: Metadata) -> None:
        self._channel = channel
        self._metadata = metadata
        # The one that takes new calls. Those to a draining coordinator only finish theirs.
        self._link: _CallLink | None = None
        self._dialling: set[asyncio.Task[None]] = set()
        self._next_dial = 0.0
        self._keys = itertools.count(1)

    def start(
        self, request: GenerateRequest, timeout: float | None, traceparent: str
    ) -> SharedCall | None:
        """None while the link is not up. A plain call then serves, and has gRPC's own errors."""
        link = self._link
        if link is None or link.closed or link.is_draining:
            if time.monotonic() >= self._next_dial:
                self._next_dial = time.monotonic() + _REDIAL_SECONDS
                self._link = _CallLink()
                task = asyncio.create_task(self._link.run(self._channel, self._metadata))
                self._dialling.add(task)
                task.add_done_callback(self._dialling.discard)
            return None
        if not link.greeted.is_set() or request.ByteSize() > WHOLE_INPUT_BYTES:
            return None
        frame = Frame(key=next(self._keys))
        frame.call.request.CopyFrom(request)
        frame.call.traceparent = traceparent[:100]
        if timeout is not None:
            frame.call.timeout_seconds = timeout
        link.send(frame)
        return SharedCall(link, frame.key, timeout)

    async def close(self) -> None:
        for task in self._dialling:
            task.cancel()
        if self._dialling:
            await asyncio.wait(self._dialling)


class _CallLink(Link):
    """A link, and the calls that are running on it."""

    def __init__(self) -> None:
        super().__init__("coordinator", self._deliver)
        self.calls: dict[int, SharedCall] = {}
        self.is_draining = False

    async def run(self, channel: grpc.aio.Channel, metadata: Metadata) -> None:
        error = MeshError(StatusCode.CANCELLED, "the client was closed")
        try:
            why = await self.dial(channel, Hello(source=INPUT), metadata)
            error = MeshError(StatusCode.UNAVAILABLE, f"lost the coordinator: {why}")
        finally:
            for call in tuple(self.calls.values()):
                call.end(error)

    def _deliver(self, link: Link, frame: Frame, blocks: object) -> None:
        if (call := self.calls.get(frame.key)) is not None:
            call.receive(frame)
        elif not frame.key and frame.status.replica.state == "draining":
            self.is_draining = True
            self.leave_if_drained()

    def leave_if_drained(self) -> None:
        if self.is_draining and not self.calls:
            self.hang_up()


class SharedCall:
    """Reads and cancels as a gRPC call does, but fails with MeshError."""

    def __init__(self, link: _CallLink, key: int, timeout: float | None) -> None:
        self._inbound = Inbound(link, key)
        self._key = key
        self._link = link
        self._calls = link.calls
        self._responses: deque[bytes] = deque()
        self._news = Signal()
        self._error: MeshError | None = None
        self._timer = None
        if timeout is not None:
            self._timer = asyncio.get_running_loop().call_later(timeout, self._time_out)
        self._calls[key] = self

    def receive(self, frame: Frame) -> None:
        self._responses.extend(frame.chunks)
        if frame.end:
            self.end(from_failure(frame.failure) if frame.HasField("failure") else None)
        self._news.notify()

    async def read(self) -> Any:
        while not self._responses:
            if self._error is not None:
                raise copy.copy(self._error)
            if self._key not in self._calls:
                return grpc.aio.EOF
            try:
                await self._news.wait()
            except asyncio.CancelledError:
                self.cancel()
                raise
        payload = self._responses.popleft()
        self._inbound.grant(len(payload) + CHUNK_OVERHEAD)
        return GenerateResponse.FromString(payload)

    def cancel(self) -> None:
        if self._key in self._calls:
            self._abandon(MeshError(StatusCode.CANCELLED, "the call was cancelled"))

    def _time_out(self) -> None:
        self._abandon(MeshError(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))

    def _abandon(self, error: MeshError) -> None:
        self._link.send(Frame(key=self._key, failure=to_failure(error)))
        self.end(error)

    def end(self, error: MeshError | None) -> None:
        del self._calls[self._key]
        self._error = error
        if self._timer is not None:
            self._timer.cancel()
        self._news.notify()
        self._link.leave_if_drained()
