"""A checkpoint in place of a pipeline: its config.json or model_index.json says which serves it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from stagemesh.errors import MeshError
from stagemesh.pipeline import builtins
from stagemesh.pipeline.document import Document
from stagemesh.pipeline.errors import Origin, PipelineError
from stagemesh.pipeline.fields import Fields

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# transformers' and diffusers'.
CONFIG, MODEL_INDEX = "config.json", "model_index.json"


def pipeline_for(config_file: Path, checkpoint: str) -> Path:
    kinds = _kinds(config_file)
    if pipeline := registered_pipeline(kinds):
        return pipeline
    if config_file.name == CONFIG and (index := _index_beside(config_file, checkpoint)):
        return pipeline_for(index, checkpoint)
    known = [*builtins.builtin("checkpoints"), *builtins.registered("checkpoints")]
    raise PipelineError(
        f"no pipeline serves this checkpoint ({', '.join(kinds) or 'it has no model_type'});"
        f" supported model types and architectures: {', '.join(known)}",
        Origin(checkpoint),
    )


def _index_beside(config_file: Path, checkpoint: str) -> Path | None:
    """Some diffusers checkpoints also have a config.json, by which the Hub counts downloads."""
    index = config_file.with_name(MODEL_INDEX)
    if not index.is_file() and not os.path.isdir(os.path.expanduser(checkpoint)):
        with suppress(PipelineError):
            return hub_config(checkpoint, [MODEL_INDEX])
    return index if index.is_file() else None


def registered_pipeline(kinds: list[str]) -> Path | None:
    builtin, registered = builtins.builtin("checkpoints"), builtins.registered("checkpoints")
    known = [*builtin, *registered]
    exact = [kind for kind in kinds if kind in known]
    patterns = [key for key in known if any(fnmatchcase(kind, key) for kind in kinds)]
    for key in exact + sorted(patterns, key=len, reverse=True):
        if key in builtin:
            return builtins.builtin_pipelines()[builtin[key]]
        return builtins.registered_file(registered[key])
    return None


def kinds_of(checkpoint: str) -> list[str]:
    """The architectures and the model type of a folder or a Hub id."""
    if os.path.isdir(checkpoint):
        return _kinds(folder_config(Path(checkpoint)))
    if not HUB_ID.fullmatch(checkpoint):
        raise PipelineError("not a checkpoint's folder or a Hub id", Origin(checkpoint))
    return _kinds(hub_config(checkpoint))


def use_checkpoint(document: Document, checkpoint: str) -> None:
    """Replaces the file's first `model` wherever it appears, so a codec keeps its own.

    Where no stage names a model, they all get the checkpoint. A standalone stage gets it only in
    place of the same model.
    """
    stages = document.data["stages"]
    in_graph = [name for name in stages if not _is_standalone(document, name)]
    default = next(filter(None, (stages[name].get("model") for name in in_graph)), None)
    for name, stage in stages.items():
        if stage.get("model") == default and (default or name in in_graph):
            if default not in (None, checkpoint):
                stage.pop("revision", None)  # It was the other model's.
                (stage.get("args") or {}).pop("revision", None)
            document.set(("stages", name, "model"), checkpoint, Origin(checkpoint))


def _is_standalone(document: Document, name: str) -> bool:
    keys = list(document.data["stages"][name])
    return Fields(document, ("stages", name), f"stage '{name}'", keys).flag("standalone", False)


def folder_config(folder: Path) -> Path:
    for name in (CONFIG, MODEL_INDEX):
        if os.path.isfile(folder / name):
            return folder / name
    message = f"a folder with no {CONFIG} or {MODEL_INDEX}; give a pipeline file or a checkpoint"
    raise PipelineError(message, Origin(str(folder)))


def hub_config(hub_id: str, names: Sequence[str] = (CONFIG, MODEL_INDEX)) -> Path:
    try:
        from stagemesh.pipeline.hub import first_file
    except ImportError:
        raise PipelineError(
            "no such file, and reading it as a Hub id needs: pip install 'stagemesh[models]'",
            Origin(hub_id),
        ) from None
    try:
        return first_file(hub_id, names)
    except MeshError as error:
        raise PipelineError(
            f"no such file, and the Hub gave no config.json for it: {error.message}", Origin(hub_id)
        ) from error


def _kinds(config_file: Path) -> list[str]:
    """The most specific first: a variant's name, the architectures, then the model type."""
    origin = Origin(str(config_file))
    try:
        config = json.loads(config_file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise PipelineError(f"cannot read the checkpoint's config: {error}", origin) from None
    if not isinstance(config, dict):
        raise PipelineError("a checkpoint's config must be a JSON object", origin)
    architectures = config.get(
        "_class_name" if config_file.name == MODEL_INDEX else "architectures"
    )
    kinds = architectures if isinstance(architectures, list) else [architectures]
    model_type = config.get("model_type")
    variants = [f"{model_type} without {key}" for key in config if config[key] is False]
    variants = [variant for variant in variants if variant in builtins.builtin("checkpoints")]
    return [kind for kind in (*variants, *kinds, model_type) if isinstance(kind, str)]
