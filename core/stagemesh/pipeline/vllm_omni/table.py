"""configs/vllm_omni.toml, whose header explains every key."""

from __future__ import annotations

import copy
import functools
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from stagemesh.pipeline import builtins
from stagemesh.pipeline.vllm_omni.setting import Setting


@dataclass(frozen=True)
class StageRow:
    uses: str
    args: dict[str, str] = field(default_factory=dict)
    vllm_args: list[str] = field(default_factory=list)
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
    types: dict[str, list[str]]
    values: dict[str, dict[str, Any]]

    def value(self, name: str, setting: Setting) -> Any:
        """Takes the setting's value, as our stages expect it."""
        if name in self.types["count"]:
            return setting.whole(1)
        if name in self.types["flag"]:
            return setting.flag()
        value = setting.number() if name in self.types["number"] else setting.take()
        return self.values.get(name, {}).get(str(value), copy.deepcopy(value))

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
    models = []
    earlier: dict[str, dict[str, Any]] = {}
    for model in data["models"].values():
        stages = {}
        for name, row in model["stages"].items():
            like = earlier[row.pop("like")] if "like" in row else {}
            earlier[row["uses"]] = like | row
            stages[name] = StageRow(**like | row)
        models.append(ModelRow(**model | {"stages": stages}))
    return Table(models, data["reasons"], data["types"], data["values"])


@functools.cache
def table() -> Table:
    return parse_table((builtins.CONFIGS / "vllm_omni.toml").read_text("utf-8"))
