"""A Pipeline as a file that loads back to the same Pipeline."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import yaml

from stagemesh.chunk import INPUT
from stagemesh.pipeline.graph import with_input_edges
from stagemesh.pipeline.spec import CodeSpec, Edge, Limits, Pipeline, Stage
from stagemesh.pipeline.yaml_reader import unquoted


def dump_pipeline(pipeline: Pipeline) -> str:
    """Defaults are left out, and so is the folder."""
    limits = _without(dataclasses.asdict(pipeline.limits), dataclasses.asdict(Limits()))
    data = {
        "name": pipeline.name,
        "stages": {name: _stage(stage) for name, stage in pipeline.stages.items()},
        "edges": [_edge(edge) for edge in _written_edges(pipeline)],
        "limits": limits,
    }
    return yaml.dump(
        _without(data, {"edges": [], "limits": {}}),
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        width=sys.maxsize,
    )


def _without(data: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if value != defaults.get(key)}


def _stage(stage: Stage) -> dict[str, Any]:
    alike = len(set(stage.devices)) == 1
    only = stage.output_only
    data = {
        "uses": stage.uses,
        "model": stage.model,
        "revision": stage.revision,
        "engine": stage.engine,
        "cpu_weights": stage.cpu_weights,
        "plugin": _transform(stage.plugin),
        "devices": stage.devices[0] if alike else list(stage.devices),
        "replicas": stage.replicas if alike else 1,
        "args": stage.args,
        "params": stage.params,
        "output": _OneLine(type=stage.output, only=list(only)) if only else stage.output,
        "address": stage.addresses[0] if len(stage.addresses) == 1 else list(stage.addresses),
        "standalone": stage.standalone,
    }
    defaults: dict[str, Any] = {"engine": "auto", "devices": "auto", "replicas": 1, "address": []}
    defaults |= {"cpu_weights": "float", "args": {}, "params": {}, "standalone": False}
    return _without(data, defaults)


def _written_edges(pipeline: Pipeline) -> tuple[Edge, ...]:
    """The edges, less those at the end that loading adds again."""
    edges = pipeline.edges
    while edges and edges[-1] == Edge(INPUT, edges[-1].target):
        if with_input_edges(pipeline.stages, edges[:-1]) != pipeline.edges:
            break
        edges = edges[:-1]
    return edges


def _edge(edge: Edge) -> _OneLine:
    data = {
        "from": edge.source,
        "to": edge.target,
        "only": edge.only and list(edge.only),
        "send": _transform(edge.send),
        "receive": _transform(edge.receive),
        "stream": edge.stream,
    }
    return _OneLine(_without(data, {"stream": True}))


def _transform(transform: CodeSpec | None) -> Any:
    if transform and transform.args:
        return {"uses": transform.uses, "args": transform.args}
    return transform and transform.uses


class _OneLine(dict[str, Any]):
    pass


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        # PyYAML decides on quotes by YAML 1.1, which would leave the text "1e-4" bare.
        quoted = not text.isprintable() or not isinstance(unquoted(text), str)
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if quoted else None)

    def one_line(self, data: _OneLine) -> yaml.Node:
        return self.represent_mapping("tag:yaml.org,2002:map", data, flow_style=True)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(_OneLine, _Dumper.one_line)
