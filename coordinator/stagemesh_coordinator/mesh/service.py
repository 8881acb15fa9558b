"""MeshService: admits requests and serves them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import secrets
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import grpc
from grpc import StatusCode
from prometheus_client import generate_latest

from stagemesh.errors import MeshError, exhausted, invalid, unknown_name
from stagemesh.limits import MAX_PARAMS_BYTES, MAX_REQUEST_ID_LENGTH
from stagemesh.pipeline.spec import Pipeline
from stagemesh.telemetry import metrics
from stagemesh.v1 import mesh_pb2
from stagemesh.v1.mesh_pb2 import ConverseRequest, GenerateRequest
from stagemesh.wire.fragments import Assembler
from stagemesh.wire.values import check_values
from stagemesh_coordinator import recording
from stagemesh_coordinator.mesh.request import MeshRequest
from stagemesh_coordinator.mesh.routes import make_plan
from stagemesh_coordinator.mesh.tracing import Tracer, valid_traceparent
from stagemesh_coordinator.replicas.membership import Membership

Context = grpc.aio.ServicerContext

# A client's clock runs out a little before ours, since ours starts when the request arrives.
_CLOCK_SLACK_SECONDS = 0.05
_CANCEL_LAG_SECONDS = 0.01


class MeshService:
    def __init__(self, pipeline: Pipeline, membership: Membership) -> None:
        self.http_address = ""
        self._pipeline = pipeline
        self._membership = membership
        self._calls: dict[str, MeshRequest] = {}
        self._handlers: dict[MeshRequest, asyncio.Task[Any] | None] = {}
        self._tracer = Tracer.from_environment(pipeline.name)
        self._draining = False
        # From a random start, so that coordinators which share a worker do not collide.
        self._keys = itertools.count(secrets.randbits(63) + 1)
        self._plan = functools.lru_cache(256)(functools.partial(make_plan, pipeline))
        recording.declare(pipeline.stages)
        metrics.IN_FLIGHT.set_function(lambda: len(self._calls))

    async def generate(self, request: GenerateRequest, context: Context) -> None:
        await self.answer(request, *_call_details(context), context.write)

    async def answer(
        self,
        request: GenerateRequest,
        traceparent: str,
        timeout: float | None,
        write: Callable[[Any], Awaitable[None]],
    ) -> None:
        with self.admitted(request, traceparent, timeout) as call:
            for chunk in request.inputs:
                call.put_input(chunk)
            call.end_input()
            await call.replies.deliver(write)

    async def converse(self, requests: Any, context: Context) -> None:
        first = await context.read()
        if first is grpc.aio.EOF:
            raise invalid("the stream ended before its first message")
        with self.admitted(first, *_call_details(context)) as call:
            feeding = asyncio.create_task(_feed(call, first, context))
            try:
                await call.replies.deliver(context.write)
            finally:
                feeding.cancel()

    async def cancel(
        self, request: mesh_pb2.CancelRequest, context: Context
    ) -> mesh_pb2.CancelResponse:
        call = self._calls.get(request.request_id)
        if call is not None:
            call.finish(MeshError(StatusCode.CANCELLED, "the request was cancelled by its id"))
        return mesh_pb2.CancelResponse(cancelled=call is not None)

    async def describe(self, request: Any = None, context: Any = None) -> mesh_pb2.DescribeResponse:
        pipeline = self._pipeline
        response = mesh_pb2.DescribeResponse(name=pipeline.name, http_address=self.http_address)
        stages = {
            name: response.stages.add(name=name, output=stage.output)
            for name, stage in pipeline.stages.items()
        }
        replicas = sorted(self._membership.all(), key=lambda replica: replica.address)
        descriptions = await asyncio.gather(*(replica.describe() for replica in replicas))
        for replica, described in zip(replicas, descriptions, strict=True):
            stage = stages[replica.stage]
            stage.replicas.append(described)
            if replica.state == "ready" and not stage.params:
                stage.params.extend(replica.status.params)
        for edge in pipeline.edges:
            response.edges.add(source=edge.source, target=edge.target)
        return response

    async def render_metrics(self) -> bytes:
        for stage in (await self.describe()).stages:
            recording.record_load(stage)
        return generate_latest(metrics.COORDINATOR)

    async def drop_stalled_clients(self) -> None:
        """Never returns. A client that has stopped reading would keep its place for ever."""
        limit = self._pipeline.limits.stall_timeout
        message = f"the client read nothing for {limit:g} s (limits.stall_timeout)"
        while True:
            await asyncio.sleep(min(1, limit / 4))
            for call, handler in self._handlers.items():
                since = call.replies.writing_since
                if handler is not None and since is not None and time.monotonic() - since > limit:
                    call.replies.writing_since = None
                    handler.cancel(MeshError(StatusCode.DEADLINE_EXCEEDED, message))

    async def drain(self, grace: float) -> None:
        """Refuses new requests, and gives the running ones `grace` seconds."""
        self._draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self._calls:
                    await asyncio.sleep(0.02)
        for call in self._calls.values():
            call.finish(MeshError(StatusCode.UNAVAILABLE, "the coordinator shut down"))

    @contextlib.contextmanager
    def admitted(
        self, request: GenerateRequest | ConverseRequest, traceparent: str, timeout: float | None
    ) -> Iterator[MeshRequest]:
        """The request, routed and opened. Leaving the block ends it in every stage."""
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            call = self._admit(request, valid_traceparent(traceparent))
        except MeshError as error:
            recording.record_end((), error)
            raise
        self._handlers[call] = asyncio.current_task()
        try:
            call.open(request.params)
            if not request.request_id:
                call.replies.announce()
            yield call
        except MeshError as error:
            call.finish(error)
            raise
        except asyncio.CancelledError as cancelled:
            if cancelled.args and isinstance(cancelled.args[0], MeshError):
                call.finish(cancelled.args[0])
                raise cancelled.args[0] from None
            raise
        finally:
            del self._calls[call.id], self._handlers[call]
            call.replies.discard()
            if not call.is_over:
                # gRPC cancels the handler when the client leaves and when its deadline passes.
                late = deadline is not None and time.monotonic() > deadline - _CLOCK_SLACK_SECONDS
                code = StatusCode.DEADLINE_EXCEEDED if late else StatusCode.CANCELLED
                call.finish(MeshError(code, "the client is gone"))

    def _admit(self, request: GenerateRequest | ConverseRequest, traceparent: str) -> MeshRequest:
        if self._draining:
            raise MeshError(StatusCode.UNAVAILABLE, "the coordinator is shutting down")
        if len(self._calls) >= self._pipeline.limits.max_requests:
            raise exhausted(f"{len(self._calls)} requests are in flight (limits.max_requests)")
        request_id = request.request_id or uuid.uuid4().hex
        if len(request_id) > MAX_REQUEST_ID_LENGTH or not request_id.isprintable():
            raise invalid(f"a request_id is at most {MAX_REQUEST_ID_LENGTH} printable characters")
        if request_id in self._calls:
            raise MeshError(StatusCode.ALREADY_EXISTS, f"request '{request_id}' is running")
        self._check_params(request)
        plan = self._plan(tuple(sorted(set(request.outputs))), request.entry)
        route = {name: self._membership.pick(name) for name in plan.sources}
        max_request_mb = self._pipeline.limits.max_request_mb
        key = next(self._keys)
        call = MeshRequest(key, request_id, traceparent, plan, route, max_request_mb, self._tracer)
        self._calls[request_id] = call
        return call

    def _check_params(self, request: GenerateRequest | ConverseRequest) -> None:
        size = 0
        for name, params in request.params.items():
            if name not in self._pipeline.stages:
                raise invalid(unknown_name("stage in params", name, self._pipeline.stages))
            size += params.ByteSize()
            if size > MAX_PARAMS_BYTES:
                raise exhausted(f"params are over the limit of {MAX_PARAMS_BYTES} bytes")
            check_values(params.fields.values())


def _call_details(context: Context) -> tuple[str, float | None]:
    headers: Any = context.invocation_metadata() or ()
    return dict(headers).get("traceparent", ""), context.time_remaining()


async def _feed(call: MeshRequest, message: ConverseRequest, context: Context) -> None:
    """Reads the client only as fast as the stages read, so gRPC holds the client back."""
    assembler = Assembler()
    try:
        while True:
            if message.HasField("interrupt"):
                call.interrupt(message.interrupt)
            for chunk in message.inputs:
                assembler.check_complete()
                call.put_input(chunk)
            if message.HasField("fragment"):
                call.check_room(message.fragment.total_size)
                if whole := assembler.add(message.fragment):
                    call.put_serialized_input(whole)
                    del whole
            await call.wait_for_credit()
            message = await context.read()
            if message is grpc.aio.EOF:
                break
            if message.outputs or message.params or message.request_id or message.entry:
                raise invalid("only the first message may set outputs, params, request_id or entry")
        assembler.check_complete()
        # gRPC ends the input of a cancelled call in the same way, and cancels us just after.
        await asyncio.sleep(_CANCEL_LAG_SECONDS)
        call.end_input()
    except MeshError as error:
        call.finish(error)
    except Exception as error:
        call.finish(invalid(f"the input stream broke: {error}"))
