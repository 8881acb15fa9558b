"""Validate a pipeline and draw its graph, without loading a model."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from typing import Any

from stagemesh.chunk import CLIENT, INPUT
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.registry import check_target
from stagemesh.pipeline.spec import Edge, Pipeline, Stage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the graph or the error as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        pipeline = args.load()
        warnings = _check_code(pipeline)
    except PipelineError as error:
        if args.json:
            source, line = error.origin or (None, None)
            print(json.dumps({"valid": False, "error": str(error), "source": source, "line": line}))
        else:
            print(f"error: {error}", file=sys.stderr)
        return 2
    if args.json:
        print(json.dumps(_describe(pipeline, warnings), indent=2))
    else:
        print(_draw(pipeline))
        for warning in warnings:
            print(f"warning: {warning}", file=sys.stderr)
    return 0


def _check_code(pipeline: Pipeline) -> list[str]:
    """Code that is missing is an error, or a warning for a stage that runs elsewhere."""
    warnings = []
    for name, stage in pipeline.stages.items():
        transforms = [stage.plugin, *(edge.receive for edge in pipeline.edges_into(name))]
        transforms += [edge.send for edge in pipeline.edges_from(name)]
        for uses in (stage.uses, *(each.uses for each in transforms if each)):
            try:
                check_target(uses, pipeline.folder)
            except PipelineError as error:
                located = PipelineError(f"stage '{name}': {error}", pipeline.mentions.get(uses))
                if not stage.addresses:
                    raise located from None
                warnings.append(str(located))
    return warnings


def _describe(pipeline: Pipeline, warnings: list[str]) -> dict[str, Any]:
    stages = {
        name: {
            "uses": stage.uses,
            "model": stage.model,
            "engine": stage.engine,
            "plugin": stage.plugin and dataclasses.asdict(stage.plugin),
            "devices": stage.devices,
            "replicas": stage.replicas,
            "args": stage.args,
            "params": stage.params,
            "output": stage.output,
            "address": stage.addresses,
            "fingerprint": fingerprint(pipeline, name),
        }
        for name, stage in pipeline.stages.items()
    }
    edges = [
        {
            "from": edge.source,
            "to": edge.target,
            "only": edge.only,
            "send": edge.send and dataclasses.asdict(edge.send),
            "receive": edge.receive and dataclasses.asdict(edge.receive),
            "stream": edge.stream,
        }
        for edge in pipeline.edges
    ]
    described = {
        "valid": True,
        "name": pipeline.name,
        "stages": stages,
        "edges": edges,
        "limits": dataclasses.asdict(pipeline.limits),
        "warnings": warnings,
    }
    # JSON has no infinity, so that becomes the text "Infinity".
    return json.loads(json.dumps(described), parse_constant=str)


def _draw(pipeline: Pipeline) -> str:
    width = max(len(name) for name in (CLIENT, *pipeline.stages))
    lines = [f"{pipeline.name}: valid", ""]
    for name in (INPUT, *pipeline.stages):
        stage = pipeline.stages.get(name)
        lines.append(f"{name:{width + 6}}  {_stage_notes(stage) if stage else ''}")
        arrows = [(edge.target, _edge_notes(edge)) for edge in pipeline.edges_from(name)]
        if stage and stage.output:
            arrows.append((CLIENT, f"output {stage.output}"))
        lines += [f"  --> {target:{width}}  {notes}" for target, notes in arrows]
    return "\n".join(line.rstrip() for line in lines)


def _stage_notes(stage: Stage) -> str:
    notes = [
        f"uses {stage.uses}",
        stage.model and f"model {stage.model}",
        stage.engine != "auto" and f"engine {stage.engine}",
        stage.plugin and f"plugin {stage.plugin.uses}",
        stage.replicas > 1 and f"{stage.replicas} replicas",
        set(stage.devices) != {"auto"} and f"devices {' | '.join(stage.devices)}",
        stage.addresses and f"at {' | '.join(stage.addresses)}",
    ]
    return ", ".join(note for note in notes if isinstance(note, str))


def _edge_notes(edge: Edge) -> str:
    notes = [
        edge.only and f"only {' + '.join(edge.only)}",
        edge.send and f"send {edge.send.uses}",
        edge.receive and f"receive {edge.receive.uses}",
        not edge.stream and "not streamed",
    ]
    return ", ".join(note for note in notes if isinstance(note, str))
