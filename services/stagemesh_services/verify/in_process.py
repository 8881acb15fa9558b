"""The reference of last resort: the pipeline's own stages, one after another in this process."""

from __future__ import annotations

import asyncio

from stagemesh.chunk import CLIENT, INPUT, Chunk, narrowed
from stagemesh.pipeline.spec import Edge
from stagemesh.wire import codec
from stagemesh_services.verify import Case
from stagemesh_services.worker.context import StageContext
from stagemesh_services.worker.in_process import Tape, play
from stagemesh_services.worker.loading import load_stage
from stagemesh_services.worker.task import Ticket

Outputs = dict[str, list[Chunk]]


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
    tapes: dict[tuple[str, str], Tape] = {}
    outputs = frozenset(case.pipeline.stages[name].output or "" for name in case.outputs)
    ticket = Ticket("verify", outputs=outputs)
    for host in hosts:
        name, stage, inputs = host.name, host.stage, {}
        for source in case.sources[name]:
            edge = host.edges_in.get(source) or Edge(source, name)
            tape = _from_client(case.inputs, edge) if source == INPUT else tapes[source, name]
            if code := stage.receive.get(source):
                tape = (await play(host.step(code), ticket, {}, {source: tape}, {name: None}))[name]
            inputs[source] = tape
        edges = {to: host.edges_out[to] for to in case.sources if name in case.sources[to]}
        targets = {to: None if edge.send else edge.only for to, edge in edges.items()}
        if name in case.outputs:
            targets[CLIENT] = None
        sent = await play(host.step(stage.main), ticket, case.params[name], inputs, targets)
        for to, tape in sent.items():
            if code := stage.send.get(to):
                only = {to: edges[to].only}
                tape = (await play(host.step(code), ticket, {}, {name: tape}, only))[to]
            tapes[name, to] = tape
    return {
        host.name: [
            narrowed(codec.load(each), host.to_client.only, host.internal)
            for each in tapes[host.name, CLIENT]
        ]
        for host in hosts
        if host.name in case.outputs
    }


def _from_client(chunks: list[Chunk], edge: Edge) -> Tape:
    messages = map(codec.encode, chunks)
    passed = (each if edge.only is None else codec.select(each, edge.only) for each in messages)
    return Tape(each.SerializeToString() for each in passed if each is not None)
