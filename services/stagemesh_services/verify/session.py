"""Runs a request through the mesh, then through the references, and judges each output."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stagemesh.chunk import Chunk, narrowed
from stagemesh.client.launch import launch_loaded
from stagemesh.params import resolve
from stagemesh.pipeline.importing import import_target
from stagemesh.pipeline.placement.devices import place
from stagemesh.pipeline.spec import Pipeline
from stagemesh_services.verify import Case, Reference, Tolerance
from stagemesh_services.verify.compare import compare, fields
from stagemesh_services.verify.in_process import Outputs, run_twice
from stagemesh_services.worker.context import internal_fields
from stagemesh_services.worker.loading import checked_params

SAME_STAGES = "the same stages, called in one process"
_DEFAULT_TEXT = "Explain in two sentences why the sky is blue."
# For each stage that declares them: a short answer that can be repeated.
_GREEDY = {"temperature": 0, "seed": 0, "max_tokens": 32}

Params = dict[str, dict[str, Any]]


def verify(
    pipeline: Pipeline,
    inputs: list[Chunk],
    params: Params,
    sources: dict[str, list[str]],
    outputs: list[str],
    **options: Any,
) -> dict[str, Any]:
    """A report for each output stage. `options` go to `Client.generate`."""
    code = {name: import_target(pipeline.stages[name].uses, pipeline.folder) for name in sources}
    references = {
        name: each.reference
        for name, each in code.items()
        # Not an inherited one: a subclass computes something else.
        if isinstance(getattr(each, "__dict__", {}).get("reference"), Reference)
    }
    pipeline = _with_args(pipeline, references)
    inputs = inputs or _default_inputs(references)
    params, resolved = dict(params), {}
    for name, each in code.items():
        stage = pipeline.stages[name]
        plugin = stage.plugin and import_target(stage.plugin.uses, pipeline.folder)
        defaults, declared = checked_params(stage.uses, each, stage.params, plugin)
        greedy = {key: value for key, value in _GREEDY.items() if key in (declared or ())}
        params[name] = greedy | params.get(name, {})
        given = {**defaults, **params[name]}
        resolved[name] = given if declared is None else resolve(declared, given)

    got: Outputs = {name: [] for name in outputs}
    with launch_loaded(pipeline) as client:
        for chunk in client.generate(inputs, outputs=outputs, params=params, **options):
            got[chunk.source].append(chunk)
    # The mesh has stopped, so the references have its memory.
    case = Case(pipeline, inputs, resolved, sources, outputs, _take_devices(pipeline, sources))
    reports = dict(_reports(case, references, got))
    return {name: reports[name] for name in outputs}


def _with_args(pipeline: Pipeline, references: dict[str, Reference]) -> Pipeline:
    stages = dict(pipeline.stages)
    for name, reference in references.items():
        if not stages[name].addresses:  # one that runs elsewhere has loaded already
            stages[name] = replace(stages[name], args={**reference.args, **stages[name].args})
    return replace(pipeline, stages=stages)


def _default_inputs(references: dict[str, Reference]) -> list[Chunk]:
    makers = [reference.inputs for reference in references.values() if reference.inputs]
    return makers[0]() if makers else [Chunk(text=_DEFAULT_TEXT)]


def _take_devices(pipeline: Pipeline, names: dict[str, Any]) -> dict[str, str]:
    """Keeps this process to the GPUs that the mesh used."""
    firsts = {name: replicas[0] for name, replicas in place(pipeline, names).items()}
    gpus = [gpu for each in firsts.values() for gpu in each.env["CUDA_VISIBLE_DEVICES"].split(",")]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(filter(None, gpus)))
    return {name: placement.device for name, placement in firsts.items()}


def _reports(
    case: Case, references: dict[str, Reference], got: Outputs
) -> Iterator[tuple[str, dict[str, Any]]]:
    left = list(case.outputs)
    # From the end, since a reference for the last stage may bring those before it.
    for stage in reversed(case.outputs):
        if stage in left and (reference := references.get(stage)):
            for name, expected in reference.run(case, stage).items():
                if name in left:
                    left.remove(name)
                    expected = _for_client(case, name, expected)
                    # Text is always compared: an empty answer is an answer.
                    unknown = fields(got[name]).keys() - fields(expected).keys() - {"text"}
                    skipped = dict.fromkeys(unknown, "the reference does not make it")
                    rows = _judge(got[name], expected, reference.tolerance, skipped)
                    yield name, _report(reference.name, reference.independent, rows)
    if left:
        first, second = asyncio.run(run_twice(case))
        for name in left:
            repeated = _judge(second[name], first[name], Tolerance(), {})
            skipped = {
                field: "it differs from run to run in one process too"
                for field, row in repeated.items()
                if row["result"] == "mismatch"
            }
            rows = _judge(got[name], first[name], Tolerance(), skipped)
            yield name, _report(SAME_STAGES, False, rows)


def _for_client(case: Case, name: str, chunks: list[Chunk]) -> list[Chunk]:
    only, internal = case.pipeline.stages[name].output_only, internal_fields(case.code(name))
    return [narrowed(chunk, only, internal) for chunk in chunks]


def _report(reference: str, independent: bool, rows: dict[str, Any]) -> dict[str, Any]:
    return {"reference": reference, "independent": independent, "fields": rows}


def _judge(
    got: list[Chunk], expected: list[Chunk], tolerance: Tolerance, skipped: dict[str, str]
) -> dict[str, dict[str, str]]:
    ours, theirs, rows = fields(got), fields(expected), {}
    for name in theirs | ours:
        if name in skipped:
            rows[name] = {"result": "skipped", "detail": skipped[name]}
        else:
            matches, detail = compare(ours.get(name, []), theirs.get(name, []), tolerance)
            rows[name] = {"result": "match" if matches else "mismatch", "detail": detail}
    return rows
