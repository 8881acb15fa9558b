"""One of the coordinator's pipelines: its routes, its limits and its running requests."""

from __future__ import annotations

import asyncio
import functools
import time
from typing import Any

from stagemesh.budget import read_nothing
from stagemesh.errors import exhausted, invalid, unknown_name
from stagemesh.limits import MAX_OUTPUTS
from stagemesh.pipeline.spec import Limits
from stagemesh.urgency import LOW
from stagemesh.v1.mesh_pb2 import PRIORITY_LOW, DescribeResponse, Priority
from stagemesh.v1.stage_pb2 import Open
from stagemesh_coordinator.mesh.commons import Commons
from stagemesh_coordinator.mesh.declared import Declared
from stagemesh_coordinator.mesh.param_sizes import checked_size
from stagemesh_coordinator.mesh.request import MeshRequest, Opening
from stagemesh_coordinator.mesh.routes import RoutePlan, make_plan
from stagemesh_coordinator.mesh.tracing import Tracer
from stagemesh_coordinator.replicas.membership import Affinity, Membership


def most_requests(limits: Limits, priority: Priority) -> int:
    """Low priority leaves some places free, so that a batch job shuts nobody out."""
    most = limits.max_requests
    return max(1, most * 7 // 8) if priority == PRIORITY_LOW else most


def check_output_count(request: Opening) -> None:
    if len(request.outputs) > MAX_OUTPUTS:
        raise invalid(f"a request names at most {MAX_OUTPUTS} outputs", "outputs")


class ServedPipeline:
    def __init__(self, membership: Membership, commons: Commons) -> None:
        self.membership = membership
        self.pipeline = pipeline = membership.pipeline
        self.name = pipeline.name
        # This process's requests in flight, each with the task that serves it.
        self.handlers: dict[MeshRequest, asyncio.Task[Any] | None] = {}
        self.keeper = commons.keeper(membership)
        self.declared = Declared(membership)
        self.in_flight = commons.count("requests", self.name)
        # How many of those have low priority.
        self._low = commons.count("low", self.name)
        self._tracer = Tracer.from_environment(pipeline.name)
        self._plan = functools.lru_cache(256)(functools.partial(make_plan, pipeline))
        membership.recorder.declare(pipeline.stages)

    def plan(self, request: Opening) -> RoutePlan:
        """Refuses a request that names a stage or an output which this pipeline lacks."""
        check_output_count(request)
        stages = self.pipeline.stages
        for name in request.params:
            if name not in stages:
                raise invalid(unknown_name("stage in params", name, stages), "params")
        return self._plan(tuple(sorted(set(request.outputs))), request.entry)

    def admit(self, request: Opening, key: int, opening: Open, affinity: Affinity) -> MeshRequest:
        """Gives it a place, which it keeps until `release`."""
        plan, is_low = self.plan(request), request.priority == PRIORITY_LOW
        size = checked_size(request.params, self.declared)
        self._take_place(opening.caller, is_low)
        opening.params.MergeFrom(request.params)
        call = MeshRequest(key, opening, plan, self.membership, self._tracer, affinity, size)
        self.handlers[call] = asyncio.current_task()
        return call

    def _take_place(self, caller: int, is_low: bool) -> None:
        limits = self.pipeline.limits
        if not self.in_flight.take(limits.max_requests):
            if is_low or not self.keeper.displace(caller):
                self.membership.recorder.refusal("max_requests")
                message = f"{limits.max_requests} requests are in flight (limits.max_requests)"
                raise exhausted(message)
            self.in_flight.add(1)
        if is_low and not self._low.take(most := most_requests(limits, PRIORITY_LOW)):
            self.in_flight.add(-1)
            self.membership.recorder.refusal("low_priority")
            message = f"{most} requests of low priority are in flight"
            raise exhausted(f"{message}, which may have 7/8 of limits.max_requests")

    def release(self, call: MeshRequest) -> None:
        del self.handlers[call]
        self.in_flight.add(-1)
        if call.priority == LOW:
            self._low.add(-1)

    async def describe(self) -> DescribeResponse:
        response = DescribeResponse(name=self.name)
        stages = {
            name: response.stages.add(name=name, output=stage.output)
            for name, stage in self.pipeline.stages.items()
            if name not in self.membership.left_out
        }
        replicas = sorted(self.membership.all(), key=lambda replica: replica.address)
        descriptions = await asyncio.gather(*(replica.describe() for replica in replicas))
        for replica, described in zip(replicas, descriptions, strict=True):
            stage = stages[replica.stage]
            stage.replicas.append(described)
            if replica.state == "ready" and not stage.params:
                stage.params.extend(replica.status.params)
        for edge in self.pipeline.edges:
            response.edges.add(source=edge.source, target=edge.target)
        return response

    async def record_load(self) -> None:
        stages = (await self.describe()).stages
        self.membership.recorder.load(self.in_flight.total(), stages)
        self.keeper.record_load()

    async def drop_stalled_clients(self) -> None:
        """Never returns. A client that has stopped reading would keep its place for ever."""
        limit = self.pipeline.limits.stall_timeout
        while True:
            await asyncio.sleep(min(1, limit / 4))
            for call, handler in self.handlers.items():
                since = call.replies.writing_since
                if handler is not None and since is not None and time.monotonic() - since > limit:
                    call.replies.writing_since = None
                    handler.cancel(read_nothing(limit))
