"""Declared parameters: what a stage accepts, with types and defaults."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from stagemesh.errors import invalid, unknown_name

_TYPES = (bool, int, float, str, bytes, list, dict, object)


@dataclass(frozen=True)
class Param:
    """One entry of a stage's `params`. One whose default is None may also be given as None."""

    type: type
    default: Any = None
    description: str = ""
    _: KW_ONLY
    minimum: float | None = None
    maximum: float | None = None
    choices: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        if self.type not in _TYPES:
            names = ", ".join(each.__name__ for each in _TYPES)
            raise TypeError(f"a Param's type is one of {names}; got {self.type!r}")


def resolve(
    declared: Mapping[str, Param], given: Mapping[str, Any], kind: str = "parameter"
) -> dict[str, Any]:
    """Every declared name with its given or default value. `kind` words the errors."""
    for name in given:
        if name not in declared:
            raise invalid(unknown_name(kind, name, declared), name)
    return {
        name: _checked(kind, name, param, given[name])
        if name in given
        else copy.deepcopy(param.default)
        for name, param in declared.items()
    }


def _checked(kind: str, name: str, param: Param, value: Any) -> Any:
    what = f"{kind} '{name}'"
    if value is None and param.default is None:
        return None
    if param.type is float and type(value) is int:
        value = float(value)
    elif param.type is int and type(value) is float and value.is_integer() and abs(value) < 2**63:
        value = int(value)  # Many JSON writers have only one kind of number.
    elif param.type is list and type(value) is str:
        value = [value]
    if param.type not in (type(value), object):
        raise invalid(f"{what} must be {param.type.__name__}, got {value!r:.80}", name)
    if isinstance(value, float) and not math.isfinite(value):
        raise invalid(f"{what} must be finite, got {value}", name)
    number: Any = value
    if param.minimum is not None and number < param.minimum:
        raise invalid(f"{what} must be at least {param.minimum}, got {value}", name)
    if param.maximum is not None and number > param.maximum:
        raise invalid(f"{what} must be at most {param.maximum}, got {value}", name)
    if param.choices and value not in param.choices:
        choices = ", ".join(map(str, param.choices))
        raise invalid(f"{what} must be one of {choices}; got {value!r:.80}", name)
    return value
