"""Takes a multipart form apart. It is in memory, so that one reader has limited and counted it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from aiohttp import content_disposition_filename, parse_content_disposition
from aiohttp.helpers import parse_mimetype

from stagemesh.limits import KIB
from stagemesh_coordinator.tasks.errors import ApiError

_FILES = ("file", "audio_sample", "mask")
_MAX_FIELDS = 64
_MAX_HEAD_BYTES = 16 * KIB
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_DISPOSITION = re.compile(rb"\ncontent-disposition:([^\r\n]*)", re.IGNORECASE)
_AFTER_BOUNDARY = re.compile(rb"(--)[ \t]*\r?(?:\n|\Z)|[ \t]*\r?(?=\n)")


def parse_form(body: bytearray, content_type: str) -> dict[str, Any]:
    """Text fields, and files as bytes. A field that is repeated, or named `a[]`, is a list."""
    form: dict[str, Any] = {}
    boundary = parse_mimetype(content_type).parameters.get("boundary", "")
    for number, (name, data) in enumerate(_parts(body, boundary)):
        if number == _MAX_FIELDS:
            raise ApiError(f"the form has more than {_MAX_FIELDS} fields")
        _add_field(form, name, data)
    return form


def _parts(body: bytearray, boundary: str) -> Iterator[tuple[str, memoryview]]:
    mark = b"--" + boundary.encode(errors="surrogateescape")
    at = body.find(mark) if boundary else -1
    while at >= 0 and (after := _AFTER_BOUNDARY.match(body, at + len(mark))):
        if after[1]:
            return
        if not (gap := _END_OF_HEAD.search(body, after.end(), after.end() + _MAX_HEAD_BYTES)):
            break
        if (end := body.find(b"\r\n" + mark, gap.end() - 2)) < 0:
            break
        yield _name(bytes(body[after.end() : gap.start()])), memoryview(body)[gap.end() : end]
        at = end + 2
    raise ApiError("the body is not a whole multipart form with its boundary")


def _name(head: bytes) -> str:
    header = found[1].decode(errors="replace") if (found := _DISPOSITION.search(head)) else ""
    _, params = parse_content_disposition(header.strip())
    if not (name := content_disposition_filename(params, "name")):
        raise ApiError("a part of the form has no name")
    return name


def _add_field(form: dict[str, Any], given: str, data: memoryview) -> None:
    name = re.sub(r"\[[0-9]*\]$", "", given)
    if name == "image":  # An edit may have several.
        form.setdefault(name, []).append(bytes(data))
    elif name in _FILES:
        if name in form:
            raise ApiError(f"the form has more than one '{name}'", name)
        form[name] = bytes(data)
    elif name == given and name not in form:
        form[name] = str(data, errors="replace")
    else:
        earlier = form.get(name, [])
        form[name] = [earlier] if isinstance(earlier, str) else earlier
        form[name].append(str(data, errors="replace"))
