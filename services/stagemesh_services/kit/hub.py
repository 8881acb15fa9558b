"""Files from the Hugging Face Hub."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download


def hub_files(repo: str, names: Sequence[str], revision: str | None = None) -> Path:
    """The folder of one commit, with those of `names` that the repository has."""
    return Path(snapshot_download(repo, revision=revision, allow_patterns=list(names)))
