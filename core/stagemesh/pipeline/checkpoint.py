"""A checkpoint in place of a pipeline: its config.json says which one serves it."""

from __future__ import annotations

import json
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from stagemesh.errors import MeshError
from stagemesh.pipeline import builtins
from stagemesh.pipeline.document import Document
from stagemesh.pipeline.errors import Origin, PipelineError
from stagemesh.pipeline.fields import Fields

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def pipeline_for(config_file: Path, checkpoint: str) -> Path:
    kinds = _kinds(config_file)
    if pipeline := registered_pipeline(kinds):
        return pipeline
    known = [*builtins.builtin("checkpoints"), *builtins.registered("checkpoints")]
    raise PipelineError(
        f"no pipeline serves this checkpoint ({', '.join(kinds) or 'it has no model_type'});"
        f" supported model types and architectures: {', '.join(known)}",
        Origin(checkpoint),
    )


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
        return _kinds(Path(checkpoint, "config.json"))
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


def hub_config(hub_id: str) -> Path:
    try:
        from stagemesh.pipeline.hub import Snapshot
    except ImportError:
        raise PipelineError(
            "no such file, and reading it as a Hub id needs: pip install 'stagemesh[models]'",
            Origin(hub_id),
        ) from None
    try:
        return Snapshot(hub_id, None, ["config.json"]).folder / "config.json"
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
    architectures = config.get("architectures")
    kinds = architectures if isinstance(architectures, list) else [architectures]
    model_type = config.get("model_type")
    variants = [f"{model_type} without {key}" for key in config if config[key] is False]
    variants = [variant for variant in variants if variant in builtins.builtin("checkpoints")]
    return [kind for kind in (*variants, *kinds, model_type) if isinstance(kind, str)]
