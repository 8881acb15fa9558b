"""Prunes the graph to the stages that a request needs, and writes down its route."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from stagemesh.chunk import INPUT
from stagemesh.errors import invalid, unknown_name
from stagemesh.pipeline.spec import Edge, Pipeline
from stagemesh.v1.stage_pb2 import Route


@dataclass(frozen=True, eq=False)
class RoutePlan:
    # Who feeds each stage. Producers come before their consumers.
    sources: dict[str, tuple[str, ...]]
    # The output type of each stage whose chunks the client wants.
    outputs: dict[str, str]
    # Where the client's input may go, to a pruned stage too.
    input_edges: tuple[Edge, ...]
    # The stage whose sound the client gets, or the first of several.
    speaker: str | None


def make_plan(pipeline: Pipeline, outputs: Sequence[str], entry: str) -> RoutePlan:
    edges = _edges_from(pipeline, entry) if entry else list(pipeline.edges)
    reachable = {edge.target for edge in edges}
    wanted = _resolve_outputs(pipeline, outputs, reachable, entry)
    needed = set(wanted)
    for name in reversed(pipeline.stages):
        if name in needed:
            needed.update(edge.source for edge in edges if edge.target == name)
    sources = {
        name: tuple(edge.source for edge in edges if edge.target == name)
        for name in pipeline.stages
        if name in needed
    }
    types = {name: pipeline.stages[name].output or "" for name in wanted}
    speaker = next((name for name in sources if types.get(name) == "audio"), None)
    return RoutePlan(sources, types, tuple(edge for edge in edges if edge.source == INPUT), speaker)


@lru_cache(1024)
def write_route(plan: RoutePlan, replicas: tuple[tuple[str, str, int], ...]) -> bytes:
    """`replicas` has an address, a server name and a session for each stage of the plan."""
    route = Route()
    for name, (address, server_name, session) in zip(plan.sources, replicas, strict=True):
        route.hops.add(
            stage=name,
            address=address,
            server_name=server_name,
            session=session,
            sources=plan.sources[name],
            output=plan.outputs.get(name),
        )
    return route.SerializeToString()


def onward(pipeline: Pipeline, stage: str) -> list[str]:
    """`stage` and all that it feeds, however indirectly, in order."""
    reached = {stage}
    for name in (INPUT, *pipeline.stages):
        if name in reached:
            reached.update(edge.target for edge in pipeline.edges_from(name))
    return [name for name in pipeline.stages if name in reached]


def _edges_from(pipeline: Pipeline, entry: str) -> list[Edge]:
    if entry not in pipeline.stages:
        raise invalid(unknown_name("entry stage", entry, pipeline.stages), "entry")
    reached = set(onward(pipeline, entry))
    return [Edge(INPUT, entry), *(edge for edge in pipeline.edges if edge.source in reached)]


def _resolve_outputs(
    pipeline: Pipeline, outputs: Sequence[str], reachable: set[str], entry: str
) -> frozenset[str]:
    types = {name: stage.output for name, stage in pipeline.stages.items() if stage.output}
    if not outputs:
        return frozenset(types.keys() & reachable)
    wanted: set[str] = set()
    for output in outputs:
        # A stage's name wins over a type that is spelled the same.
        named = {output} if output in types else {n for n, kind in types.items() if kind == output}
        if not named and output in pipeline.stages:
            raise invalid(f"stage '{output}' has no `output` in the pipeline", "outputs")
        if not named:
            known = dict.fromkeys([*types, *types.values()])
            raise invalid(unknown_name("output", output, known), "outputs")
        if not named & reachable:
            message = f"output '{output}' does not come after the entry stage '{entry}'"
            if not entry:
                message = f"output '{output}' is of a standalone stage; name that stage as `entry`"
            raise invalid(message, "outputs")
        wanted |= named & reachable
    return frozenset(wanted)
