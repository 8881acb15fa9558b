"""The coordinator's link to one replica, kept up for as long as the replica is wanted."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Protocol

import grpc

from stagemesh.chunk import INPUT
from stagemesh.errors import MeshError
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.spec import Pipeline
from stagemesh.process import prompt
from stagemesh.v1.mesh_pb2 import ReplicaDescription
from stagemesh.v1.stage_pb2 import Frame, Hello, Report, StatusRequest, StatusResponse
from stagemesh.wire.link import Link
from stagemesh.wire.loop_channel import LoopChannel
from stagemesh.wire.security import Security
from stagemesh.wire.tensors import Bytes
from stagemesh_coordinator.recording import Recorder

log = logging.getLogger(__name__)

_STATUS_SECONDS = 1


class Routed(Protocol):
    route: dict[str, Replica]

    def receive(self, replica: Replica, frame: Frame, reports: Sequence[Report]) -> None: ...
    def receive_alone(self, replica: Replica, payload: bytes) -> bool: ...
    def finish(self, error: MeshError | None) -> None: ...


class Replica:
    def __init__(
        self,
        pipeline: Pipeline,
        security: Security,
        stage: str,
        address: str,
        server_name: str,
        title: str,
        recorder: Recorder,
        on_change: Callable[[Replica], None],
    ) -> None:
        self.stage = stage
        self.address = address
        self.server_name = server_name
        self.state = "unreachable"
        self.detail = "connecting"
        self.status = StatusResponse()
        self.session = 0
        self.link = Link(stage, self._receive)
        self.requests: dict[int, Routed] = {}
        # How many requests it has from this coordinator, which may be several processes.
        self.load: Callable[[], int] = self.requests.__len__
        self.retired = False
        # It is draining, and its link stays up because live calls have no other replica.
        self.is_kept = False
        # When it last failed a request by being unavailable.
        self.failed_at = -math.inf
        self._security = security
        self._fingerprint = fingerprint(pipeline, stage)
        self._stall_timeout = pipeline.limits.stall_timeout
        self._title = title
        self._recorder = recorder
        self._on_change = on_change
        self._channel: LoopChannel | None = None
        self._has_hung_up = False
        self.task = asyncio.create_task(self._keep_linked())

    def release(self, key: int) -> None:
        del self.requests[key]
        self.hang_up_if_done()

    def keep(self, is_needed: bool) -> None:
        """A draining worker serves whatever comes over a link, and exits when it has none."""
        is_leaving = self.state == "draining" and not (self.retired or self._has_hung_up)
        self.is_kept = is_needed and is_leaving
        if is_leaving:
            self.hang_up_if_done()

    def retire(self) -> None:
        """Takes no new requests, and ends when the running ones have."""
        self.retired, self.is_kept = True, False
        if self.state == "ready":
            self._set_state("draining")
        self.hang_up_if_done()

    async def describe(self) -> ReplicaDescription:
        """With the replica's load as it is now, or as last known if it is too busy to say."""
        if self.state != "unreachable":
            await self._ask_status(_STATUS_SECONDS)
        described = ReplicaDescription()
        described.CopyFrom(self.status.replica)
        described.address, described.state, described.detail = self.address, self.state, self.detail
        described.fingerprint, described.host = self.status.fingerprint, self.server_name
        if self.is_kept:
            described.detail = "it still serves live calls"
        return described

    async def _ask_status(self, timeout: float) -> grpc.StatusCode:
        if self._channel is None:
            return grpc.StatusCode.UNAVAILABLE
        metadata = self._security.peer_metadata(self.address)
        call = self._channel.call("Status", StatusResponse, metadata)
        try:
            async with asyncio.timeout(timeout):
                await call.write(StatusRequest(), is_last=True)
                if (status := await call.read()) is not grpc.aio.EOF:
                    self.status.replica.CopyFrom(status.replica)
        except TimeoutError:
            return grpc.StatusCode.DEADLINE_EXCEEDED
        except grpc.aio.AioRpcError as error:
            return error.code()
        finally:
            call.cancel()
        return grpc.StatusCode.OK

    async def _watch_event_loop(self) -> None:
        """A worker ends its own stalled requests, unless a stage has blocked its event loop."""
        limit = self._stall_timeout
        while True:
            await asyncio.sleep(limit / 10)
            if self.load() and await self._ask_status(limit) is grpc.StatusCode.DEADLINE_EXCEEDED:
                if prompt.is_open():
                    continue
                message = f"it was blocked for {limit:g} s (limits.stall_timeout)"
                self._fail_requests(grpc.StatusCode.DEADLINE_EXCEEDED, message)
                self.link.hang_up()

    def error(self, code: grpc.StatusCode, message: str, param: str = "") -> MeshError:
        return MeshError(code, f"replica {self.address}: {message}", self.stage, param)

    def _fail_requests(self, code: grpc.StatusCode, message: str) -> None:
        for request in tuple(self.requests.values()):
            request.finish(self.error(code, message))

    async def _keep_linked(self) -> None:
        delay = 0.05
        while not self.retired:
            self.session = secrets.randbits(64)
            self.link, self._has_hung_up = (
                Link(self.stage, self._receive, self._receive_alone),
                False,
            )
            channel = self._security.loop_channel(self.address, self.server_name)
            with contextlib.closing(channel):
                hello = Hello(source=INPUT, session=self.session)
                metadata = self._security.peer_metadata(self.address)
                self._channel, watching = channel, asyncio.create_task(self._watch_event_loop())
                try:
                    why = await self.link.dial(channel, hello, metadata)
                finally:
                    self._channel = None
                    watching.cancel()
                if self.state in ("ready", "loading"):
                    log.warning("lost %s at %s: %s", self._title, self.address, why)
                # A replica that was let go is exiting, and another link would only hold it up.
                delay = 1 if self.state == "draining" else min(delay * 2, 1)
                self.status = StatusResponse()
                self._set_state("unreachable", why)
                self._fail_requests(grpc.StatusCode.UNAVAILABLE, why)
            if not self.retired:
                await asyncio.sleep(delay)

    def _receive_alone(self, key: int, payload: bytes) -> bool:
        request = self.requests.get(key)
        return request is not None and request.receive_alone(self, payload)

    def _receive(self, link: Link, frame: Frame, blocks: list[Bytes]) -> None:
        reports = list(map(Report.FromString, frame.reports[:]))
        if (request := self.requests.get(frame.key)) is not None:
            request.receive(self, frame, reports)
        elif frame.HasField("status"):
            self._read_status(frame.status)
        elif frame.HasField("lost_link"):
            message = f"stage '{self.stage}' lost its link to it: {frame.lost_link.reason}"
            for request in tuple(self.requests.values()):
                for other in request.route.values():
                    if other.address == frame.lost_link.address:
                        request.finish(other.error(grpc.StatusCode.UNAVAILABLE, message))
        if reports:
            self._recorder.after_answer(self._recorder.reports, reports)

    def _read_status(self, status: StatusResponse) -> None:
        self.status.CopyFrom(status)
        if status.stage != self.stage:
            self._set_state("incompatible", f"it runs the stage '{status.stage}'")
        elif status.fingerprint != self._fingerprint:
            self._set_state(
                "incompatible",
                "its pipeline defines the stage or its edges differently "
                f"(fingerprint {status.fingerprint}, expected {self._fingerprint})",
            )
        else:
            self._set_state("draining" if self.retired else status.replica.state)
        self.hang_up_if_done()

    def _set_state(self, state: str, detail: str = "") -> None:
        self.state, self.detail = state, detail
        self._on_change(self)

    def hang_up_if_done(self) -> None:
        is_leaving = self.retired or self.status.replica.state == "draining"
        if is_leaving and not (self.load() or self.is_kept):
            self._has_hung_up = True
            self.link.hang_up()
