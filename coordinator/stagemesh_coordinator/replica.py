"""The coordinator's link to one replica, kept up for as long as the replica is wanted."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from typing import Protocol

import grpc

from stagemesh.chunk import INPUT
from stagemesh.v1.mesh_pb2 import ReplicaDescription
from stagemesh.v1.stage_pb2 import Frame, Hello, StatusRequest, StatusResponse
from stagemesh.v1.stage_pb2_grpc import StageServiceStub
from stagemesh.wire.channels import CHANNEL_OPTIONS
from stagemesh.wire.link import Link
from stagemesh.wire.tensors import Bytes
from stagemesh_coordinator import recording

_STATUS_SECONDS = 1


class Routed(Protocol):
    def receive(self, replica: Replica, frame: Frame) -> None: ...
    def replica_lost(self, replica: Replica) -> None: ...


class Replica:
    def __init__(
        self, stage: str, fingerprint: str, address: str, on_change: Callable[[], None]
    ) -> None:
        self.stage = stage
        self.address = address
        self.state = "unreachable"
        self.detail = "connecting"
        self.status = StatusResponse()
        self.session = 0
        self.link = Link(stage, self._receive)
        self.requests: dict[int, Routed] = {}
        self.retired = False
        self._fingerprint = fingerprint
        self._on_change = on_change
        self._channel: grpc.aio.Channel | None = None
        self.task = asyncio.create_task(self._keep_linked())

    def release(self, key: int) -> None:
        del self.requests[key]
        self._hang_up_if_done()

    def retire(self) -> None:
        """Takes no new requests, and ends when the running ones have."""
        self.retired = True
        if self.state == "ready":
            self._set_state("draining")
        self._hang_up_if_done()

    async def describe(self) -> ReplicaDescription:
        """With the replica's load as it is now, or as last known if it is too busy to say."""
        if self._channel is not None and self.state != "unreachable":
            with contextlib.suppress(grpc.RpcError, grpc.aio.UsageError):
                asking = StageServiceStub(self._channel).Status
                # A task of its own, because gRPC cancels whoever waits on a channel that closes.
                call = asyncio.ensure_future(asking(StatusRequest(), timeout=_STATUS_SECONDS))
                await asyncio.wait([call])
                if not call.cancelled():
                    self.status.replica.CopyFrom(call.result().replica)
        described = ReplicaDescription()
        described.CopyFrom(self.status.replica)
        described.address, described.state, described.detail = self.address, self.state, self.detail
        return described

    async def _keep_linked(self) -> None:
        delay = 0.05
        while not self.retired:
            self.session = secrets.randbits(64)
            self.link = Link(self.stage, self._receive)
            async with grpc.aio.insecure_channel(self.address, CHANNEL_OPTIONS) as self._channel:
                why = await self.link.dial(self._channel, Hello(source=INPUT, session=self.session))
                # A replica that was let go is exiting, and another link would only hold it up.
                delay = 1 if self.state == "draining" else min(delay * 2, 1)
                self.status = StatusResponse()
                self._set_state("unreachable", why)
                for request in tuple(self.requests.values()):
                    request.replica_lost(self)
            self._channel = None
            if not self.retired:
                await asyncio.sleep(delay)

    def _receive(self, link: Link, frame: Frame, blocks: list[Bytes]) -> None:
        for report in frame.reports:
            recording.record_report(report)
        if (request := self.requests.get(frame.key)) is not None:
            request.receive(self, frame)
        elif frame.HasField("status"):
            self._read_status(frame.status)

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
        self._hang_up_if_done()

    def _set_state(self, state: str, detail: str = "") -> None:
        self.state, self.detail = state, detail
        self._on_change()

    def _hang_up_if_done(self) -> None:
        if not self.requests and (self.retired or self.status.replica.state == "draining"):
            self.link.hang_up()
