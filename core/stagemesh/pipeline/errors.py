"""What is wrong with a pipeline, and where."""

from __future__ import annotations

from typing import NamedTuple


class Origin(NamedTuple):
    """Where a value was written: a file and a line, or a `--set` flag."""

    source: str
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


class PipelineError(ValueError):
    """A pipeline that cannot be read, or cannot run here."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__(f"{origin}: {message}" if origin else message)
        self.message = message
        self.origin = origin
