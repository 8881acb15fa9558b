"""The files that the operator names."""

from __future__ import annotations

from pathlib import Path

from stagemesh import invalid


def file_at(path: str, name: str, key: str) -> Path:
    """`path`, or the file `name` in it if it is a folder. `key` is where the pipeline gave it."""
    file = Path(path).expanduser()
    file = file / name if file.is_dir() else file
    if not file.is_file():
        raise invalid(f"`{key}` is a copy of {name} or its folder, and there is no {file}")
    return file
