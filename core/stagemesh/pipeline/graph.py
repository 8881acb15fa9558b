"""The rules about a pipeline's graph as a whole."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Sequence

from stagemesh.chunk import INPUT
from stagemesh.pipeline.document import Document
from stagemesh.pipeline.spec import OUTPUT_TYPES, Edge, Stage


def checked_order(
    document: Document, stages: dict[str, Stage], edges: Sequence[Edge]
) -> dict[str, Stage]:
    """The stages with producers first, and otherwise in the file's order."""
    positions: dict[tuple[str, str], int] = {}
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter(dict.fromkeys(stages, ()))
    for index, edge in enumerate(edges):
        first = positions.setdefault((edge.source, edge.target), index)
        if first != index:
            raise document.error(
                ("edges", index),
                f"duplicate edge {edge.source} -> {edge.target};"
                f" the first is at {document.origin(('edges', first))}",
            )
        if edge.source != INPUT:
            sorter.add(edge.target, edge.source)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise document.error(
            ("edges", positions[cycle[-2], cycle[-1]]),
            f"the edges form a cycle: {' -> '.join(cycle)}",
        ) from None
    _check_outputs(document, stages, edges)

    rank = {name: index for index, name in enumerate(stages)}
    ready: list[tuple[int, str]] = []
    ordered = {}
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (rank[name], name))
        _, name = heapq.heappop(ready)
        ordered[name] = stages[name]
        sorter.done(name)
    return ordered


def with_input_edges(stages: dict[str, Stage], edges: Sequence[Edge]) -> tuple[Edge, ...]:
    fed = {edge.target for edge in edges}
    unfed = (name for name, stage in stages.items() if name not in fed and not stage.standalone)
    return (*edges, *(Edge(INPUT, name) for name in unfed))


def _check_outputs(document: Document, stages: dict[str, Stage], edges: Sequence[Edge]) -> None:
    standalone = [stage for stage in stages.values() if stage.standalone]
    if mute := [stage.name for stage in standalone if not stage.output]:
        raise document.error(
            ("stages", mute[0]),
            f"stage '{mute[0]}' is `standalone`, so it needs an `output`, such as data",
        )
    if not any(stage.output and not stage.standalone for stage in stages.values()):
        which = "no stage that is not `standalone`" if standalone else "no stage"
        raise document.error(
            ("stages",),
            f"{which} has an `output`, so clients would get nothing;"
            f" set it to one of {', '.join(OUTPUT_TYPES)}",
        )
    producers = {edge.source for edge in edges}
    for name, stage in stages.items():
        if not stage.output and name not in producers:
            raise document.error(
                ("stages", name),
                f"stage '{name}' feeds nothing; give it an `output` or an edge to another stage",
            )
