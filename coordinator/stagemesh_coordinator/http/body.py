"""Reads a request's body, within its limits on size and time, and counts what comes of it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from aiohttp import HttpVersion11, hdrs, web

from stagemesh.budget import Hold, steadily
from stagemesh.errors import MeshError
from stagemesh.limits import KIB, MIB
from stagemesh.pacing import Steps, paced, rest
from stagemesh_coordinator.http.forms import parse_form
from stagemesh_coordinator.http.inflating import cut_short, inflater
from stagemesh_coordinator.http.uploads import UPLOADS
from stagemesh_coordinator.tasks.account import ACCOUNT
from stagemesh_coordinator.tasks.bulk import by_size, gently, size_of
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.json_limits import check_json
from stagemesh_coordinator.tasks.json_text import parse_json, widest

MAX_BODY_MIB = 64
_BLOCK_BYTES = 256 * KIB
# Set while a client waits to be told to send its body.
IS_EXPECTING = web.RequestKey("is_expecting", bool)


async def note_expectation(request: web.Request) -> None:
    """aiohttp would ask for the body before the token, or anything else, has been checked."""
    if request.version == HttpVersion11:
        if request.headers[hdrs.EXPECT].lower() != "100-continue":
            raise web.HTTPExpectationFailed(text="the only expectation that is met is 100-continue")
        request[IS_EXPECTING] = True


async def read_json(request: web.Request) -> BodyFields:
    """The body's bytes stay counted, for the media that are decoded from its strings."""
    data, hold = await _read(request, "application/json")
    hold.grow(most := len(data) * (1 if data.isascii() else 4))
    with _as_json("the body"):
        text = await gently(lambda: data.decode(json.detect_encoding(data)), data)
    data.clear()
    hold.shrink(most)
    return await json_fields(text, "the body", hold)


async def json_fields(text: str, what: str, hold: Hold) -> BodyFields:
    """One wide character makes all of its string wide, so the most is counted until we know."""

    def parse() -> tuple[BodyFields, int]:
        if not isinstance(value := parse_json(text, count), dict):
            raise ApiError(f"'{what}' must be an object")
        return BodyFields(value), most if width == 1 else size_of(value)

    count, width = await gently(lambda: (check_json(text, what), widest(text)), text)
    hold.grow(most := len(text) * width + count.size)
    with _as_json(what):
        fields, size = await by_size(parse, len(text) + count.size)
    hold.resize(hold.size - most + size)
    return fields


@contextlib.contextmanager
def _as_json(what: str) -> Iterator[None]:
    try:
        yield
        return
    except json.JSONDecodeError as error:
        why = f"see line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError as error:
        why = f"it is not UTF-8 at byte {error.start}"
    except ValueError:
        why = "it has too long a number"
    raise ApiError(f"{what} cannot be read as JSON: {why}")


async def read_form(request: web.Request) -> dict[str, Any]:
    data, hold = await _read(request, "multipart/form-data")
    hold.grow(len(data))
    form = await gently(lambda: parse_form(data, request.headers[hdrs.CONTENT_TYPE]), data)
    hold.resize(size_of(form))
    return form


async def _read(request: web.Request, content_type: str) -> tuple[bytearray, Hold]:
    if request.content_type != content_type:
        raise ApiError(f"the Content-Type must be {content_type}", status=415)
    uploads, hold = request.app[UPLOADS], request[ACCOUNT].hold
    assert hold is not None
    _check_size(request.content_length or 0)
    encoding = inflater(request.headers.get(hdrs.CONTENT_ENCODING, ""))
    uploads.make_place(hold, request.content_length or 0)
    if request.pop(IS_EXPECTING, False):
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0
    # In blocks, since one buffer would be copied whole again and again as it grew.
    blocks, data, size = list[bytes](), bytearray(), 0

    def keep(sent: bytes) -> Steps[None]:
        nonlocal size
        moved(len(sent))
        uploads.moved(hold, len(sent))
        _check_size(request.content.total_bytes)
        for piece in encoding.feed(sent):
            _check_size(size := size + len(piece))
            uploads.make_place(hold, size)
            hold.grow(len(piece))
            data.extend(piece)
            if len(data) >= _BLOCK_BYTES:
                blocks.append(bytes(data))
                data.clear()
            yield

    try:
        async with steadily("the body") as moved:
            await each_piece(request, keep)
    except web.RequestPayloadError:
        raise cut_short() from None
    except MeshError as error:
        raise ApiError.of_sending(error) from None
    encoding.end()
    uploads.finished(hold)
    if blocks:
        blocks.append(bytes(data))
        data = await by_size(lambda: bytearray().join(blocks), size)
    return data, hold


async def each_piece(request: web.Request, take: Callable[[bytes], Steps[None]]) -> None:
    """aiohttp parses more as it is read, so tiny chunks could keep a plain loop from waiting."""

    def all_that_has_come(piece: bytes) -> Steps[None]:
        while piece:
            yield from take(piece)
            yield
            piece = request.content.read_nowait()

    rested_at = 0
    while first := await request.content.readany():
        await paced(all_that_has_come(first))
        # A fast link could keep many large bodies coming in every turn of the loop.
        if request.content.total_bytes > rested_at + _BLOCK_BYTES:
            rested_at = request.content.total_bytes
            await rest()


def _check_size(size: int) -> None:
    if size > MAX_BODY_MIB * MIB:
        raise ApiError(f"the body is over the limit of {MAX_BODY_MIB} MiB", status=413)
