"""Validate a pipeline and draw its graph, without loading a model."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from stagemesh.chunk import CLIENT, INPUT
from stagemesh.client.launch import import_path
from stagemesh.pipeline import builtins
from stagemesh.pipeline.document import Keys
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.importing import check_target, code_of
from stagemesh.pipeline.load import NO_MODEL
from stagemesh.pipeline.placement.engines import Offer
from stagemesh.pipeline.spec import Edge, Ignored, Pipeline, Stage
from stagemesh.process.children import Child
from stagemesh_coordinator.cli.engine_plan import engine_plan, placed_here, plan_lines

_IMPORT_SECONDS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the graph or the error as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        pipeline = args.load()
    except PipelineError as error:
        return _refuse([error], (), args.json)
    errors, warnings, found = _find_code(pipeline)
    try:
        placed, doubts = placed_here(pipeline)
        warnings += doubts
    except PipelineError as error:
        errors.append(error)
    offers: dict[str, Offer | None] = {}
    # Importing can take seconds, so it waits until the rest is right.
    for name, keys, message, is_error in () if errors else _check_settings(pipeline, found, offers):
        assert pipeline.document is not None
        located = pipeline.document.error(keys, f"stage '{name}': {message}")
        if is_error:
            errors.append(located)
        else:
            warnings.append(str(located))
    if pipeline.needs_model:
        warnings.append(NO_MODEL)
    if errors:
        return _refuse(errors, pipeline.ignored, args.json, warnings)
    plan = engine_plan(pipeline, placed, offers)
    if args.json:
        print(json.dumps(_describe(pipeline, warnings) | {"engines": plan}, indent=2))
    else:
        print(_draw(pipeline, plan_lines(plan)), end="\n\n" if pipeline.ignored else "\n")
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


def _find_code(pipeline: Pipeline) -> tuple[list[PipelineError], list[str], list[str]]:
    """Errors, warnings for stages that run elsewhere, and the stages whose code is all here."""
    errors, warnings, found = [], [], dict(pipeline.stages)
    for name, stage in pipeline.stages.items():
        for uses in dict.fromkeys(each.uses for each in code_of(pipeline, name)):
            try:
                check_target(uses, pipeline.folder)
            except PipelineError as error:
                found.pop(name, None)
                located = PipelineError(f"stage '{name}': {error}", pipeline.mentions.get(uses))
                if stage.addresses:
                    warnings.append(str(located))
                else:
                    errors.append(located)
    return errors, warnings, list(found)


def _check_settings(
    pipeline: Pipeline, names: list[str], offers: dict[str, Offer | None]
) -> Iterator[tuple[str, Keys, str, bool]]:
    """Imports the stages in a child, and in another after each that ends its process.

    Fills in `offers` with what each says of its engine.
    """
    left = [name for name in names if _is_worth_importing(pipeline, pipeline.stages[name])]
    while left:
        settings = {"stages": left, "seconds": _IMPORT_SECONDS}
        env = {**import_path(), "PYTHONBREAKPOINT": "0"}
        child = Child("stagemesh_services.worker.checking", pipeline.name, pipeline, settings, env)
        started = time.monotonic()
        try:
            while left and (line := child.events.readline()):
                started = time.monotonic()
                name, said, told = left.pop(0), set(), json.loads(line)
                if "offer" in told:
                    offers[name] = Offer(*told["offer"]) if told["offer"] else None
                for keys, message, is_error in told["findings"]:
                    if message not in said:  # A key's mistake shows again in later trials.
                        said.add(message)
                        yield name, tuple(keys), message, is_error
        finally:
            status = child.reap()
        if left:
            # The child ends itself by its own clock, which may have started a moment sooner.
            is_slow = status != 0 and time.monotonic() - started > 0.9 * _IMPORT_SECONDS
            why = f"took over {_IMPORT_SECONDS} s" if is_slow else "ended the process"
            name = left.pop(0)
            yield name, ("stages", name, "uses"), f"not checked: importing it {why}", False


def _is_worth_importing(pipeline: Pipeline, stage: Stage) -> bool:
    """A built-in that is given nothing cannot be wrong, and would import torch."""
    is_set = stage.params or stage.plugin or stage.revision or stage.engine != "auto"
    is_set = is_set or stage.uses not in builtins.builtin("stages")  # Only it knows its engine.
    return any(is_set or ":" in each.uses or each.args for each in code_of(pipeline, stage.name))


def _describe(pipeline: Pipeline, warnings: list[str]) -> dict[str, Any]:
    stages = {
        name: {
            "uses": stage.uses,
            "model": stage.model,
            "revision": stage.revision,
            "engine": stage.engine,
            "cpu_weights": stage.cpu_weights,
            "plugin": stage.plugin and dataclasses.asdict(stage.plugin),
            "devices": stage.devices,
            "replicas": stage.replicas,
            "args": stage.args,
            "params": stage.params,
            "output": stage.output,
            "output_only": stage.output_only,
            "address": stage.addresses,
            "standalone": stage.standalone,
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


def _draw(pipeline: Pipeline, engines: list[str]) -> str:
    width = max(len(name) for name in (CLIENT, *pipeline.stages))
    lines = [f"{pipeline.name}: valid", "", *engines, *[""] * bool(engines)]
    for name in (INPUT, *pipeline.stages):
        stage = pipeline.stages.get(name)
        lines.append(f"{name:{width + 6}}  {_stage_notes(stage) if stage else ''}")
        arrows = [(edge.target, _edge_notes(edge)) for edge in pipeline.edges_from(name)]
        if stage and stage.output:
            only = _edge_notes(Edge(name, CLIENT, stage.output_only))
            arrows.append((CLIENT, f"output {stage.output}{only and ', '}{only}"))
        lines += [f"  --> {target:{width}}  {notes}" for target, notes in arrows]
    return "\n".join(line.rstrip() for line in lines)


def _stage_notes(stage: Stage) -> str:
    notes = [
        f"uses {stage.uses}",
        stage.standalone and "standalone",
        stage.model and f"model {stage.model}",
        stage.revision and f"revision {stage.revision}",
        stage.engine != "auto" and f"engine {stage.engine}",
        stage.cpu_weights != "float" and f"cpu_weights {stage.cpu_weights}",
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
