"""The coordinator's end of a client's shared stream: `Generate`, many at a time."""

from __future__ import annotations

import asyncio
import contextlib
import resource
import time
from typing import Any

import grpc
from grpc import StatusCode

from stagemesh.budget import UNCOUNTED_BYTES, Hold, read_nothing
from stagemesh.chunk import CLIENT
from stagemesh.errors import MeshError, exhausted, invalid
from stagemesh.limits import MIB
from stagemesh.pacing import Turns
from stagemesh.process.grpc_calls import Call
from stagemesh.v1.stage_pb2 import ClientCall, EncodedResponse, Failure, Frame, Hello
from stagemesh.wire import tokens
from stagemesh.wire.flow import CHUNK_OVERHEAD, Credit
from stagemesh.wire.link import Link
from stagemesh.wire.parsing import parse_from_client
from stagemesh.wire.replies import AtOnce, Write
from stagemesh.wire.signal import Signal
from stagemesh.wire.status import to_failure
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.mesh.callers import caller_id
from stagemesh_coordinator.mesh.service import MeshService

# Answers to refused requests need no credit, so a client that only writes could pile them up.
_MAX_BACKLOG = 100_000
# A client can grant credit for what it has not read, so this holds its requests back as well.
_MAX_UNSENT_BYTES = 4 * MIB
_QUIET_SECONDS = 0.2
# Of a turn. These calls share their messages to the stages, which is what makes them cheap.
_SHARE = 1 / 16


class ClientLinks:
    """Serves StageService.Link. It takes requests only: no route, and no shared memory."""

    def __init__(self, service: MeshService) -> None:
        self._service = service
        self._shortcuts = 0

    async def link(self, requests: Any, context: Call) -> None:
        first = await context.read()
        if first is grpc.aio.EOF:
            raise invalid("a link starts with a hello")
        # A shortcut's descriptor comes out of the reserve. Without one, the link runs over gRPC.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16
        is_short = bool(first.hello.shortcut.name) and self._shortcuts < most
        hello = Hello(shortcut=first.hello.shortcut if is_short else None)
        limit = max(each.pipeline.limits.stall_timeout for each in self._service.served)
        with Hold() as unsent:
            # As for the plain calls on this connection, so that a Cancel overtakes no request.
            client = _Client(self._service, caller_id(context.peer()), context.turns, unsent)
            self._shortcuts += is_short
            try:
                serving = client.link.accept(context, hello, lambda: False)
                await first_of(serving, client.watch(limit), client.send_away())
            finally:
                self._shortcuts -= is_short
                client.cancel_calls()


