"""The reference of last resort: the pipeline's own stages, one after another in this process."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from stagemesh.chunk import CLIENT, INPUT, Chunk
from stagemesh.errors import MeshError
from stagemesh.pipeline.spec import Edge
from stagemesh.wire import codec, splice
from stagemesh.wire.flow import parcel
from stagemesh.wire.signal import Signal
from stagemesh_services.verify import Case
from stagemesh_services.worker.context import StageContext
from stagemesh_services.worker.loading import Code, load_stage
from stagemesh_services.worker.outlet import Target
from stagemesh_services.worker.stage_request import Ticket

Outputs = dict[str, list[Chunk]]


class _Tape(list[splice.Payload]):
    """The chunks of one edge, serialized so that no stage sees another's objects."""

    credit = 1
    granted = Signal()

    def put(self, payload: bytes) -> None:
        self.append(payload)

    async def send(self, payload: bytes, detached: Sequence[Any] = ()) -> None:
        self.append(codec.inline(payload, detached))


async def run_twice(case: Case) -> tuple[Outputs, Outputs]:
    """The second run shows what is random, and so cannot be compared."""
    hosts = []
    try:
        for name in case.sources:
            stage = await asyncio.to_thread(load_stage, case.pipeline, name, case.devices[name])
            hosts.append(StageContext(case.pipeline, name, stage))
            await stage.call_hook("warmup")
        return await _run(case, hosts), await _run(case, hosts)
    finally:
        for host in hosts:
            await host.stage.call_hook("close")


async def _run(case: Case, hosts: list[StageContext]) -> Outputs:
    tapes: dict[tuple[str, str], _Tape] = {}
    outputs = frozenset(case.pipeline.stages[name].output or "" for name in case.outputs)
    for host in hosts:
        name, stage, inputs = host.name, host.stage, {}
        call = partial(_call, host, Ticket("verify", outputs=outputs))
        for source in case.sources[name]:
            edge = host.edges_in.get(source) or Edge(source, name)
            tape = _from_client(case.inputs, edge) if source == INPUT else tapes[source, name]
            if code := stage.receive.get(source):
                tape = (await call(code, {}, {source: tape}, {name: None}))[name]
            inputs[source] = tape
        edges = {to: host.edges_out[to] for to in case.sources if name in case.sources[to]}
        targets = {to: None if edge.send else edge.only for to, edge in edges.items()}
        if name in case.outputs:
            targets[CLIENT] = None
        for to, tape in (await call(stage.main, case.params[name], inputs, targets)).items():
            if code := stage.send.get(to):
                only = {to: edges[to].only}
                tape = (await call(code, {}, {name: tape}, only))[to]
            tapes[name, to] = tape
    return {name: [codec.load(each) for each in tapes[name, CLIENT]] for name in case.outputs}


def _from_client(chunks: list[Chunk], edge: Edge) -> _Tape:
    messages = map(codec.encode, chunks)
    passed = (each if edge.only is None else codec.select(each, edge.only) for each in messages)
    return _Tape(each.SerializeToString() for each in passed if each is not None)


async def _call(
    host: StageContext,
    ticket: Ticket,
    code: Code,
    params: dict[str, Any],
    inputs: dict[str, _Tape],
    targets: Mapping[str, Collection[str] | None],
) -> dict[str, _Tape]:
    step = host.step(code)
    for source, tape in inputs.items():
        lane = step.inbox.add_lane(source)
        lane.put([parcel(each) for each in tape])
        lane.end()
    outputs = {name: _Tape() for name in targets}
    for name, only in targets.items():
        step.outlet.targets[name] = Target(outputs[name], lambda: None, only)
    done: asyncio.Future[MeshError | None] = asyncio.Future()
    step.start(ticket, code.params(params), done.set_result)
    if error := await done:
        raise error
    return outputs
