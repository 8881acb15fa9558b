"""Reads a request's body, within its limit, and hands out its fields with their types checked."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from stagemesh.limits import KIB, MIB
from stagemesh_coordinator.http.errors import ApiError, unsupported

MAX_BODY_MIB = 64
_MAX_FORM_FIELDS = 64
_REQUIRED: Any = object()
_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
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
        if type(value) not in kinds:
            wanted = " or ".join(_NAMES[each] for each in kinds)
            raise ApiError(f"'{path}' must be {wanted}, got {value!r:.80}", path)
        return value

    def choice(self, name: str, choices: Collection[str], default: Any = _REQUIRED) -> str:
        value = self.take(name, str, default)
        if value not in choices:
            raise unsupported(self.path(name), f"got {value!r:.80}; use {', '.join(choices)}")
        return value

    def child(self, name: str, default: Any = _REQUIRED) -> BodyFields:
        return BodyFields(self.take(name, dict, default), self.path(name))

    def refuse_rest(self) -> None:
        for name in self.rest:
            raise unsupported(self.path(name), "nothing here would read it")


async def read_json(request: web.Request) -> BodyFields:
    _check_head(request, "application/json")
    data = await _read(request.content.read, MAX_BODY_MIB * MIB)
    try:
        return BodyFields(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not JSON: {error}") from None


async def read_form(request: web.Request) -> dict[str, Any]:
    """Text fields, and `file` as bytes. Not `request.post()`, which writes uploads to disk."""
    _check_head(request, "multipart/form-data")
    form: dict[str, Any] = {}
    room = MAX_BODY_MIB * MIB
    try:
        parts = await request.multipart()
        for _ in range(_MAX_FORM_FIELDS + 1):
            if (part := await parts.next()) is None:
                return form
            if not isinstance(part, BodyPartReader) or not part.name:
                raise ValueError("a part has no name")
            data = await _read(part.read_chunk, room)
            room -= len(data)
            form[part.name] = bytes(data) if part.name == "file" else data.decode()
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError) as error:
        raise ApiError(f"the form is malformed: {error}") from None
    raise ApiError(f"the form has more than {_MAX_FORM_FIELDS} fields")


def _check_head(request: web.Request, content_type: str) -> None:
    if request.content_type != content_type:
        raise ApiError(f"the Content-Type must be {content_type}", status=415)
    if (request.content_length or 0) > MAX_BODY_MIB * MIB:
        raise _too_large()


async def _read(read: Callable[[int], Awaitable[bytes]], room: int) -> bytearray:
    data = bytearray()
    try:
        while piece := await read(256 * KIB):
            data += piece
            if len(data) > room:
                raise _too_large()
    except web.RequestPayloadError as error:
        raise ApiError(f"the body cannot be read: {error}") from None
    return data


def _too_large() -> ApiError:
    return ApiError(f"the body is over the limit of {MAX_BODY_MIB} MiB", status=413)
