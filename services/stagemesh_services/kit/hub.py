"""Files from the Hub for a model that is no checkpoint of transformers. It imports no torch."""

from __future__ import annotations

from pathlib import Path

from stagemesh.pipeline.hub import Snapshot as Snapshot


def hub_files(repo: str, *names: str, revision: str | None = None) -> list[Path]:
    """The local paths of `names`, all from one commit. The Hub is not asked if they are cached."""
    folder = Snapshot(repo, revision, names).folder
    return [folder / name for name in names]
