"""One admitted request in the coordinator: its input in, its output out, and its one status."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from grpc import StatusCode

from stagemesh.budget import UNCOUNTED_BYTES, Hold
from stagemesh.chunk import INPUT
from stagemesh.errors import MeshError, exhausted, invalid
from stagemesh.limits import MAX_HEARD_BYTES
from stagemesh.pacing import Steps, first_slice, paced
from stagemesh.telemetry.logs import REQUEST
from stagemesh.urgency import NORMAL, PRIORITIES
from stagemesh.v1.chunk_pb2 import Chunk
from stagemesh.v1.mesh_pb2 import ConverseRequest, GenerateRequest, Interrupt, StageSummary, Summary
from stagemesh.v1.stage_pb2 import Frame, Open, Report
from stagemesh.wire import codec, splice
from stagemesh.wire.flow import CHUNK_OVERHEAD, Inbound, Outbound
from stagemesh.wire.replies import Replies
from stagemesh.wire.status import from_failure
from stagemesh.wire.weighing import weigh
from stagemesh_coordinator.admission.audience import Ticket
from stagemesh_coordinator.admission.keeper import Keeper
from stagemesh_coordinator.mesh.intake import Intake
from stagemesh_coordinator.mesh.param_sizes import check_route_takes
from stagemesh_coordinator.mesh.routes import RoutePlan, write_route
from stagemesh_coordinator.mesh.tracing import Tracer
from stagemesh_coordinator.replicas.membership import Affinity, Membership
from stagemesh_coordinator.replicas.replica import Replica

log = logging.getLogger(__name__)

Opening = GenerateRequest | ConverseRequest

# A write that takes longer is waiting for the client.
_WRITE_SECONDS = 0.1


class MeshRequest:
    """It has no route until `open`, which a request for sound may have to wait for."""

    def __init__(
        self,
        key: int,
        opening: Open,
        plan: RoutePlan,
        membership: Membership,
        tracer: Tracer | None,
        affinity: Affinity,
        params_bytes: int,
    ) -> None:
        self.id = opening.request_id
        self.priority = PRIORITIES.get(opening.priority, NORMAL)
        self.replies = Replies(self.id, self._return_credit)
        self.route: dict[str, Replica] = {}
        self.is_over = False
        self._params_bytes = params_bytes
        self._opening = opening
        self._traceparent = opening.traceparent
        self.intake = Intake(plan.input_edges, membership.pipeline.limits.max_request_mb)
        self._feeding: asyncio.Task[None] | None = None
        self._hold, self._uncounted = Hold(self._evict), 0
        self._interrupted: set[int] = set()
        self._tracer = tracer
        self._key = key
        self._plan = plan
        self._membership = membership
        self._affinity = affinity
        self._is_turn = False
        self._admitted_at = 0.0
        self._when_open: Callable[[], None] | None = None
        self._at_gate: tuple[Keeper, Ticket] | None = None
        self._inputs = self.intake.outbound
        self._outputs: dict[str, Inbound] = {}
        self._unpaid = dict.fromkeys(plan.outputs, 0)
        self._summaries: dict[str, StageSummary] = {}

    def start(self, keeper: Keeper, is_turn: bool) -> None:
        self._is_turn = is_turn
        if self._params_bytes > UNCOUNTED_BYTES:
            self._count_held()
            if self.is_over:
                return
        if self._plan.speaker is None:
            return self.open()
        ticket = Ticket(self._opening.caller, self.priority, is_turn, self._is_held)
        self._at_gate = keeper, ticket
        keeper.arrive(ticket, self)

    def _is_held(self) -> bool:
        since = self.replies.writing_since
        is_unread = since is not None and time.monotonic() - since > _WRITE_SECONDS
        return is_unread or self.intake.is_turn_open

    def open(self) -> None:
        """Tells the first stages the route. They tell the next."""
        pick, plan = self._membership.pick, self._plan
        try:
            route = {
                name: pick(name, self._affinity.get(name), self._is_turn) for name in plan.sources
            }
            check_route_takes(route, self._params_bytes)
        except MeshError as error:
            return self.finish(error)
        self.route = route
        self.intake.older = [name for name, each in route.items() if not each.status.takes_files]
        self._affinity.update(route)
        self._admitted_at = time.monotonic()
        self._outputs = {name: Inbound(route[name].link, self._key) for name in plan.outputs}
        replicas = [(each.address, each.server_name, each.session) for each in route.values()]
        self._opening.route = write_route(plan, tuple(replicas))
        serialized = self._opening.SerializeToString()
        for name, replica in route.items():
            replica.requests[self._key] = self
            if INPUT in plan.sources[name]:
                self._inputs[name] = Outbound(replica.link, self._key)
                self._inputs[name].open(serialized, self._admitted_at)
        action, self._when_open = self._when_open, None
        try:
            if action is not None:
                action()
        except MeshError as error:
            self.finish(error)

    async def opened(self) -> None:
        """Input has nowhere to go before this. It never returns for a request that is refused."""
        if not self.route:
            is_open = asyncio.Event()
            self._when_open = is_open.set
            await is_open.wait()

    def put_whole_input(self, chunks: Sequence[Chunk]) -> None:
        """Now, or when the request is let in. Very many chunks or values go in over time."""
        if not self.route:
            if not self.is_over:
                self._when_open = lambda: self.put_whole_input(chunks)
            return

        def steps() -> Steps[None]:
            for chunk in chunks:
                yield from self.putting(chunk)
            self.end_input()

        if not first_slice(rest := steps()):
            self.feed(paced(rest))

    def feed(self, putting: Coroutine[Any, Any, None]) -> None:
        """Runs it until the request is over. Its failure is the request's."""

        def done(task: asyncio.Task[None]) -> None:
            self._feeding = None
            if not task.cancelled() and (error := task.exception()):
                broke = invalid(f"the input stream broke: {error}")
                self.finish(error if isinstance(error, MeshError) else broke)

        self._feeding = asyncio.create_task(putting)
        self._feeding.add_done_callback(done)
        if self.is_over:
            self._feeding.cancel()

    def put_input(self, chunk: Chunk) -> None:
        """For a chunk that has few values."""
        for _ in self.putting(chunk):
            pass

    def putting(self, chunk: Chunk) -> Steps[None]:
        yield from self.intake.putting(payload := chunk.SerializeToString(), chunk)
        self._uncounted += len(payload) + CHUNK_OVERHEAD
        if self._uncounted > UNCOUNTED_BYTES:
            self._count_held()

    def putting_serialized(self, payload: splice.Payload) -> Steps[None]:
        """Its large tensors are checked and passed on where they lie."""
        with Hold(self.finish) as parsed:
            parsed.grow(len(payload))
            rest, attached = splice.split(payload)
            parsed.grow((yield from weigh(Chunk, rest)))
            yield from codec.parsing(chunk := Chunk(), rest)
            yield from self.intake.putting(payload, chunk, attached)
        self._count_held()

    def _count_held(self) -> None:
        """The params, and what waits here for a stage or for the client."""
        self._uncounted = 0
        unread = sum(self._unpaid.values()) + sum([each.held for each in self._outputs.values()])
        self._hold.resize_or_evict(self.intake.held + unread + self._params_bytes)

    def _evict(self, error: MeshError) -> None:
        self.finish(error)
        self.replies.cut(error)

    def close(self) -> None:
        """Drops what the client has not read."""
        self.replies.discard()
        self._hold.release()

    def interrupt(self, interrupt: Interrupt) -> None:
        if interrupt.turn >= self.intake.turns:
            message = f"turn {interrupt.turn} cannot be interrupted: it has not been closed"
            raise invalid(message, "interrupt")
        if interrupt.ByteSize() > MAX_HEARD_BYTES:
            raise exhausted(f"`heard` is over the limit of {MAX_HEARD_BYTES} bytes", "interrupt")
        if interrupt.turn in self._interrupted:
            return
        self._interrupted.add(interrupt.turn)
        self.intake.count(interrupt.ByteSize())
        self.replies.skip_to(interrupt.turn + 1)
        for name, replica in self.route.items():
            # Along the edges it cannot overtake the route; directly it reaches every stage at once.
            if name in self._inputs:
                self._inputs[name].interrupt(interrupt)
            else:
                replica.link.send(Frame(key=self._key, interrupt=interrupt))

    async def wait_for_credit(self) -> None:
        for outbound in self._inputs.values():
            await outbound.wait_for_credit()

    def end_input(self) -> None:
        self.intake.end()

    def receive_alone(self, replica: Replica, payload: bytes) -> bool:
        """Whether it passed on a chunk that was all of its frame. If not, call `receive`."""
        inbound = self._outputs.get(replica.stage)
        if inbound is None or not self.replies.put_at_once(payload):
            return False
        if not self.is_over:
            inbound.grant(len(payload) + CHUNK_OVERHEAD)
        if self._hold.size:
            self._count_held()
        return True

    def receive(self, replica: Replica, frame: Frame, reports: Sequence[Report]) -> None:
        name = replica.stage
        if (outbound := self._inputs.get(name)) is not None:
            if frame.credit:
                outbound.grant(frame.credit)
            if frame.stop:
                ended = outbound.closed
                outbound.discard()
                if not ended:
                    outbound.finish()
        has_grown = False
        if (inbound := self._outputs.get(name)) is not None:
            parcels = inbound.unpack(frame)
            self._unpaid[name] += sum([parcel[2] for parcel in parcels])
            self.replies.put([parcel[0] for parcel in parcels])
            has_grown = self._unpaid[name] > UNCOUNTED_BYTES or (not parcels and inbound.held > 0)
        if has_grown or self._hold.size:
            self._count_held()
        if self.is_over:
            return
        if self._at_gate and frame.HasField("listener") and name == self._plan.speaker:
            keeper, ticket = self._at_gate
            keeper.hear(ticket, frame.listener)
        for report in reports:
            summary = report.summary
            self._summaries[summary.stage] = summary
        if frame.HasField("failure"):
            error = from_failure(frame.failure)
            if error.code is StatusCode.UNAVAILABLE and error.stage in self.route:
                error = self.route[error.stage].error(error.code, error.message, error.param)
            self.finish(error)
        elif frame.end:
            del self._outputs[name]
            if not self._outputs:
                self.finish(None)

    def _return_credit(self) -> None:
        for name, size in self._unpaid.items():
            self._unpaid[name] = 0
            if (inbound := self._outputs.get(name)) is not None:
                inbound.grant(size)
        if self._hold.size:
            self._count_held()

    def finish(self, error: MeshError | None) -> None:
        """The first call decides the status. After an error, every stage is told to stop."""
        if self.is_over:
            return
        self.is_over = True
        self._outputs.clear()
        self._when_open = None
        if self._feeding is not None:
            self._feeding.cancel()
        if self._at_gate:
            # The ticket refers to us, so both would wait for the GC, whose pauses hit everyone.
            (keeper, ticket), self._at_gate = self._at_gate, None
            keeper.leave(ticket)
        if error is not None and not self.route:
            self._membership.recorder.status(error)
            return self.replies.finish(error)
        if error is not None and error.code is StatusCode.UNAVAILABLE and error.stage in self.route:
            self.route[error.stage].failed_at = time.monotonic()
        for outbound in self._inputs.values():
            outbound.discard()
        for replica in self.route.values():
            if error is not None:
                replica.link.send(Frame(key=self._key, cancel=True))
            replica.release(self._key)
        duration = time.monotonic() - self._admitted_at
        stages = [self._summaries[name] for name in self.route if name in self._summaries]
        self.replies.finish(error or Summary(stages=stages, duration_seconds=duration))
        self._membership.recorder.after_answer(self._record, duration, stages, error)

    def _record(self, duration: float, stages: list[StageSummary], error: MeshError | None) -> None:
        for name, outbound in self._inputs.items():
            for transport, size in outbound.traffic.items():
                self._membership.recorder.traffic(INPUT, name, transport, size)
        self._membership.recorder.end(self.route, error, duration)
        self._log(duration, error)
        if self._tracer is not None:
            self._tracer.export(self.id, self._traceparent, duration, stages, error)

    def _log(self, duration: float, error: MeshError | None) -> None:
        level = logging.WARNING if error is not None and error.stage else logging.DEBUG
        if log.isEnabledFor(level):
            token = REQUEST.set((self.id, self._traceparent))
            where = self._membership.label and f" in {self._membership.label}"
            log.log(level, "ended after %.3f s%s: %s", duration, where, error or "OK")
            REQUEST.reset(token)
