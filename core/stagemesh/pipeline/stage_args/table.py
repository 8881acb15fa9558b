"""configs/vllm_omni.toml, whose header explains every key."""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from stagemesh.pipeline import catalog


@dataclass(frozen=True)
class StageRow:
    uses: str
    args: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    fixed: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelRow:
    architectures: list[str]
    stages: dict[str, StageRow]
    transforms: dict[str, Any] = field(default_factory=dict)
    edges: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Table:
    models: list[ModelRow]
    reasons: dict[str, str]
    values: dict[str, dict[str, Any]]

    def model(self, kinds: Sequence[str]) -> ModelRow | None:
        """An exact name wins over a pattern."""
        exact = [row for row in self.models if set(kinds) & set(row.architectures)]
        patterns = [
            row
            for row in self.models
            if any(fnmatchcase(kind, each) for kind in kinds for each in row.architectures)
        ]
        return next(iter(exact + patterns), None)

    def stage_using(self, uses: str) -> StageRow:
        rows = (row for model in self.models for row in model.stages.values() if row.uses == uses)
        return next(rows, StageRow(uses))


def parse_table(text: str) -> Table:
    data = tomllib.loads(text)
    models = [
        ModelRow(**model | {"stages": {n: StageRow(**row) for n, row in model["stages"].items()}})
        for model in data["models"].values()
    ]
    return Table(models, data["reasons"], data["values"])


@functools.cache
def table() -> Table:
    return parse_table((catalog.CONFIGS / "vllm_omni.toml").read_text("utf-8"))
