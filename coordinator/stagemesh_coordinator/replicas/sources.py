"""The files of a stage's code, which `serve --reload` watches."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from importlib.util import cache_from_source
from pathlib import Path

from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.importing import code_of, source_of
from stagemesh.pipeline.spec import Pipeline


class Sources:
    """The files as they are now. They are read and never run, since a save may be broken."""

    def __init__(self, pipeline: Pipeline, name: str) -> None:
        self._stamps: dict[Path, int | None] = {}
        folder, todo = pipeline.folder, list[Path]()
        for spec in code_of(pipeline, name):
            todo += _files(folder, spec.uses.partition(":")[0]) if ":" in spec.uses else ()
            with contextlib.suppress(PipelineError):  # The worker will report it.
                todo += source_of(spec.uses, folder)
        while todo:
            if (file := todo.pop()) not in self._stamps:
                self._stamps[file] = _stamp(file)
                todo += _imported(file, folder)

    def changed(self) -> Path | None:
        files = [file for file, stamp in self._stamps.items() if _stamp(file) != stamp]
        for file in files:
            # Python trusts its bytecode if a save kept the size and fell in the same second.
            with contextlib.suppress(OSError):
                Path(cache_from_source(str(file))).unlink()
        return files[0] if files else None


def _stamp(file: Path) -> int | None:
    with contextlib.suppress(OSError):
        return file.stat().st_mtime_ns
    return None


def _files(root: Path | None, module: str) -> Iterator[Path]:
    """Where a module and its packages would be. One that is missing may be written next."""
    for part in filter(None, module.split(".")):
        if root and root.is_dir():
            yield from (root / f"{part}.py", root / part / "__init__.py")
            root /= part


def _imported(file: Path, folder: Path | None) -> Iterator[Path]:
    with contextlib.suppress(OSError, SyntaxError, ValueError, IndexError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
                root = file.parents[level - 1] if level else folder
                yield from _files(root, f"{module}.{alias.name}")
