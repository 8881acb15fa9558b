"""StageService: a replica's links, and which request each frame belongs to."""

from __future__ import annotations

import asyncio
import os
import time
from collections import OrderedDict
from functools import partial
from typing import Any

import grpc
from grpc import StatusCode

from stagemesh.chunk import INPUT
from stagemesh.errors import MeshError, invalid
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.spec import Pipeline
from stagemesh.urgency import FairLine
from stagemesh.v1.stage_pb2 import CallRequest, Frame, Hello, LostLink, Open, StatusResponse
from stagemesh.wire.link import Link
from stagemesh.wire.security import Security
from stagemesh.wire.status import to_failure
from stagemesh.wire.tensors import Bytes
from stagemesh.wire.values import Encoder
from stagemesh_services.worker.context import Consumer, RoutePart, StageContext
from stagemesh_services.worker.direct import DirectCall
from stagemesh_services.worker.loading import LoadedStage
from stagemesh_services.worker.request import WorkerRequest

# A cancel can overtake the frame that opens its request, by far fewer requests than this.
_REMEMBERED_CANCELS = 16384


class Worker:
    def __init__(self, pipeline: Pipeline, name: str, security: Security) -> None:
        self.http_address = ""
        self._security = security
        self._pipeline = pipeline
        self._name = name
        self._fingerprint = fingerprint(pipeline, name)
        self._state = "loading"
        self._context: StageContext | None = None
        self._requests: dict[int, WorkerRequest] = {}
        # Made while there is nothing else to do, for the route that the last request took.
        self._spare: WorkerRequest | None = None
        self._line = FairLine()
        self._calls: set[DirectCall] = set()
        self._cancelled: OrderedDict[int, None] = OrderedDict()
        self._coordinators: dict[int, Link] = {}
        self._consumers: dict[str, Link] = {}
        self._dialling: set[asyncio.Task[None]] = set()

    def serve(self, stage: LoadedStage) -> StageContext:
        self._context = StageContext(self._pipeline, self._name, stage)
        self._set_state("ready")
        return self._context

    async def drain(self) -> None:
        """Returns when every coordinator has hung up, which it does once nothing is routed here.

        Being idle would not do: a request that is routed here may still be upstream.
        """
        self._set_state("draining")
        while self._coordinators or self.active_requests:
            await asyncio.sleep(0.02)

    async def end_stalled_requests(self) -> None:
        """Never returns. One timer serves all requests, so that a token costs none."""
        limit = self._pipeline.limits.stall_timeout
        while True:
            await asyncio.sleep(min(1, limit / 4))
            now = time.monotonic()
            for request in self._all():
                request.end_if_stalled(now, limit)

    def fail_requests(self, error: MeshError) -> None:
        self._set_state("draining")
        for request in self._all():
            request.abort(error)

    def _all(self) -> list[WorkerRequest | DirectCall]:
        return [*self._requests.values(), *self._calls]

    @property
    def active_requests(self) -> int:
        return len(self._requests) + len(self._calls)

    @property
    def waiting_requests(self) -> int:
        return self._status().replica.waiting_requests

    def _set_state(self, state: str) -> None:
        self._state = state
        self._tell_coordinators(Frame(status=self._status()))

    def _tell_coordinators(self, frame: Frame) -> None:
        for link in self._coordinators.values():
            link.send(frame)

    def _status(self) -> StatusResponse:
        status = StatusResponse(stage=self._name, fingerprint=self._fingerprint, takes_files=True)
        tasks = [request.main for request in self._all()]
        status.replica.pid = os.getpid()
        status.replica.state = self._state
        status.replica.active_requests = len(tasks)
        status.replica.waiting_requests = sum(bool(task.meter.waiting) for task in tasks)
        status.replica.http_address = self.http_address
        if self._context is not None:
            code = self._context.stage.main
            status.tasks.extend(code.tasks)
            status.message_parts.extend(self._context.message_parts)
            defaults = code.params({})
            for name, param in (code.declared or {}).items():
                described = status.params.add(
                    name=name, type=param.type.__name__, description=param.description
                )
                Encoder().value(defaults[name], described.default_value)
                for choice in param.choices:
                    Encoder().value(choice, described.choices.add())
        return status

    async def status(self, request: Any, context: grpc.aio.ServicerContext) -> StatusResponse:
        return self._status()

    async def call(self, request: CallRequest, context: grpc.aio.ServicerContext) -> None:
        if self._context is None or self._state != "ready":
            raise MeshError(StatusCode.UNAVAILABLE, f"the replica is {self._state}", self._name)
        if len(self._calls) >= self._pipeline.limits.max_requests:
            message = f"{len(self._calls)} calls are in flight (limits.max_requests)"
            raise MeshError(StatusCode.RESOURCE_EXHAUSTED, message, self._name)
        call = DirectCall(self._context)
        self._calls.add(call)
        try:
            await call.run(request, context)
        finally:
            self._calls.discard(call)

    async def link(self, requests: Any, context: grpc.aio.ServicerContext) -> None:
        first = await context.read()
        if first is grpc.aio.EOF or not first.hello.source:
            raise invalid("a link starts with a hello")
        hello: Hello = first.hello
        link = Link(hello.source, self._receive)
        if hello.source == INPUT:
            self._coordinators[hello.session] = link
            link.send(Frame(status=self._status()))
        try:
            await link.accept(context, hello, partial(self._wants_cuda, hello.source))
        finally:
            if self._coordinators.get(hello.session) is link:
                del self._coordinators[hello.session]
            for request in tuple(self._requests.values()):
                request.link_lost(link)

    def _wants_cuda(self, source: str) -> bool:
        if self._context is None or self._context.stage.device != "cuda":
            return False
        return self._context.stage.receive.get(source, self._context.stage.main).as_torch

    def _link_to(self, consumer: Consumer) -> Link:
        edge, address, server_name = consumer
        link = self._consumers.get(address)
        if link is None or link.closed or link.peer != edge.target:
            link = self._consumers[address] = Link(edge.target, self._receive)
            task = asyncio.create_task(self._dial(link, address, server_name))
            self._dialling.add(task)
            task.add_done_callback(self._dialling.discard)
        return link

    async def _dial(self, link: Link, address: str, server_name: str) -> None:
        async with self._security.peer_channel(address, server_name) as channel:
            metadata = self._security.peer_metadata(address)
            why = await link.dial(channel, Hello(source=self._name), metadata)
            if self._consumers.get(address) is link:
                del self._consumers[address]
            # A request can be over here and not have left, so only coordinators know who is hit.
            self._tell_coordinators(Frame(lost_link=LostLink(address=address, reason=why)))

    def _receive(self, link: Link, frame: Frame, blocks: list[Bytes]) -> None:
        key = frame.key
        request = self._requests.get(key)
        if frame.HasField("failure"):  # From a consumer that cannot reach the coordinator itself.
            return self._tell_coordinators(Frame(key=key, failure=frame.failure))
        if frame.cancel:
            self._remember(key)
            if request is not None:
                request.abort()
            return
        if request is None and frame.open and key not in self._cancelled:
            request = self._open(link, frame)
        if request is not None:
            request.receive(link, frame, blocks)

    def _open(self, link: Link, frame: Frame) -> WorkerRequest | None:
        key, opening = frame.key, Open.FromString(frame.open)
        part = self._context.part_in(opening.route) if self._context else None
        coordinator = self._coordinators.get(part.session) if part else None
        if part is None or coordinator is None or self._context is None:
            message = "the replica that a producer reached has no link to the request's coordinator"
            error = MeshError(StatusCode.UNAVAILABLE, message, self._name)
            link.send(Frame(key=key, failure=to_failure(error)))
            return None

        request = self._requests[key] = self._take_spare(part) or WorkerRequest(
            self._context, part, coordinator, self._link_to
        )
        caller = opening.caller
        request.urgency.place = self._line.join(caller)
        request.start(frame, opening, partial(self._forget, key, caller))
        return request

    def _take_spare(self, part: RoutePart) -> WorkerRequest | None:
        spare, self._spare = self._spare, None
        if spare is None or (spare.part is part and spare.is_linked):
            return spare
        spare.discard()
        return None

    def _forget(self, key: int, caller: int) -> None:
        request = self._requests.pop(key)
        self._line.leave(caller, request.urgency.place, was_served=not request.aborted)
        if request.aborted:
            self._remember(key)  # Another producer of a join may open it yet.
        elif not self._requests and self._context is not None and request.is_linked:
            part, coordinator = request.part, request.coordinator
            self._spare = WorkerRequest(self._context, part, coordinator, self._link_to)

    def _remember(self, key: int) -> None:
        self._cancelled[key] = None
        if len(self._cancelled) > _REMEMBERED_CANCELS:
            self._cancelled.popitem(last=False)
