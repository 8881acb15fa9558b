"""The reference of last resort: the pipeline's own stages, one after another in this process."""

from __future__ import annotations

import asyncio

from stagemesh.chunk import CLIENT, INPUT, Chunk, narrowed
from stagemesh.pipeline.placement.devices import Placement
from stagemesh.pipeline.spec import Edge
from stagemesh.wire import codec
from stagemesh_services.verify import Case
from stagemesh_services.worker.context import StageContext
from stagemesh_services.worker.in_process import Tape, play
from stagemesh_services.worker.loading import load_stage
from stagemesh_services.worker.stage_request import Ticket

Outputs = dict[str, list[Chunk]]


async def run_twice(case: Case) -> tuple[Outputs, Outputs]:
    """The second run shows what is random, and so cannot be compared."""
    contexts = []
    try:
        for name in case.sources:
            placement = Placement(case.devices[name], {})
            stage = await asyncio.to_thread(load_stage, case.pipeline, name, placement)
            contexts.append(StageContext(case.pipeline, name, stage))
            await stage.call_hook("warmup")
        return await _run(case, contexts), await _run(case, contexts)
    finally:
        for context in contexts:
            await context.stage.call_hook("close")


async def _run(case: Case, contexts: list[StageContext]) -> Outputs:
    tapes: dict[tuple[str, str], Tape] = {}
    outputs = frozenset(case.pipeline.stages[name].output or "" for name in case.outputs)
    ticket = Ticket("verify", outputs=outputs)
    for context in contexts:
        name, stage, inputs = context.name, context.stage, {}
        for source in case.sources[name]:
            edge = context.edges_in.get(source) or Edge(source, name)
            tape = _from_client(case.inputs, edge) if source == INPUT else tapes[source, name]
            if code := stage.receive.get(source):
                tape = (
                    await play(context.new_task(code), ticket, {}, {source: tape}, {name: None})
                )[name]
            inputs[source] = tape
        edges = {to: context.edges_out[to] for to in case.sources if name in case.sources[to]}
        targets = {to: None if edge.send else edge.only for to, edge in edges.items()}
        if name in case.outputs:
            targets[CLIENT] = None
        sent = await play(context.new_task(stage.main), ticket, case.params[name], inputs, targets)
        for to, tape in sent.items():
            if code := stage.send.get(to):
                only = {to: edges[to].only}
                tape = (await play(context.new_task(code), ticket, {}, {name: tape}, only))[to]
            tapes[name, to] = tape
    return {
        context.name: [
            narrowed(codec.load(each), context.to_client.only, context.internal)
            for each in tapes[context.name, CLIENT]
        ]
        for context in contexts
        if context.name in case.outputs
    }


def _from_client(chunks: list[Chunk], edge: Edge) -> Tape:
    messages = map(codec.encode, chunks)
    passed = (each if edge.only is None else codec.select(each, edge.only) for each in messages)
    return Tape(each.SerializeToString() for each in passed if each is not None)
