"""Hands out the fields of a JSON object, with their types checked."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.spelling import as_kind

_REQUIRED: Any = object()
_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "an array",
    dict: "an object",
    bytes: "a file",
}


class BodyFields:
    """A JSON object. What has not been taken stays in `rest`. Null counts as absent."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, dict):
            raise ApiError(f"'{path or 'the body'}' must be an object", path or None)
        self.rest = {name: value for name, value in values.items() if value is not None}
        self._prefix = f"{path}." if path else ""

    def path(self, name: str) -> str:
        return self._prefix + name

    def take(self, name: str, kind: type | tuple[type, ...], default: Any = _REQUIRED) -> Any:
        path, kinds = self.path(name), kind if isinstance(kind, tuple) else (kind,)
        if name not in self.rest:
            if default is _REQUIRED:
                raise ApiError(f"'{path}' is required", path, code="missing_required_parameter")
            return default
        value = self.rest.pop(name)
        if type(value) in kinds:
            return value
        for each in kinds:
            if type(read := as_kind(value, each)) in ((int, float) if each is float else (each,)):
                return read
        wanted = " or ".join(_NAMES[each] for each in kinds)
        raise ApiError(f"'{path}' must be {wanted}, got {value!r:.80}", path)

    def choice(self, name: str, choices: Collection[str], default: Any = _REQUIRED) -> str:
        value = self.take(name, str, default)
        if value not in choices:
            raise unsupported(self.path(name), f"got {value!r:.80}; use {', '.join(choices)}")
        return value

    def child(self, name: str, default: Any = _REQUIRED) -> BodyFields:
        return BodyFields(self.take(name, dict, default), self.path(name))

    def children(self, name: str, default: Any = _REQUIRED) -> Iterator[BodyFields]:
        for at, each in enumerate(self.take(name, list, default)):
            yield BodyFields(each, f"{self.path(name)}[{at}]")
