"""/v1/images/generations and /v1/images/edits."""

from __future__ import annotations

import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh.media import Image
from stagemesh_coordinator.http.body import read_json
from stagemesh_coordinator.http.openai import image_events
from stagemesh_coordinator.http.openai.image_inputs import read_edit, take_pictures
from stagemesh_coordinator.http.stream import EVENTS, Stream, whole
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.errors import ApiError, in_clients_words, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.gateway import Caller, Gateway
from stagemesh_coordinator.tasks.options import Params, declarer, stage_params
from stagemesh_coordinator.tasks.roles import TaskRole

_MAX_IMAGES, _MAX_PARTIAL_IMAGES = 10, 3
_NEUTRAL = {
    "background": "auto",
    "complexity": None,
    "encrypted_edit_state": None,
    "frame_count": 1,
    "image": None,
    "images": None,
    "input_fidelity": "low",
    "markup": None,
    "mask": None,
    "moderation": "auto",
    "output_compression": 100,
    "partial_images": 0,
    "previous_request_id": None,
    "quality": "auto",
    "style": "vivid",
    "svg": None,
    # Other servers'.
    "guidance_scale": None,
    "negative_prompt": "",
    "num_inference_steps": None,
    "seed": None,
    "strength": None,
    "true_cfg_scale": None,
}
_NAMES = {"text": "prompt", "previews": "partial_images"}
# It gets a picture, and its number if it is a preview.
Show = Callable[[Image, int | None], Awaitable[None]]


async def generations(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    return await _respond(gateway, request, await read_json(request), [])


async def edits(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    fields = await read_edit(request)
    pictures = await gently(lambda: take_pictures(fields), fields.rest)
    return await _respond(gateway, request, fields, pictures)


async def _respond(
    gateway: Gateway, request: web.Request, fields: BodyFields, pictures: list[Image]
) -> web.StreamResponse:
    caller = gateway.caller(request, fields, "image", "draw")
    role = caller.roles.require("draw")
    if not (prompt := fields.take("prompt", str)).strip():
        raise ApiError("'prompt' is empty", "prompt")
    if pictures:
        _require_reader(caller, role)
    if not 1 <= (count := fields.take("n", int, 1)) <= _MAX_IMAGES:
        raise ApiError(f"'n' must be from 1 to {_MAX_IMAGES}, got {count}", "n")
    fields.choice("response_format", ("b64_json",), "b64_json")
    format = _take_undeclared(fields, role, "output_format", "")
    if streamed := _take_undeclared(fields, role, "stream", False):
        _translate_partial_images(fields, role)
    elif _take_undeclared(fields, role, "partial_images", 0):
        raise unsupported("partial_images", "it needs 'stream'")
    names = _NAMES | dict.fromkeys(("width", "height") if "size" in fields.rest else (), "size")
    _translate_size(fields, role)
    if fields.rest.get("quality") == "standard" and not declarer(role, "quality"):
        del fields.rest["quality"]  # the default of the older models
    params = await gently(lambda: stage_params(fields, role, _NEUTRAL), fields.rest)
    stage = declarer(role, "seed")
    if stage and "seed" in (fixed := caller.roles.pipeline.stages[stage].params):
        params.setdefault(stage, {}).setdefault("seed", fixed["seed"])  # It goes up as well.
    inputs = [*(Chunk(image=each) for each in pictures), Chunk(text=prompt)]
    kind, data = "image_edit" if pictures else "image_generation", list[Any]()

    async def show(image: Image, preview: int | None) -> None:
        if format and image.mime_type != f"image/{format}":
            made = image.mime_type or "another"
            raise unsupported("output_format", f"stage '{role.output}' makes {made}")
        if streamed:
            event = await gently(lambda: image_events.event(kind, image, preview), image)
            await stream.send_large([event])
        else:
            data.append(await gently(lambda: image_events.entry(image), image))

    async with Stream(request, EVENTS, caller.headers, _failure) as stream:
        for _ in range(count):
            with in_clients_words(names, "image" if pictures else "prompt"):
                await _draw(caller, role, inputs, params, show, holds=not streamed)
            for values in params.values():
                if type(values.get("seed")) is int:
                    values["seed"] += 1  # or all n would be the same
        if not streamed:
            return await whole({"created": int(time.time()), "data": data}, caller.headers)
    return stream.response


async def _draw(
    caller: Caller, role: TaskRole, inputs: list[Chunk], params: Params, show: Show, holds: bool
) -> None:
    last: Image | None = None
    previews = 0

    async def receive(chunks: list[Chunk]) -> None:
        nonlocal last, previews
        for chunk in chunks:
            last = chunk.image or last  # Any before it are drafts.
            if not holds and isinstance(file := chunk.data.get("preview"), bytes):
                await show(Image(file, "image/png"), previews)
                previews += 1

    await caller.run(inputs, role.entry, [role.output], params, receive, holds)
    if last is None:
        raise ApiError(f"stage '{role.output}' made no image", status=500)
    await show(last, None)


def _require_reader(caller: Caller, role: TaskRole) -> None:
    """A stage that does not say that it reads pictures might draw without a look at them."""
    declared = caller.gateway.choose(caller.roles.pipeline.name).membership.declared
    if role.entry:
        parts = set(declared[role.entry].message_parts)
    else:
        parts = caller.roles.message_parts(role.output) or set()
    if "image" not in parts:
        stage = role.entry or role.output
        raise unsupported("image", f"stage '{stage}' does not have it in its message_parts")


def _take_undeclared(fields: BodyFields, role: TaskRole, name: str, default: Any) -> Any:
    """A field that a stage declares is left to that stage."""
    return default if declarer(role, name) else fields.take(name, type(default), default)


def _translate_partial_images(fields: BodyFields, role: TaskRole) -> None:
    if not 0 <= (count := fields.take("partial_images", int, 0)) <= _MAX_PARTIAL_IMAGES:
        message = f"'partial_images' must be from 0 to {_MAX_PARTIAL_IMAGES}, got {count}"
        raise ApiError(message, "partial_images")
    if declarer(role, "previews"):
        fields.rest.setdefault("previews", count)
    elif count:
        raise unsupported("partial_images", "no stage declares previews")


def _translate_size(fields: BodyFields, role: TaskRole) -> None:
    if declarer(role, "size") or (size := fields.take("size", str, "auto")) == "auto":
        return
    if not (sides := re.fullmatch(r"([0-9]{1,5})x([0-9]{1,5})", size)):
        raise ApiError(f"'size' must be like 512x512, got {size!r:.80}", "size")
    width, height = map(int, sides.groups())
    if declarer(role, "width") and declarer(role, "height"):
        fields.rest |= {"width": width, "height": height}
    elif not declarer(role, "resolution"):
        raise unsupported("size", "no stage declares size, resolution, or width and height")
    elif width != height:
        raise unsupported("size", f"this pipeline makes only squares, not {size}")
    else:
        fields.rest["resolution"] = width


def _failure(error: ApiError) -> list[Any]:
    return [{"type": "error", **error.body()}]


ROUTES = [("POST", "/v1/images/generations", generations), ("POST", "/v1/images/edits", edits)]
