"""Values as JSON writers and forms spell them, made into what a route or a stage expects."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from stagemesh.limits import MAX_NESTING
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.json_text import parse_json

_INT64 = range(-(2**63), 2**63)
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][+-]?[0-9]{1,2})?")
_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def as_kind(value: Any, kind: type) -> Any:
    """The value as a `kind` if it spells one, such as 5.0 or "5" for 5. Otherwise it is kept."""
    if type(value) is kind:
        return value
    if kind is bool and type(value) in (str, int):
        return _TRUTH.get(str(value).lower(), value)
    if kind in (int, float):
        if type(value) is str and _NUMBER.fullmatch(text := value.strip()):
            value = int(text) if text.lstrip("+-").isdigit() else float(text)
        return int(value) if kind is int and type(value) is float and value.is_integer() else value
    if kind in (list, dict) and value in ([], {}):  # PHP and Lua have one type for both.
        return kind()
    if kind is dict and type(value) is str:
        with contextlib.suppress(ValueError):
            return parsed if type(parsed := parse_json(value)) is dict else value
    return value


def sendable(value: Any, path: str, depth: int = 0) -> Any:
    """The value as a stage can get it. A schema's bound beyond 64 bits becomes a float."""
    if depth > MAX_NESTING:
        raise ApiError(f"'{path}' is nested deeper than the limit of {MAX_NESTING}", path)
    if isinstance(value, dict):
        return {name: sendable(item, path, depth + 1) for name, item in value.items()}
    if isinstance(value, list):
        return [sendable(item, path, depth + 1) for item in value]
    if type(value) is int and value not in _INT64:
        if not depth or value.bit_length() > 1023:
            raise ApiError(f"'{path}' has a number that does not fit in 64 bits", path)
        return float(value)
    return value
