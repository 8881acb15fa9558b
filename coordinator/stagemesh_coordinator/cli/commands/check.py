"""Validate a pipeline and draw its graph, without loading a model."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any

from stagemesh.chunk import CLIENT, INPUT
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.importing import check_target
from stagemesh.pipeline.load import NO_MODEL
from stagemesh.pipeline.placement import gpu_memory
from stagemesh.pipeline.spec import Edge, Ignored, Pipeline, Stage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the graph or the error as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        pipeline = args.load()
    except PipelineError as error:
        return _refuse([error], (), args.json)
    errors, warnings = _check_code(pipeline)
    try:
        gpu_memory.check_as_written(pipeline)
    except PipelineError as error:
        errors.append(error)
    if pipeline.needs_model:
        warnings.append(NO_MODEL)
    if errors:
        return _refuse(errors, pipeline.ignored, args.json, warnings)
    if args.json:
        print(json.dumps(_describe(pipeline, warnings), indent=2))
    else:
        print(_draw(pipeline), end="\n\n" if pipeline.ignored else "\n")
        _print_notes(pipeline.ignored, warnings)
    return 0


def _refuse(
    errors: list[PipelineError],
    ignored: Sequence[Ignored],
    as_json: bool,
    warnings: Sequence[str] = (),
) -> int:
    if as_json:
        source, line = errors[0].origin or (None, None)
        error = "\n".join(map(str, errors))
        report = {"valid": False, "error": error, "source": source, "line": line}
        print(json.dumps(report | {"ignored": _listed(ignored)}))
    else:
        _print_notes(ignored, warnings)
        print(*(f"error: {error}" for error in errors), sep="\n", file=sys.stderr)
    return 2


def _print_notes(ignored: Sequence[Ignored], warnings: Sequence[str]) -> None:
    if ignored:
        print("These keys have no meaning here:", *ignored, sep="\n  ")
    sys.stdout.flush()
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def _listed(ignored: Sequence[Ignored]) -> list[dict[str, Any]]:
    return [{"key": each.key, "reason": each.reason, **each.origin._asdict()} for each in ignored]


def _check_code(pipeline: Pipeline) -> tuple[list[PipelineError], list[str]]:
    """Code that is missing is an error, or a warning for a stage that runs elsewhere."""
    errors, warnings = [], []
    for name, stage in pipeline.stages.items():
        transforms = [stage.plugin, *(edge.receive for edge in pipeline.edges_into(name))]
        transforms += [edge.send for edge in pipeline.edges_from(name)]
        for uses in dict.fromkeys([stage.uses, *(each.uses for each in transforms if each)]):
            try:
                check_target(uses, pipeline.folder)
            except PipelineError as error:
                located = PipelineError(f"stage '{name}': {error}", pipeline.mentions.get(uses))
                if stage.addresses:
                    warnings.append(str(located))
                else:
                    errors.append(located)
    return errors, warnings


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
        "ignored": _listed(pipeline.ignored),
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
