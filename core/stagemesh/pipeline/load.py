"""From what a user types to a Pipeline."""

from __future__ import annotations

import dataclasses
import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stagemesh.errors import unknown_name
from stagemesh.pipeline import builtins, checkpoint, importing
from stagemesh.pipeline.build import build_pipeline
from stagemesh.pipeline.document import Document, Keys
from stagemesh.pipeline.errors import Origin, PipelineError
from stagemesh.pipeline.spec import Pipeline, Stage
from stagemesh.pipeline.vllm_omni.source import is_foreign
from stagemesh.pipeline.vllm_omni.translate import Translation, translate
from stagemesh.pipeline.yaml_reader import read_file, read_yaml

NO_MODEL = "a vLLM-Omni file names no checkpoint; give its folder or Hub id with --model"

_FILE_SUFFIXES = (".yaml", ".yml", ".json")

Reference = str | os.PathLike[str]


@dataclasses.dataclass
class Draft:
    """A pipeline that has been read, and may yet be overridden."""

    document: Document
    folder: Path | None
    # For a document that gives none.
    name: str
    is_checkpoint: bool
    translation: Translation | None


def load_pipeline(
    reference: Reference,
    overrides: Sequence[str] = (),
    *,
    model: Reference | None = None,
    cpu: bool = False,
) -> Pipeline:
    """Loads a file, a pipeline by name, or the pipeline for a checkpoint (folder or Hub id).

    `overrides`, `model` and `cpu` are the command line's `--set`, `--model` and `--cpu`. Nothing
    that the pipeline `uses` is imported.
    """
    draft = read_draft(reference, model, cpu)
    for override in overrides:
        draft.document.set(*read_override(override))
    return finish_draft(draft, cpu)


def read_draft(reference: Reference, model: Reference | None, cpu: bool) -> Draft:
    path, selected_by = _locate(reference)
    weights = selected_by if model is None else _checkpoint(os.fspath(model))
    document = read_file(path)
    name = "".join(filter(str.isprintable, path.stem)).strip() or "pipeline"
    translation = translate(document, weights, cpu) if is_foreign(document.data) else None
    if translation:
        document, path = translation.document, translation.registered or path
    elif weights:
        build_pipeline(document, None)  # use_checkpoint relies on a valid document
        checkpoint.use_checkpoint(document, weights)
    # A built-in's folder is not the user's: nothing of theirs lies beside it.
    folder = None if path.parent == builtins.CONFIGS else path.parent.resolve()
    return Draft(document, folder, name, selected_by is not None, translation)


def finish_draft(draft: Draft, cpu: bool) -> Pipeline:
    pipeline = build_pipeline(draft.document, draft.folder, draft.name)
    translation = draft.translation
    stages = pipeline.stages
    if cpu:
        stages = {
            name: dataclasses.replace(stage, devices=("cpu",) * stage.replicas)
            for name, stage in stages.items()
        }
    if not translation:
        return dataclasses.replace(pipeline, stages=stages)
    # A stage of the user's own may do without a checkpoint.
    needs_model = any(not s.model and ":" not in s.uses for s in pipeline.graph_stages.values())
    return dataclasses.replace(
        pipeline, stages=stages, ignored=translation.ignored, needs_model=needs_model
    )


def runnable(pipeline: Pipeline) -> Pipeline:
    """Refuses at once a translation that can only be checked or converted."""
    if pipeline.needs_model:
        raise PipelineError(NO_MODEL)
    for uses, origin in pipeline.mentions.items():
        if message := importing.unimplemented(uses):
            raise PipelineError(message, origin)
    return pipeline


def parse_pipeline(text: str, folder: Path | None = None) -> Pipeline:
    return build_pipeline(read_yaml(text, "<pipeline>"), folder)


def model_location(pipeline: Pipeline, stage: Stage | str) -> str | None:
    """What the stage is given as `model`: a path beside the file if it exists, else as written."""
    model = (pipeline.stages[stage] if isinstance(stage, str) else stage).model
    if model is None:
        return None
    model = os.path.expanduser(model)
    if pipeline.folder and os.path.exists(beside := pipeline.folder / model):
        return str(beside)
    return model


def _checkpoint(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise PipelineError(f"--model takes a checkpoint's folder or Hub id, not {text!r}")
    # It was typed here, whereas a path in the pipeline is looked for beside the file.
    path = os.path.expanduser(text)
    return os.path.abspath(path) if os.path.exists(path) else path


def _locate(reference: Reference) -> tuple[Path, str | None]:
    """The pipeline file, and the checkpoint that selected it if one did."""
    text = os.fspath(reference)
    if not text or "\0" in text:
        raise PipelineError(unknown_name("pipeline", text, builtins.pipeline_names()))
    path = Path(os.path.expanduser(text))
    if os.path.exists(path) and not path.is_dir():
        return path, None
    # Before folders: `--out voice` must not change what `stagemesh run voice` means.
    if isinstance(reference, str) and (named := builtins.pipeline_file(text)):
        return named, None
    if os.path.isdir(path):
        return checkpoint.pipeline_for(checkpoint.folder_config(path), text), str(path.resolve())
    is_path = not isinstance(reference, str) or text.lower().endswith(_FILE_SUFFIXES)
    if not is_path and checkpoint.HUB_ID.fullmatch(text) and not os.path.isdir(path.parent):
        return checkpoint.pipeline_for(checkpoint.hub_config(text), text), text
    raise _not_found(text, path, is_path or os.sep in text)


def _not_found(text: str, path: Path, is_path: bool) -> PipelineError:
    try:
        beside = [name for name in os.listdir(path.parent) if name.endswith(_FILE_SUFFIXES)]
    except OSError:
        beside = []
    names = builtins.pipeline_names()
    if not is_path:
        names += difflib.get_close_matches(f"{text}.yaml", beside, n=1, cutoff=0.8)
        return PipelineError(unknown_name("pipeline", text, names))
    message = "no such file or folder"
    if nearest := difflib.get_close_matches(f"{path.stem}.yaml", beside, n=1, cutoff=0.8):
        message += f"; did you mean '{path.with_name(nearest[0])}'?"
    elif path.stem in names:
        message += f"; did you mean the pipeline named '{path.stem}'?"
    return PipelineError(message, Origin(text))


def read_override(override: str, start: int = 0) -> tuple[Keys, Any, Origin]:
    """The arguments of `Document.set`, from the KEY=VALUE that begins at `start`."""
    origin = Origin(f"--set {override:.200}")
    key, equals, text = override[start:].partition("=")
    keys = tuple(key.strip().split("."))
    if not equals or not all(keys):
        raise PipelineError("expected KEY=VALUE, such as stages.think.replicas=2", origin)
    try:
        parsed = read_yaml(f"value: {text}", origin.source).data
    except PipelineError as error:
        raise PipelineError(error.message, origin) from None
    if len(parsed) != 1:
        raise PipelineError("expected one value; put text of several lines in quotes", origin)
    return keys, parsed["value"], origin