class _Client:
    def __init__(self, service: MeshService, caller: int, turns: Turns, unsent: Hold) -> None:
        self.link = Link(CLIENT, self._receive)
        self._service = service
        self._caller = caller
        self._calls: dict[int, tuple[asyncio.Task[None], Credit]] = {}
        self._unsent = unsent
        self._turns = turns
        self._has_sent = self._has_called = False
        self._sent = Signal()

    def cancel_calls(self) -> None:
        for task, _ in self._calls.values():
            task.cancel()

    async def watch(self, limit: float) -> None:
        """Raises when answers have waited for `limit`, though their requests may be over."""
        moved_at = time.monotonic()
        while time.monotonic() - moved_at <= limit:
            await asyncio.sleep(min(1, limit / 4))
            if self._has_sent or not self.link.backlog:
                moved_at, self._has_sent = time.monotonic(), False
        raise read_nothing(limit)

    async def send_away(self) -> None:
        """Returns once a coordinator that is leaving has nothing more to say on this link.

        To gRPC the link is one running call, so its GOAWAY does not move the client.
        """
        await self._service.leaving.wait()
        self.link.send(Frame(status={"replica": {"state": "draining"}}))
        # A client that knows that frame hangs up. Another does when its link has gone quiet.
        while self._calls or self.link.backlog or self._has_called:
            self._has_called = False
            await asyncio.sleep(_QUIET_SECONDS)

    def note_sent(self, size: int) -> None:
        self._has_sent = True
        if self._unsent.size >= _MAX_UNSENT_BYTES:
            self._sent.notify()
        self._unsent.shrink(size)

    def _receive(self, link: Link, frame: Frame, blocks: object) -> None:
        key, calls = frame.key, self._calls
        if link.backlog + len(calls) > _MAX_BACKLOG:
            raise exhausted("the client is not reading")
        if key in calls:
            task, credit = calls[key]
            credit.grant(frame.credit)
            if frame.HasField("failure"):
                late = frame.failure.code == StatusCode.DEADLINE_EXCEEDED.value[0]
                code = StatusCode.DEADLINE_EXCEEDED if late else StatusCode.CANCELLED
                task.cancel(MeshError(code, "the client is gone"))
        elif frame.HasField("call"):
            credit, self._has_called = Credit(), True
            # As bytes, since a part of a message would keep all of that message in memory.
            task = asyncio.create_task(self._serve(key, frame.call.SerializeToString(), credit))
            calls[key] = (task, credit)
            task.add_done_callback(lambda _: calls.pop(key))

    async def _serve(self, key: int, data: bytes, credit: Credit) -> None:
        last = _Answer(self, key, is_last=True)

        async def write(response: EncodedResponse) -> None:
            await credit.wait_for_credit()
            while self._unsent.size >= _MAX_UNSENT_BYTES:
                await self._sent.wait()
            payload = response.SerializeToString()
            credit.credit -= len(payload) + CHUNK_OVERHEAD
            if response.HasField("summary"):
                last.payload = payload
            else:
                self._send(_Answer(self, key, payload))

        def at_once(chunk: bytes) -> bool:
            if credit.credit <= 0 or self._unsent.size >= _MAX_UNSENT_BYTES:
                return False
            payload = tokens.response_with(chunk)
            credit.credit -= len(payload) + CHUNK_OVERHEAD
            self._send(_Answer(self, key, payload))
            return True

        try:
            await self._turns.wait(_SHARE)
            if len(data) <= UNCOUNTED_BYTES:
                await self._answer(ClientCall.FromString(data), write, at_once)
            else:
                with Hold() as hold:
                    await self._answer(
                        await parse_from_client(ClientCall, data, hold), write, at_once
                    )
        except TimeoutError:
            last.failure = to_failure(MeshError(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))
        except MeshError as error:
            last.failure = to_failure(error)
        except BaseException:
            last.failure = to_failure(MeshError(StatusCode.INTERNAL, "the call broke"))
            raise
        finally:
            self._send(last)

    async def _answer(self, call: ClientCall, write: Write, at_once: AtOnce) -> None:
        timeout = call.timeout_seconds if call.HasField("timeout_seconds") else None
        async with contextlib.nullcontext() if timeout is None else asyncio.timeout(timeout):
            await self._service.answer(
                call.request,
                call.traceparent,
                timeout,
                self._caller,
                write,
                at_once,
                self._turns,
                _SHARE,
            )

    def _send(self, answer: _Answer) -> None:
        self._unsent.add(len(answer.payload) + CHUNK_OVERHEAD)
        if not self._unsent.is_closed:
            self.link.send(answer)


class _Answer:
    """A frame that is counted until the link takes it."""

    __slots__ = ("_client", "_is_last", "_key", "failure", "payload")

    def __init__(
        self, client: _Client, key: int, payload: bytes = b"", is_last: bool = False
    ) -> None:
        self.payload = payload
        self.failure: Failure | None = None
        self._client = client
        self._key = key
        self._is_last = is_last

    def write_frame(self, frame: Frame) -> int:
        frame.key, size = self._key, len(self.payload)
        self._client.note_sent(size + CHUNK_OVERHEAD)
        if size:
            frame.chunks.append(self.payload)
        if self._is_last:
            frame.end = True
        if self.failure is not None:
            frame.failure.CopyFrom(self.failure)
            size += self.failure.ByteSize()
        return size + 16
