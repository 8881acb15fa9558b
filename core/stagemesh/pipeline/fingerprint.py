"""What two processes compare to know that they mean the same stage."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from stagemesh.pipeline.spec import CodeSpec, Edge, Pipeline


def fingerprint(pipeline: Pipeline, stage_name: str) -> str:
    """Covers what the stage does and its edges, not where or how many times it runs.

    Processes of different releases compare this, so a new key may count only when it is set.
    """
    stage = pipeline.stages[stage_name]
    meaning: dict[str, Any] = {
        "name": stage.name,
        "uses": stage.uses,
        "model": stage.model,
        "args": stage.args,
        "params": stage.params,
        "output": stage.output,
        # A join sees the order of its inbound edges. Nothing sees that of the outbound ones.
        "into": [_edge(edge) for edge in pipeline.edges_into(stage_name)],
        "from": {edge.target: _edge(edge) for edge in pipeline.edges_from(stage_name)},
    }
    if stage.plugin:
        meaning["plugin"] = _transform(stage.plugin)
    if stage.revision:
        meaning["revision"] = stage.revision
    if stage.output_only:
        meaning["output_only"] = sorted(stage.output_only)
    return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:16]


def _edge(edge: Edge) -> list[Any]:
    only = sorted(edge.only or ())
    return [edge.source, only, _transform(edge.send), _transform(edge.receive), edge.stream]


def _transform(transform: CodeSpec | None) -> list[Any] | None:
    return [transform.uses, transform.args] if transform else None
