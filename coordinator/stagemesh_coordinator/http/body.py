"""Reads a request's body, within its limit, and hands out its fields with their types checked."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import Any

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from stagemesh.limits import KIB, MIB
from stagemesh_coordinator.http.errors import ApiError, unsupported
from stagemesh_coordinator.http.spelling import as_kind, parse_json

MAX_BODY_MIB = 64
_MAX_FORM_FIELDS = 64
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


async def read_json(request: web.Request) -> BodyFields:
    _check_head(request, "application/json")
    data = await _read(request.content.read, MAX_BODY_MIB * MIB)
    try:
        return BodyFields(parse_json(data.decode(json.detect_encoding(data))))
    except json.JSONDecodeError as error:
        why = f"see line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError as error:
        why = f"it is not UTF-8 at byte {error.start}"
    except (ValueError, RecursionError):
        why = "it is nested too deeply, or has too long a number"
    raise ApiError(f"the body cannot be read as JSON: {why}")


async def read_form(request: web.Request) -> dict[str, Any]:
    """Text fields, and `file` as bytes. A field that is repeated, or named `a[]`, is a list.

    This is not `request.post()`, which writes uploads to disk.
    """
    _check_head(request, "multipart/form-data")
    form: dict[str, Any] = {}
    room = MAX_BODY_MIB * MIB
    try:
        parts = await request.multipart()
        for _ in range(_MAX_FORM_FIELDS + 1):
            if (part := await parts.next()) is None:
                return form
            if not isinstance(part, BodyPartReader) or not part.name:
                raise ApiError("a part of the form has no name")
            data = await _read(part.read_chunk, room)
            room -= len(data)
            _add_field(form, part.name, data)
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError):
        raise ApiError("the body is not a whole multipart form with its boundary") from None
    raise ApiError(f"the form has more than {_MAX_FORM_FIELDS} fields")


def _add_field(form: dict[str, Any], given: str, data: bytearray) -> None:
    name = re.sub(r"\[[0-9]*\]$", "", given)
    if name == "file":
        if name in form:
            raise ApiError("the form has more than one 'file'", name)
        form[name] = bytes(data)
    elif name == given and name not in form:
        form[name] = data.decode(errors="replace")
    else:
        earlier = form.get(name, [])
        form[name] = [earlier] if isinstance(earlier, str) else earlier
        form[name].append(data.decode(errors="replace"))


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
    except web.RequestPayloadError:
        raise ApiError("the body is cut short, or not in its Content-Encoding") from None
    return data


def _too_large() -> ApiError:
    return ApiError(f"the body is over the limit of {MAX_BODY_MIB} MiB", status=413)
