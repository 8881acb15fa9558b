"""From what a user types to a Pipeline."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from stagemesh.errors import unknown_name
from stagemesh.limits import MIB
from stagemesh.pipeline import catalog, checkpoint
from stagemesh.pipeline.build import build_pipeline
from stagemesh.pipeline.document import Document
from stagemesh.pipeline.errors import Origin, PipelineError
from stagemesh.pipeline.spec import Pipeline, Stage
from stagemesh.pipeline.yaml_reader import decode, read_yaml

MAX_FILE_BYTES = 1 * MIB

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".yaml", ".yml", ".json")


def load_pipeline(reference: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Pipeline:
    """Loads a file, a pipeline by name, or the pipeline for a checkpoint (folder or Hub id).

    `overrides` are `--set` strings. Nothing that the pipeline `uses` is imported.
    """
    path, model = _locate(reference)
    document = _read_file(path)
    # A built-in's folder is not the user's: nothing of theirs lies beside it.
    folder = None if path.parent == catalog.CONFIGS else path.parent.resolve()
    name = "".join(filter(str.isprintable, path.stem)).strip() or "pipeline"
    if model:
        build_pipeline(document, folder)  # use_checkpoint relies on a valid document
        checkpoint.use_checkpoint(document, model)
    for override in overrides:
        _apply(document, override)
    return build_pipeline(document, folder, name)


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


def _locate(reference: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The pipeline file, and the checkpoint that selected it if one did."""
    text = os.fspath(reference)
    if not text or "\0" in text:
        raise PipelineError(unknown_name("pipeline", text, catalog.pipeline_names()))
    path = Path(os.path.expanduser(text))
    if os.path.exists(path) and not path.is_dir():
        return path, None
    # Before folders: `--out voice` must not change what `stagemesh run voice` means.
    if isinstance(reference, str) and (named := catalog.pipeline_file(text)):
        return named, None
    if os.path.isdir(path):
        if not os.path.isfile(path / "config.json"):
            message = "a folder with no config.json; give a pipeline file or a checkpoint"
            raise PipelineError(message, Origin(text))
        return checkpoint.pipeline_for(path / "config.json", text), str(path.resolve())
    is_path = not isinstance(reference, str) or text.lower().endswith(_FILE_SUFFIXES)
    if not is_path and _HUB_ID.fullmatch(text) and not os.path.isdir(path.parent):
        return checkpoint.pipeline_for(checkpoint.hub_config(text), text), text
    raise _not_found(text, path, is_path or os.sep in text)


def _not_found(text: str, path: Path, is_path: bool) -> PipelineError:
    try:
        beside = [name for name in os.listdir(path.parent) if name.endswith(_FILE_SUFFIXES)]
    except OSError:
        beside = []
    names = catalog.pipeline_names()
    if not is_path:
        names += difflib.get_close_matches(f"{text}.yaml", beside, n=1, cutoff=0.8)
        return PipelineError(unknown_name("pipeline", text, names))
    message = "no such file or folder"
    if nearest := difflib.get_close_matches(f"{path.stem}.yaml", beside, n=1, cutoff=0.8):
        message += f"; did you mean '{path.with_name(nearest[0])}'?"
    elif path.stem in names:
        message += f"; did you mean the pipeline named '{path.stem}'?"
    return PipelineError(message, Origin(text))


def _read_file(path: Path) -> Document:
    source = str(path)
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PipelineError(f"cannot be read: {error.strerror}", Origin(source)) from None
    if len(raw) > MAX_FILE_BYTES:
        message = f"over {MAX_FILE_BYTES // MIB} MiB, too large for a pipeline file"
        raise PipelineError(message, Origin(source))
    return read_yaml(decode(raw, source), source)


def _apply(document: Document, override: str) -> None:
    origin = Origin(f"--set {override:.200}")
    key, equals, text = override.partition("=")
    keys = tuple(key.strip().split("."))
    if not equals or not all(keys):
        raise PipelineError("expected KEY=VALUE, such as stages.think.replicas=2", origin)
    try:
        parsed = read_yaml(f"value: {text}", origin.source).data
    except PipelineError as error:
        raise PipelineError(error.message, origin) from None
    if len(parsed) != 1:
        raise PipelineError("expected one value; put text of several lines in quotes", origin)
    document.set(keys, parsed["value"], origin)
