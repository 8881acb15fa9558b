"""Reads a request's body, within its limit."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from stagemesh.limits import KIB, MIB
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.spelling import parse_json

MAX_BODY_MIB = 64
_MAX_FORM_FIELDS = 64


async def read_json(request: web.Request) -> BodyFields:
    _check_head(request, "application/json")
    data = await _read(request.content.read, MAX_BODY_MIB * MIB)
    return json_fields(data, "the body")


def json_fields(data: str | bytes | bytearray, what: str) -> BodyFields:
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
        if not isinstance(value := parse_json(text), dict):
            raise ApiError(f"'{what}' must be an object")
        return BodyFields(value)
    except json.JSONDecodeError as error:
        why = f"see line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError as error:
        why = f"it is not UTF-8 at byte {error.start}"
    except (ValueError, RecursionError):
        why = "it is nested too deeply, or has too long a number"
    raise ApiError(f"{what} cannot be read as JSON: {why}")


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
