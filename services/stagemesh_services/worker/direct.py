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
from stagemesh.wire.values import Decoder, check_params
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
    context: StageContext, task: StageTask, request: CallRequest, call: grpc.aio.ServicerContext
) -> None:
    admitted_at, request_id = time.monotonic(), uuid.uuid4().hex
    check_params(request.params)
    params = context.stage.main.params(Decoder().fields(request.params))
    lane = task.inbox.add_lane(INPUT)
    for chunk in request.inputs:
        codec.check(chunk)
        lane.put([parcel(chunk.SerializeToString())])
    lane.end()
    caller = _ToCaller(request_id)
    task.outlet.targets[CLIENT] = Target(
        caller, caller.close, context.to_client.only, context.internal
    )

    def finish(error: MeshError | None) -> None:
        summary = Summary(duration_seconds=time.monotonic() - admitted_at)
        task.summarize(summary.stages.add(), admitted_at)
        caller.replies.finish(error or summary)

    task.start(Ticket(request_id), params, finish)
    try:
        await caller.replies.deliver(call.write)
    finally:
        task.cancel()
        caller.replies.discard()
