"""One request in one worker: its steps, its edges, and how it ends."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from grpc import StatusCode

from stagemesh.chunk import CLIENT
from stagemesh.errors import MeshError
from stagemesh.pipeline.spec import Edge, Pipeline
from stagemesh.v1.mesh_pb2 import Interrupt
from stagemesh.v1.stage_pb2 import Frame, Hop, Open, Report
from stagemesh.wire.flow import Inbound, Outbound
from stagemesh.wire.link import Link
from stagemesh.wire.status import to_failure
from stagemesh.wire.tensors import Bytes
from stagemesh.wire.values import Decoder
from stagemesh_services.inbox import Lane
from stagemesh_services.loading import Code, LoadedStage
from stagemesh_services.outlet import Pipe, Target
from stagemesh_services.step import Step, as_mesh_error


class Host:
    """What every request in a worker shares: the stage and its place in the pipeline."""

    def __init__(self, pipeline: Pipeline, name: str, stage: LoadedStage) -> None:
        self.name = name
        self.stage = stage
        self.edges_in = {edge.source: edge for edge in pipeline.edges_into(name)}
        self.edges_out = {edge.target: edge for edge in pipeline.edges_from(name)}
        self._output_types = {n: stage.output or "" for n, stage in pipeline.stages.items()}
        self._consumers = (*self.edges_out, CLIENT)
        self._max_buffer_mb = pipeline.limits.max_buffer_mb

    def step(self, code: Code) -> Step:
        step = Step(self.name, code, self.edges_in, self._consumers, self._max_buffer_mb)
        step.output_types = self._output_types
        return step


class Run:
    """It is over when its steps have finished and every inbound edge has ended.

    Only then does the last outbound edge end, carrying this stage's report and those from
    upstream. So when a client's outputs have all ended, no stage holds anything of the request.
    """

    def __init__(self, host: Host, frame: Frame, coordinator: Link, on_over: Callable[[], None]):
        self.coordinator = coordinator
        self.aborted = False
        self.main = host.step(host.stage.main)
        self._host = host
        self._key = frame.key
        # A copy: the frame is a view of a whole message, which it would keep alive.
        self._opening = Open()
        self._opening.CopyFrom(frame.open)
        self._admitted_at = time.monotonic() - frame.elapsed_seconds
        self._on_over: Callable[[], None] | None = on_over
        self._steps: list[Step] = []
        self._lanes: dict[str, Lane] = {}
        self._inbound: dict[Link, Inbound] = {}
        self._outbound: dict[Link, tuple[str, Outbound, Step]] = {}
        self._open_edges: list[Outbound] = []
        self._reports: list[Report] = []

    def start(self, hop: Hop, dial: Callable[[Hop], Link]) -> None:
        try:
            params = self._host.stage.main.params(Decoder().fields(hop.params.fields))
        except MeshError as error:
            return self.abort(as_mesh_error(error, self._host.name))
        # The stage's task is queued before any link's, so the route leaves with the first chunk.
        self._start_step(self.main, params)
        for source in hop.sources:
            self._add_source(self._host.edges_in.get(source) or Edge(source, hop.stage))
        for consumer in self._opening.route:
            if hop.stage in consumer.sources:
                edge = self._host.edges_out[consumer.stage]
                self._add_target(edge, dial(consumer)).open(self._opening, self._admitted_at)
        if hop.output:
            self._add_target(Edge(hop.stage, CLIENT), self.coordinator)

    def _start_step(self, step: Step, params: dict[str, Any]) -> None:
        self._steps.append(step)
        step.start(self._opening, params, self._step_done)

    def _transform(self, code: Code) -> Step:
        step = self._host.step(code)
        self._start_step(step, code.params({}))
        return step

    def _add_source(self, edge: Edge) -> None:
        reader = self.main
        if code := self._host.stage.receive.get(edge.source):
            reader = self._transform(code)
            _pipe(reader, edge.target, self.main.inbox.add_lane(edge.source))
        self._lanes[edge.source] = reader.inbox.add_lane(edge.source, held=not edge.stream)

    def _add_target(self, edge: Edge, link: Link) -> Outbound:
        writer = self.main
        if code := self._host.stage.send.get(edge.target):
            writer = self._transform(code)
            _pipe(self.main, edge.target, writer.inbox.add_lane(edge.source))
        outbound = Outbound(link, self._key)
        end = partial(self._end_edge, outbound)
        writer.outlet.targets[edge.target] = Target(outbound, end, edge.only)
        self._outbound[link] = (edge.target, outbound, writer)
        self._open_edges.append(outbound)
        return outbound

    def receive(self, link: Link, frame: Frame, blocks: list[Bytes]) -> None:
        if self.aborted:
            return
        if frame.HasField("open"):
            inbound = self._inbound[link] = Inbound(link, self._key)
            self._lanes[link.peer].attach(inbound)
        if frame.HasField("interrupt"):
            self._interrupt(frame.interrupt)
        if link in self._inbound:
            lane = self._lanes[link.peer]
            lane.put(self._inbound[link].unpack(frame, blocks))
            if frame.end:
                self._reports += [Report.FromString(r.SerializeToString()) for r in frame.reports]
                lane.end()
                self._settle()
        if link in self._outbound:
            name, outbound, writer = self._outbound[link]
            if frame.credit:
                outbound.grant(frame.credit)
            if frame.stop:
                outbound.discard()
                writer.drop_target(name)

    def _interrupt(self, interrupt: Interrupt) -> None:
        """It comes along each inbound edge, and from the coordinator. The first to come counts."""
        if interrupt.turn not in self.main.heard:
            for name, outbound, _ in self._outbound.values():
                if name != CLIENT and not outbound.closed:
                    outbound.interrupt(interrupt)
            for step in self._steps:
                step.interrupt(interrupt.turn, interrupt.heard)

    def seconds_stalled(self, now: float) -> float:
        return max([step.seconds_stalled(now) for step in self._steps], default=0)

    def link_lost(self, link: Link) -> None:
        if link is self.coordinator:
            self.abort()
        elif link in self._inbound and not self._lanes[link.peer].ended:
            message = f"its link to stage '{self._host.name}' broke"
            self.abort(MeshError(StatusCode.UNAVAILABLE, message, link.peer))

    def abort(self, error: MeshError | None = None) -> None:
        """Drops the request here. The coordinator does the same in the other stages."""
        if self.aborted or self._on_over is None:
            return
        self.aborted = True
        failure = None if error is None else to_failure(error)
        last = Frame(key=self._key, reports=self._all_reports(), failure=failure)
        for name, outbound, _ in self._outbound.values():
            if name == CLIENT and error is not None:
                outbound.finish(last)  # After the output that came before the error.
                break
        else:
            self.coordinator.send(last)
        for name, outbound, _ in self._outbound.values():
            if name != CLIENT or error is None:
                outbound.discard()
        for step in self._steps:
            step.cancel()
        self._settle()

    def _step_done(self, error: MeshError | None) -> None:
        if error is not None:
            self.abort(error)
        self._settle()

    def _end_edge(self, outbound: Outbound) -> None:
        outbound.close()
        if len(self._open_edges) > 1 and not self.aborted:
            self._open_edges.remove(outbound)
            outbound.finish(Frame(end=True))

    def _settle(self) -> None:
        if self._on_over is None or not all(step.finished for step in self._steps):
            return
        if not self.aborted:
            if not all(lane.ended for lane in self._lanes.values()):
                return
            self._open_edges[0].finish(Frame(end=True, reports=self._all_reports()))
        for step in self._steps:
            for lane in step.inbox.lanes.values():
                lane.release()
        self._inbound.clear()
        on_over, self._on_over = self._on_over, None
        on_over()

    def _all_reports(self) -> list[Report]:
        report = Report(summary=self.main.summary(self._admitted_at))
        for name, outbound, _ in self._outbound.values():
            for transport, size in outbound.traffic.items():
                if size:
                    report.traffic.add(target=name, transport=transport, size=size)
        return [*self._reports, report]


def _pipe(writer: Step, name: str, lane: Lane) -> None:
    pipe = Pipe(lane)
    pipe.on_stop = partial(writer.drop_target, name)
    writer.outlet.targets[name] = Target(pipe, pipe.end)
