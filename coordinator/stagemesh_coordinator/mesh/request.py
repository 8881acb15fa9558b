"""One admitted request in the coordinator: its input in, its output out, and its one status."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Sequence

from grpc import StatusCode

from stagemesh.chunk import CONTENT_FIELDS, INPUT
from stagemesh.errors import MeshError, exhausted, invalid, unknown_name
from stagemesh.limits import MAX_HEARD_BYTES, MIB
from stagemesh.telemetry.logs import REQUEST
from stagemesh.urgency import NORMAL, PRIORITIES
from stagemesh.v1.chunk_pb2 import Chunk
from stagemesh.v1.mesh_pb2 import ConverseRequest, GenerateRequest, Interrupt, StageSummary, Summary
from stagemesh.v1.stage_pb2 import Frame, Open, Report
from stagemesh.wire import codec, splice
from stagemesh.wire.flow import Inbound, Outbound
from stagemesh.wire.replies import Replies
from stagemesh.wire.status import from_failure
from stagemesh.wire.tensors import Bytes
from stagemesh_coordinator.admission.audience import Ticket
from stagemesh_coordinator.admission.keeper import Keeper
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
    ) -> None:
        self.id = opening.request_id
        self.priority = PRIORITIES.get(opening.priority, NORMAL)
        self.replies = Replies(self.id, self._return_credit)
        self.route: dict[str, Replica] = {}
        self.is_over = False
        self._opening = opening
        self._traceparent = opening.traceparent
        self._max_request_mb = membership.pipeline.limits.max_request_mb
        self._input_bytes = 0
        self._turns = 0
        self._is_turn_open = True
        self._interrupted: set[int] = set()
        self._tracer = tracer
        self._key = key
        self._plan = plan
        self._membership = membership
        self._affinity = affinity
        self._admitted_at = 0.0
        self._when_open: Callable[[], None] | None = None
        self._at_gate: tuple[Keeper, Ticket] | None = None
        self._inputs: dict[str, Outbound] = {}
        self._outputs: dict[str, Inbound] = {}
        self._unpaid = dict.fromkeys(plan.outputs, 0)
        self._summaries: dict[str, StageSummary] = {}

    def start(self, keeper: Keeper, is_turn: bool) -> None:
        if self._plan.speaker is None:
            return self.open()
        ticket = Ticket(self._opening.caller, self.priority, is_turn, self._is_held)
        self._at_gate = keeper, ticket
        keeper.arrive(ticket, self)

    def _is_held(self) -> bool:
        since = self.replies.writing_since
        is_unread = since is not None and time.monotonic() - since > _WRITE_SECONDS
        return is_unread or self._is_turn_open

    def open(self) -> None:
        """Tells the first stages the route. They tell the next."""
        pick, plan = self._membership.pick, self._plan
        try:
            self.route = route = {
                name: pick(name, self._affinity.get(name)) for name in plan.sources
            }
        except MeshError as error:
            return self.finish(error)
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
        """Now, or when the request is let in."""
        if self.route:
            for chunk in chunks:
                self.put_input(chunk)
            self.end_input()
        elif not self.is_over:
            self._when_open = lambda: self.put_whole_input(chunks)

    def check_room(self, size: int) -> None:
        if self._input_bytes + size > self._max_request_mb * MIB:
            raise exhausted(f"the input is over {self._max_request_mb} MiB (limits.max_request_mb)")

    def put_input(self, chunk: Chunk) -> None:
        self._put(chunk.SerializeToString(), chunk)

    def put_serialized_input(self, payload: splice.Payload) -> None:
        """Its large tensors are checked and passed on where they lie."""
        rest, attached = splice.split(payload)
        self._put(payload, codec.parse(rest), attached)

    def _put(self, payload: splice.Payload, chunk: Chunk, attached: Sequence[Bytes] = ()) -> None:
        self.check_room(len(payload))
        self._input_bytes += len(payload)
        codec.check(chunk, attached)
        self._turns += chunk.segment_end
        self._is_turn_open = not chunk.segment_end
        edges = self._plan.input_edges
        to = chunk.to[:]
        for name in to:
            if all(edge.target != name for edge in edges):
                targets = [edge.target for edge in edges]
                raise invalid(unknown_name("input stage", name, targets), "to")
        if all(edge.only is not None for edge in edges):
            _check_taken(chunk, {field for edge in edges for field in edge.only or ()})
        for edge in edges:
            if (outbound := self._inputs.get(edge.target)) is not None:
                only = edge.only if not to or edge.target in to else ()
                if only is None or (attached and all(_takes(only, n) for n in _contents(chunk))):
                    outbound.put(payload)
                elif (part := codec.select(chunk, only)) is not None:
                    if attached and codec.has_attachments(part):
                        part = codec.select(codec.parse(payload), only) or part
                    outbound.put(part.SerializeToString())

    def interrupt(self, interrupt: Interrupt) -> None:
        if interrupt.turn >= self._turns:
            message = f"turn {interrupt.turn} cannot be interrupted: it has not been closed"
            raise invalid(message, "interrupt")
        if interrupt.ByteSize() > MAX_HEARD_BYTES:
            raise exhausted(f"`heard` is over the limit of {MAX_HEARD_BYTES} bytes", "interrupt")
        if interrupt.turn in self._interrupted:
            return
        self._interrupted.add(interrupt.turn)
        self.check_room(interrupt.ByteSize())
        self._input_bytes += interrupt.ByteSize()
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
        self._is_turn_open = False
        for outbound in self._inputs.values():
            if not outbound.closed:
                outbound.finish()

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
        if (inbound := self._outputs.get(name)) is not None:
            parcels = inbound.unpack(frame)
            self._unpaid[name] += sum([parcel[2] for parcel in parcels])
            self.replies.put([parcel[0] for parcel in parcels])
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
        for name, inbound in self._outputs.items():
            inbound.grant(self._unpaid[name])
            self._unpaid[name] = 0

    def finish(self, error: MeshError | None) -> None:
        """The first call decides the status. After an error, every stage is told to stop."""
        if self.is_over:
            return
        self.is_over = True
        self._outputs.clear()
        self._when_open = None
        if self._at_gate:
            keeper, ticket = self._at_gate
            keeper.leave(ticket)
        if error is not None and not self.route:
            self._membership.recorder.status(error)
            return self.replies.finish(error)
        if error is not None and error.code is StatusCode.UNAVAILABLE and error.stage in self.route:
            self.route[error.stage].failed_at = time.monotonic()
        for name, outbound in self._inputs.items():
            outbound.discard()
            for transport, size in outbound.traffic.items():
                self._membership.recorder.traffic(INPUT, name, transport, size)
        for replica in self.route.values():
            if error is not None:
                replica.link.send(Frame(key=self._key, cancel=True))
            replica.release(self._key)
        duration = time.monotonic() - self._admitted_at
        stages = [self._summaries[name] for name in self.route if name in self._summaries]
        self.replies.finish(error or Summary(stages=stages, duration_seconds=duration))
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


def _contents(chunk: Chunk) -> list[str]:
    names = [field.name for field, _ in chunk.ListFields() if field.name in CONTENT_FIELDS]
    return [name for name in names if name != "data"] + sorted(f"data.{key}" for key in chunk.data)


def _takes(only: Collection[str], name: str) -> bool:
    return name in only or name.partition(".")[0] in only


def _check_taken(chunk: Chunk, taken: set[str]) -> None:
    """Input that no stage takes would vanish without a word."""
    given = _contents(chunk)
    if given and not any(_takes(taken, name) for name in given):
        refused = f"{' or '.join(given):.200}"
        message = f"this pipeline takes no {refused}; it takes {', '.join(sorted(taken))}"
        raise invalid(message, given[0])
