"""Pipelines that are served together: their names, and which of them a `--set` is for."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from typing import Any

from stagemesh.errors import unknown_name
from stagemesh.pipeline.errors import Origin, PipelineError
from stagemesh.pipeline.load import Draft, Reference, finish_draft, read_draft, read_override
from stagemesh.pipeline.spec import Pipeline

# Each with its PIPELINE argument as it was typed.
Drafts = list[tuple[str, Draft]]


def load_pipelines(
    references: Sequence[Reference],
    overrides: Sequence[str] = (),
    *,
    model: Reference | None = None,
    cpu: bool = False,
) -> list[Pipeline]:
    """As `load_pipeline`, for one or more. An override may begin with `PIPELINE:`."""
    if not references:
        raise PipelineError("there is no pipeline to serve")
    if model is not None and len(references) > 1:
        raise PipelineError(
            "--model cannot tell which pipeline it is for; give the checkpoint as a PIPELINE of "
            "its own, or use --set PIPELINE:stages.STAGE.model=CHECKPOINT"
        )
    drafts = [(os.fspath(each), read_draft(each, model, cpu)) for each in references]
    names = [_name(draft) for _, draft in drafts]
    for (typed, draft), name in zip(drafts, names, strict=True):
        # Any two chat models would both be `chat`, which nobody chose.
        if draft.is_checkpoint and names.count(name) > 1:
            draft.document.set(("name",), typed.rstrip(os.sep), Origin(typed))
    for override in overrides:
        _apply(drafts, override)
    pipelines = [finish_draft(draft, cpu) for _, draft in drafts]
    _check_names([typed for typed, _ in drafts], pipelines)
    return pipelines


def _apply(drafts: Drafts, override: str) -> None:
    key = override.partition("=")[0]
    # A name under `args` or `params` may have a colon of its own.
    start = 0 if key.strip().startswith(("stages.", "edges.")) else key.rfind(":") + 1
    keys, value, origin = read_override(override, start)
    chosen = [draft for _, draft in drafts]
    if start:
        which = key[: start - 1].strip()
        chosen = [draft for typed, draft in drafts if which == typed]
        chosen = chosen or [draft for _, draft in drafts if which == _name(draft)]
        if not chosen:
            names = dict.fromkeys(_name(draft) for _, draft in drafts)
            raise PipelineError(unknown_name("pipeline", which, names), origin)
    elif len(drafts) > 1 and keys[0] == "stages" and len(keys) > 1:
        stages = [name for draft in chosen for name in _top(draft, "stages", dict)]
        if keys[1] not in stages:
            message = unknown_name("stage", str(keys[1]), dict.fromkeys(stages))
            raise PipelineError(f"{message} (to add one, put PIPELINE: before the key)", origin)
        chosen = [draft for draft in chosen if keys[1] in _top(draft, "stages", dict)]
    elif len(drafts) > 1 and keys[0] in ("name", "stages", "edges"):
        example = f"{drafts[0][0]}:{key}"
        raise PipelineError(f"say which pipeline this is for, as in {example}=...", origin)
    for draft in chosen:
        draft.document.set(keys, copy.deepcopy(value), origin)


def _name(draft: Draft) -> str:
    return _top(draft, "name", str).strip() or draft.name


def _top(draft: Draft, key: str, kind: type) -> Any:
    """Empty where the file is wrong, which building it will say."""
    value = draft.document.data.get(key) if isinstance(draft.document.data, dict) else None
    return value if isinstance(value, kind) else kind()


def _check_names(references: list[str], pipelines: list[Pipeline]) -> None:
    taken: dict[str, str] = {}
    for typed, pipeline in zip(references, pipelines, strict=True):
        if taken.get(pipeline.name) == typed:
            raise PipelineError(f"{typed} is given twice; for more of a stage, set its `replicas`")
        if pipeline.name in taken:
            raise PipelineError(
                f"{taken[pipeline.name]} and {typed} are both named '{pipeline.name}', so `model` "
                f"could not choose between them; rename one, as with --set {typed}:name=NAME"
            )
        taken[pipeline.name] = typed
