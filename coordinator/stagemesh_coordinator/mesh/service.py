"""MeshService: admits requests and serves them."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import itertools
import math
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
from grpc import StatusCode
from prometheus_client import generate_latest

from stagemesh.errors import MeshError, invalid
from stagemesh.limits import MAX_REQUEST_ID_LENGTH
from stagemesh.pacing import Steps, Turns, paced
from stagemesh.process.grpc_calls import Call
from stagemesh.v1 import mesh_pb2
from stagemesh.v1.mesh_pb2 import GenerateRequest
from stagemesh.v1.stage_pb2 import Open
from stagemesh.wire.replies import AtOnce, Write, begin_with
from stagemesh.wire.values import param_checks
from stagemesh_coordinator.mesh.callers import caller_id
from stagemesh_coordinator.mesh.choosing import choose
from stagemesh_coordinator.mesh.commons import Commons
from stagemesh_coordinator.mesh.request import MeshRequest, Opening
from stagemesh_coordinator.mesh.served import ServedPipeline, check_output_count
from stagemesh_coordinator.mesh.streamed_input import StreamedInput
from stagemesh_coordinator.mesh.tracing import valid_traceparent
from stagemesh_coordinator.mesh.voice_choice import put_voices
from stagemesh_coordinator.mesh.voice_store import MemoryVoices, VoiceStore
from stagemesh_coordinator.recording import Exposed, Recorder
from stagemesh_coordinator.replicas.membership import Affinity, Membership

# A client's clock runs out a little before ours, since ours starts when the request arrives.
_CLOCK_SLACK_SECONDS = 0.05
# For a request that is refused before it has a pipeline.
_UNROUTED = Recorder("")


class MeshService:
    def __init__(
        self,
        memberships: Sequence[Membership],
        voices: VoiceStore | None = None,
        commons: Commons | None = None,
    ) -> None:
        self.voices = voices or MemoryVoices()
        self.http_address = ""
        self.commons = commons or Commons()
        self.served = [ServedPipeline(each, self.commons) for each in memberships]
        # Of all the pipelines, since Cancel names only an id.
        self._calls: dict[str, MeshRequest] = {}
        # Set when clients should go elsewhere, which may be a moment before any is refused.
        self.leaving = asyncio.Event()
        self._drains_since: float | None = None
        # From a random start, so that coordinators which share a worker do not collide.
        self._keys = itertools.count(secrets.randbits(63) + 1)

    async def generate(self, request: GenerateRequest, context: Call) -> None:
        writers = context.write, begin_with(context.write)
        await self.answer(request, *_call_details(context), *writers, context.turns)

    async def answer(
        self,
        request: GenerateRequest,
        traceparent: str,
        timeout: float | None,
        caller: int,
        write: Write,
        at_once: AtOnce,
        turns: Turns,
        share: float = 1,
    ) -> None:
        await self._check_params(request)
        await self.put_voices(request)
        with self.admitted(request, traceparent, timeout, caller) as call:
            call.put_whole_input(request.inputs)
            await turns.waiting_if_cancelled(call.replies.deliver(write, at_once), share)

    async def converse(self, requests: Any, context: Call) -> None:
        first = await context.read()
        if first is grpc.aio.EOF:
            raise invalid("the stream ended before its first message")
        await self._check_params(first)
        await self.put_voices(first)
        with self.admitted(first, *_call_details(context)) as call:
            call.feed(StreamedInput(call, context).feed(first))
            delivery = call.replies.deliver(context.write, begin_with(context.write))
            await context.turns.waiting_if_cancelled(delivery)

    async def _check_params(self, request: Opening) -> None:
        """Params that the coordinator writes itself need only their size checked."""
        try:
            if request.params:
                await paced(_all_param_checks(request))
        except MeshError as error:
            choose(self.served, request).membership.recorder.status(error)
            raise

    async def put_voices(self, request: Opening) -> None:
        """Call it right before `admitted`, which counts the recordings that it adds."""
        try:
            served = choose(self.served, request)
        except MeshError:
            return  # `admitted` refuses it.
        try:
            await put_voices(request, served, self.voices)
        except MeshError as error:
            served.membership.recorder.status(error)
            raise

    async def cancel(
        self, request: mesh_pb2.CancelRequest, context: Call
    ) -> mesh_pb2.CancelResponse:
        return mesh_pb2.CancelResponse(cancelled=self.cancel_here(request.request_id))

    def cancel_here(self, request_id: str) -> bool:
        """Whether this process was running it."""
        call = self._calls.get(request_id)
        if call is not None:
            call.finish(MeshError(StatusCode.CANCELLED, "the request was cancelled by its id"))
        return call is not None

    async def describe(
        self, request: mesh_pb2.DescribeRequest, context: Call | None = None
    ) -> mesh_pb2.DescribeResponse:
        # With no name it has to answer, since this is where a client learns the names.
        served = self.served if request.model else self.served[:1]
        response = await choose(served, GenerateRequest(model=request.model)).describe()
        response.http_address = self.http_address
        response.pipelines.extend(each.name for each in self.served)
        return response

    async def render_metrics(self) -> bytes:
        await asyncio.gather(*(each.record_load() for each in self.served))
        return generate_latest(Exposed())

    async def totals(self, pipeline: str) -> dict[str, dict[str, int]]:
        """What has passed through each of its stages."""
        membership = next(each.membership for each in self.served if each.name == pipeline)
        return {name: membership.recorder.totals(name) for name in membership.pipeline.stages}

    async def drain(self, grace: float) -> None:
        """Refuses new and waiting requests, and gives the running ones `grace` seconds."""
        self._drains_since = time.monotonic()
        self.leaving.set()
        for served in self.served:
            served.keeper.dismiss_waiters(_shutting_down())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self._calls:
                    await asyncio.sleep(0.02)
        for call in self._calls.values():
            call.finish(MeshError(StatusCode.UNAVAILABLE, "the coordinator shut down"))

    @contextlib.contextmanager
    def admitted(
        self,
        request: Opening,
        traceparent: str,
        timeout: float | None,
        caller: int = 0,
        affinity: Affinity | None = None,
        began: float = math.inf,
    ) -> Iterator[MeshRequest]:
        """The request, opened or waiting at the gate. Leaving the block ends it in every stage.

        A live session gives its `affinity`. One answer may take it several requests, so a drain
        does not refuse those, and nor does the gate. Nor does a drain refuse the requests of an
        HTTP request that `began` before it.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        recorder = _UNROUTED
        try:
            check_output_count(request)
            served = choose(self.served, request)
            recorder = served.membership.recorder
            if affinity is None and self._drains_since is not None and began >= self._drains_since:
                raise _shutting_down()
            call = self._admit(served, request, valid_traceparent(traceparent), caller, affinity)
        except MeshError as error:
            recorder.status(error)
            raise
        try:
            call.start(served.keeper, is_turn=affinity is not None)
            if not request.request_id and not call.is_over:
                call.replies.announce()
            yield call
        except MeshError as error:
            call.finish(error)
            raise
        except asyncio.CancelledError as cancelled:
            if cancelled.args and isinstance(cancelled.args[0], MeshError):
                call.finish(cancelled.args[0])
                raise copy.copy(cancelled.args[0]) from None
            raise
        finally:
            del self._calls[call.id]
            self.commons.release_id(call.id)
            served.release(call)
            call.close()
            if not call.is_over:
                # gRPC cancels the handler when the client leaves and when its deadline passes.
                late = deadline is not None and time.monotonic() > deadline - _CLOCK_SLACK_SECONDS
                code = StatusCode.DEADLINE_EXCEEDED if late else StatusCode.CANCELLED
                call.finish(MeshError(code, "the client is gone"))

    def _admit(
        self,
        served: ServedPipeline,
        request: Opening,
        traceparent: str,
        caller: int,
        affinity: Affinity | None,
    ) -> MeshRequest:
        request_id = request.request_id or os.urandom(16).hex()
        if len(request_id) > MAX_REQUEST_ID_LENGTH or not request_id.isprintable():
            message = f"a request_id is at most {MAX_REQUEST_ID_LENGTH} printable characters"
            raise invalid(message, "request_id")
        if request_id in self._calls or not self.commons.claim_id(request_id):
            message = f"request '{request_id}' is running"
            raise MeshError(StatusCode.ALREADY_EXISTS, message, param="request_id")
        affinity = {} if affinity is None else affinity
        opening = Open(
            request_id=request_id, traceparent=traceparent, priority=request.priority, caller=caller
        )
        try:
            call = served.admit(request, next(self._keys), opening, affinity)
        except BaseException:
            self.commons.release_id(request_id)
            raise
        self._calls[request_id] = call
        return call


def _shutting_down() -> MeshError:
    return MeshError(StatusCode.UNAVAILABLE, "the coordinator is shutting down")


def _all_param_checks(request: Opening) -> Steps[None]:
    for params in request.params.values():
        yield from param_checks(params.fields)
        yield


def _call_details(context: Call) -> tuple[str, float | None, int]:
    headers: Any = context.invocation_metadata() or ()
    return dict(headers).get("traceparent", ""), context.time_remaining(), caller_id(context.peer())
