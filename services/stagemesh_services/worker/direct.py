"""StageService.Call: one stage for one caller, with no coordinator."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Sequence
from typing import Any

import grpc

from stagemesh.budget import UNIT_BITS, Hold, read_nothing
from stagemesh.chunk import CLIENT, INPUT
from stagemesh.errors import MeshError
from stagemesh.pacing import Steps, paced
from stagemesh.telemetry.meter import CountHeld
from stagemesh.v1.mesh_pb2 import Summary
from stagemesh.v1.stage_pb2 import CallRequest
from stagemesh.wire import codec, splice
from stagemesh.wire.chunk_checks import checks
from stagemesh.wire.flow import CHUNK_OVERHEAD, WINDOW_BYTES, Credit, off_loop, parcel
from stagemesh.wire.replies import Replies
from stagemesh.wire.values import param_checks
from stagemesh_services.worker.context import StageContext
from stagemesh_services.worker.outlet import Target
from stagemesh_services.worker.params import read_params
from stagemesh_services.worker.stage_request import Ticket
from stagemesh_services.worker.task import as_mesh_error, stalled


class _ToCaller(Credit):
    def __init__(self, request_id: str, count_held: CountHeld) -> None:
        super().__init__()
        self.replies = Replies(request_id, self._drained)
        self._count_held, self._counted_units = count_held, 0

    def put(self, payload: splice.Payload) -> None:
        self.credit -= len(payload) + CHUNK_OVERHEAD
        self.replies.put([payload])
        self._count()

    def _drained(self) -> None:
        self.grant(WINDOW_BYTES - self.credit)
        self._count()

    def _count(self) -> None:
        if change := ((WINDOW_BYTES - self.credit) >> UNIT_BITS) - self._counted_units:
            self._counted_units += change
            self._count_held(change << UNIT_BITS)

    async def send(self, payload: bytes, detached: Sequence[Any] = ()) -> None:
        await self.wait_for_credit()
        if detached:
            size = sum(tensor.nbytes for tensor in detached)
            return self.put(await off_loop(size, codec.inline, payload, detached))
        self.put(payload)


class DirectCall:
    """Make it in the task that handles the call."""

    def __init__(self, context: StageContext) -> None:
        self._context, self._id = context, uuid.uuid4().hex
        self._hold = Hold(self._cut)
        self._caller = _ToCaller(self._id, self._hold.add)
        self._handler = asyncio.current_task()
        self.main = context.new_task(context.stage.main, self._hold.add)

    async def run(self, request: CallRequest, call: grpc.aio.ServicerContext) -> None:
        task, caller, context = self.main, self._caller, self._context
        admitted_at = time.monotonic()

        def finish(error: MeshError | None) -> None:
            summary = Summary(duration_seconds=time.monotonic() - admitted_at)
            task.summarize(summary.stages.add(), admitted_at)
            caller.replies.finish(error or summary)

        try:
            await paced(self._taking_input(request))
            size = sum([value.ByteSize() for value in request.params.values()])
            params = read_params(task.code, request.params, size)
            task.outlet.targets[CLIENT] = Target(
                caller, caller.close, context.to_client.only, context.internal
            )
            task.start(Ticket(self._id), params, finish)
            await caller.replies.deliver(call.write)
        finally:
            self._handler = None
            task.abandon()
            caller.replies.discard()
            self._hold.release()

    def _taking_input(self, request: CallRequest) -> Steps[None]:
        yield from param_checks(request.params)
        lane = self.main.inbox.add_lane(INPUT)
        for chunk in request.inputs:
            yield from checks(chunk)
            lane.put([parcel(chunk.SerializeToString())])
            yield
        lane.end()

    def abort(self, error: MeshError) -> None:
        """The caller gets it after the output so far."""
        if not self.main.finished:
            self.main.abandon(error)
            self._caller.replies.finish(error)

    def end_if_stalled(self, now: float, limit: float) -> None:
        since = self._caller.replies.writing_since
        if since is not None and now - since > limit:
            self._cut(read_nothing(limit))
        elif self.main.seconds_stalled(now) > limit:
            self.abort(stalled(self._context.name, limit))

    def _cut(self, error: MeshError) -> None:
        """Ends it now, whatever is unread. The server makes a status of the cancel's error."""
        handler, self._handler = self._handler, None
        if handler is not None:
            self.main.abandon(error := as_mesh_error(error, self._context.name))
            self._caller.replies.cut(error)
            handler.cancel(error)
