"""One request in one worker: its tasks, its edges, and how it ends."""

from __future__ import annotations

import asyncio
import math
import sys
import time
from collections.abc import Callable
from contextvars import Context
from functools import partial

from grpc import StatusCode

from stagemesh.budget import UNIT_BITS, Hold
from stagemesh.chunk import CLIENT, INPUT
from stagemesh.errors import MeshError, exhausted
from stagemesh.limits import MIB
from stagemesh.pipeline.spec import Edge
from stagemesh.urgency import PRIORITIES, Urgency
from stagemesh.v1.mesh_pb2 import Interrupt
from stagemesh.v1.stage_pb2 import Frame, Listener, Open, Report
from stagemesh.wire.flow import Inbound, Outbound
from stagemesh.wire.link import Link
from stagemesh.wire.status import to_failure
from stagemesh.wire.tensors import Bytes
from stagemesh_services.worker.context import Consumer, RoutePart, StageContext
from stagemesh_services.worker.lane import Lane
from stagemesh_services.worker.loading import Code
from stagemesh_services.worker.outlet import Pipe, Target
from stagemesh_services.worker.params import passed_on, read_params
from stagemesh_services.worker.stage_request import Ticket
from stagemesh_services.worker.task import StageTask, as_mesh_error, stalled


class WorkerRequest:
    """A request here, which is over when its tasks have finished and every inbound edge ended.

    Only then does the last outbound edge end, carrying this stage's report and those from
    upstream. So when a client's outputs have all ended, no stage holds anything of the request.

    It is made for a route, possibly before it has come, and `start` says which request it is.
    """

    def __init__(
        self,
        context: StageContext,
        part: RoutePart,
        coordinator: Link,
        dial: Callable[[Consumer], Link],
    ) -> None:
        self.part = part
        self.coordinator = coordinator
        self.aborted = False
        self.urgency = Urgency(is_heard="audio" in part.outputs)
        self._hold = Hold(self._evict)
        # Of the hold: the chunks that are not whole yet, and what interruptions say was heard.
        self._partial_bytes = self._heard_bytes = 0
        self._context = context
        self._key = 0
        self._on_over: Callable[[], None] | None = None
        self._tasks: list[StageTask] = []
        self._lanes: dict[str, Lane] = {}
        self._inbound: dict[Link, Inbound] = {}
        self._outbound: dict[Link, tuple[str, Outbound, StageTask]] = {}
        self._open_edges: list[Outbound] = []
        self._reports: list[bytes] = []
        self.main = self._add_task(context.stage.main)
        for edge in part.edges_in:
            self._add_source(edge)
        for consumer in part.consumers:
            self._add_target(consumer.edge, dial(consumer))
        if part.to_client is not None:
            self._add_target(part.to_client, coordinator)
            if self.urgency.is_heard:
                self.main.outlet.on_slack = self._tell_slack

    @property
    def is_linked(self) -> bool:
        """Whether the links that it was made with are all still up."""
        return not (self.coordinator.closed or any(link.closed for link in self._outbound))

    def start(self, frame: Frame, opening: Open, on_over: Callable[[], None]) -> None:
        self._key, self._on_over = frame.key, on_over
        name, serialized, urgency = self._context.name, frame.open, self.urgency
        urgency.admitted_at = time.monotonic() - frame.elapsed_seconds
        urgency.priority = PRIORITIES.get(opening.priority, urgency.priority)
        for outbound in self._open_edges:
            outbound.key = self._key
        given = opening.params.get(name)
        try:
            params = read_params(self.main.code, given.fields if given else {}, len(serialized))
        except MeshError as error:
            params = {}
            self.abort(as_mesh_error(error, name))
        ticket = Ticket(opening.request_id, opening.traceparent, self.part.outputs)
        # The tasks are queued before any link's, so the route leaves with the first chunk.
        for task in self._tasks:
            own = params if task is self.main else task.code.params({})
            task.start(ticket, own, self._task_done)
        if self.aborted:
            return
        onward = passed_on(serialized, name) if self.part.consumers else b""
        for target, outbound, _ in self._outbound.values():
            if target != CLIENT:
                outbound.open(onward, urgency.admitted_at)
        if len(serialized) >> UNIT_BITS:
            self._hold.add(len(serialized))

    def discard(self) -> None:
        """For one that will not be started."""
        for task in self._tasks:
            task.discard()
        self._release()

    def _add_task(self, code: Code) -> StageTask:
        task = self._context.new_task(code, self._hold.add)
        self._tasks.append(task)
        task.meter.urgency = self.urgency
        task.prepare()
        return task

    def _add_source(self, edge: Edge) -> None:
        reader = self.main
        if code := self._context.stage.receive.get(edge.source):
            reader = self._add_task(code)
            _pipe(reader, edge.target, self.main.inbox.add_lane(edge.source))
        self._lanes[edge.source] = reader.inbox.add_lane(edge.source, held=not edge.stream)

    def _add_target(self, edge: Edge, link: Link) -> None:
        writer = self.main
        if code := self._context.stage.send.get(edge.target):
            writer = self._add_task(code)
            _pipe(self.main, edge.target, writer.inbox.add_lane(edge.source))
        outbound = Outbound(link, self._key)
        end = partial(self._end_edge, outbound)
        without = self._context.internal if edge.target == CLIENT else ()
        writer.outlet.targets[edge.target] = Target(outbound, end, edge.only, without)
        self._outbound[link] = (edge.target, outbound, writer)
        self._open_edges.append(outbound)

    def receive(self, link: Link, frame: Frame, blocks: list[Bytes]) -> None:
        if self.aborted or self._on_over is None:
            return
        if frame.open:
            inbound = self._inbound[link] = Inbound(link, self._key)
            self._lanes[link.peer].attach(inbound)
        if frame.HasField("interrupt"):
            self._interrupt(frame.interrupt)
        if link in self._inbound:
            lane, parcels = self._lanes[link.peer], self._inbound[link].unpack(frame, blocks)
            if self._partial_bytes or frame.HasField("fragment"):
                self._count_partial()
            lane.put(parcels)
            if frame.end and not self.aborted:
                self._reports += frame.reports[:]
                lane.end()
                self._settle()
        if link in self._outbound:
            name, outbound, writer = self._outbound[link]
            if frame.credit:
                outbound.grant(frame.credit)
            if frame.stop:
                outbound.discard()
                writer.drop_target(name)
            if frame.HasField("listener"):
                self._follow(frame.listener)

    def _count_partial(self) -> None:
        size = sum([inbound.held for inbound in self._inbound.values()])
        change, self._partial_bytes = size - self._partial_bytes, size
        self._hold.add(change)

    def _evict(self, error: MeshError) -> None:
        self.abort(as_mesh_error(error, self._context.name))

    def _tell_slack(self, seconds: float | None) -> None:
        listener = Listener(slack_seconds=seconds)
        self.coordinator.send(Frame(key=self._key, listener=listener))
        self._follow(listener)

    def _follow(self, listener: Listener) -> None:
        """Takes the listener's deadline, and passes it to the producers that are still at work."""
        slack = listener.slack_seconds if listener.HasField("slack_seconds") else math.inf
        self.urgency.follow(slack, time.monotonic())
        for link in self._inbound:
            if link.peer != INPUT and not self._lanes[link.peer].ended:
                link.send(Frame(key=self._key, listener=listener))

    def _interrupt(self, interrupt: Interrupt) -> None:
        """It comes along each inbound edge, and from the coordinator. The first to come counts."""
        if interrupt.turn not in self.main.heard:
            for name, outbound, _ in self._outbound.values():
                if name != CLIENT and not outbound.closed:
                    outbound.interrupt(interrupt)
            heard = interrupt.heard
            for task in self._tasks:
                task.interrupt(interrupt.turn, heard)
            self._heard_bytes += (size := sys.getsizeof(heard))
            self._hold.add(size)
            if self._heard_bytes > (most := self._context.max_buffer_mb) * MIB:
                message = f"over {most} MiB of `heard` is kept for it (limits.max_buffer_mb)"
                self._evict(exhausted(message, "interrupt"))

    def end_if_stalled(self, now: float, limit: float) -> None:
        for task in self._tasks:
            if task.seconds_stalled(now) > limit:
                task.insist()
                self.abort(stalled(self._context.name, limit))

    def link_lost(self, link: Link) -> None:
        if link is self.coordinator:
            self.abort()
        elif link in self._inbound and not self._lanes[link.peer].ended:
            message = f"its link to stage '{self._context.name}' broke"
            self.abort(MeshError(StatusCode.UNAVAILABLE, message, link.peer))

    def abort(self, error: MeshError | None = None) -> None:
        """Drops the request here. The coordinator does the same in the other stages."""
        if self.aborted or self._on_over is None:
            return
        self.aborted = True
        failure = None if error is None else to_failure(error)
        reports = self._all_reports()
        for name, outbound, _ in self._outbound.values():
            if name == CLIENT and error is not None:
                outbound.finish(reports, failure)  # After the output that came before the error.
                break
        else:
            self.coordinator.send(Frame(key=self._key, reports=reports, failure=failure))
        for name, outbound, _ in self._outbound.values():
            if name != CLIENT or error is None:
                outbound.discard()
        for task in self._tasks:
            task.abandon()
        self._inbound.clear()
        self._hold.close()
        self._settle()

    def _task_done(self, error: MeshError | None) -> None:
        if error is not None:
            self.abort(error)
        self._settle()

    def _end_edge(self, outbound: Outbound) -> None:
        outbound.close()
        if len(self._open_edges) > 1 and not self.aborted:
            self._open_edges.remove(outbound)
            outbound.finish()

    def _settle(self) -> None:
        if self._on_over is None or not self.main.finished:
            return
        if not all(task.finished for task in self._tasks):
            return
        if not self.aborted:
            if not all(lane.ended for lane in self._lanes.values()):
                return
            self._open_edges[0].finish(self._all_reports())
        # After the end has been written, and in none of the context that the stage's code has set.
        asyncio.get_running_loop().call_soon(self._leave, self._on_over, context=Context())
        self._on_over = None

    def _leave(self, on_over: Callable[[], None]) -> None:
        self._release()
        on_over()

    def _release(self) -> None:
        self._hold.release()
        for task in self._tasks:
            for lane in task.inbox.lanes.values():
                lane.release()
            task.outlet.targets.clear()  # They refer to this request.
            task.outlet.on_slack = None
        self._inbound.clear()

    def _all_reports(self) -> list[bytes]:
        report = Report()
        self.main.summarize(report.summary, self.urgency.admitted_at)
        for name, outbound, _ in self._outbound.values():
            for transport, size in outbound.traffic.items():
                if size:
                    report.traffic.add(target=name, transport=transport, size=size)
        return [*self._reports, report.SerializeToString()]


def _pipe(writer: StageTask, name: str, lane: Lane) -> None:
    pipe = Pipe(lane, partial(writer.drop_target, name))
    writer.outlet.targets[name] = Target(pipe, pipe.end)
