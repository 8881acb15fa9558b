"""StageService.Call: one stage for one caller, with no coordinator."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from typing import Any

import grpc

from stagemesh.chunk import CLIENT, INPUT
from stagemesh.errors import MeshError
from stagemesh.v1.mesh_pb2 import Summary
from stagemesh.v1.stage_pb2 import CallRequest
from stagemesh.wire import codec, splice
from stagemesh.wire.flow import CHUNK_OVERHEAD, WINDOW_BYTES, Credit, off_loop, parcel
from stagemesh.wire.replies import Replies
from stagemesh.wire.values import Decoder, check_values
from stagemesh_services.worker.context import StageContext
from stagemesh_services.worker.outlet import Target
from stagemesh_services.worker.task import StageTask, Ticket


class _ToCaller(Credit):
    def __init__(self, request_id: str) -> None:
        super().__init__()
        self.replies = Replies(request_id, lambda: self.grant(WINDOW_BYTES - self.credit))

    def put(self, payload: splice.Payload) -> None:
        self.credit -= len(payload) + CHUNK_OVERHEAD
        self.replies.put([payload])

    async def send(self, payload: bytes, detached: Sequence[Any] = ()) -> None:
        await self.wait_for_credit()
        if detached:
            size = sum(tensor.nbytes for tensor in detached)
            return self.put(await off_loop(size, codec.inline, payload, detached))
        self.put(payload)


async def call_stage(
    host: StageContext, step: StageTask, request: CallRequest, context: grpc.aio.ServicerContext
) -> None:
    admitted_at, request_id = time.monotonic(), uuid.uuid4().hex
    check_values(request.params.values())
    params = host.stage.main.params(Decoder().fields(request.params))
    lane = step.inbox.add_lane(INPUT)
    for chunk in request.inputs:
        codec.check(chunk)
        lane.put([parcel(chunk.SerializeToString())])
    lane.end()
    caller = _ToCaller(request_id)
    step.outlet.targets[CLIENT] = Target(caller, caller.close, host.to_client.only, host.internal)

    def finish(error: MeshError | None) -> None:
        summary = Summary(duration_seconds=time.monotonic() - admitted_at)
        step.summarize(summary.stages.add(), admitted_at)
        caller.replies.finish(error or summary)

    step.start(Ticket(request_id), params, finish)
    try:
        await caller.replies.deliver(context.write)
    finally:
        step.cancel()
        caller.replies.discard()
