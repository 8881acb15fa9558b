"""The names that come with stagemesh, and those that installed packages add."""

from __future__ import annotations

import functools
import os
import tomllib
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from stagemesh.pipeline.errors import PipelineError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the folder inside the package; a checkout has it at the top.
CONFIGS = next(
    folder
    for folder in (_PACKAGE / "configs", _PACKAGE.parent.parent / "configs")
    if (folder / "builtin.toml").is_file()
)


@functools.cache
def builtin(table: str) -> dict[str, str]:
    return tomllib.loads((CONFIGS / "builtin.toml").read_text("utf-8"))[table]


def registered(kind: str) -> dict[str, EntryPoint]:
    return {each.name: each for each in entry_points(group=f"stagemesh.{kind}")}


def builtin_pipelines() -> dict[str, Path]:
    return {path.stem: path for path in sorted(CONFIGS.glob("*.yaml"))}


def pipeline_names() -> list[str]:
    return sorted({*builtin_pipelines(), *registered("pipelines")})


def pipeline_file(name: str) -> Path | None:
    if path := builtin_pipelines().get(name):
        return path
    entry = registered("pipelines").get(name)
    return registered_file(entry) if entry else None


def registered_file(entry: EntryPoint) -> Path:
    """The file that an entry point stands for."""
    what = f"the entry point '{entry.name} = {entry.value}' in {entry.group}"
    try:
        path = entry.load()
    except Exception as error:
        raise PipelineError(f"{what} failed to load: {type(error).__name__}: {error}") from error
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        raise PipelineError(f"{what} must be the path of a pipeline file, not {path!r:.200}")
    return Path(path)
