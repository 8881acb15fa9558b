"""/v1/images/generations."""

from __future__ import annotations

import base64
import re
import time

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh.media import Image
from stagemesh_coordinator.http.body import read_json
from stagemesh_coordinator.http.stream import whole
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.gateway import Gateway
from stagemesh_coordinator.tasks.options import declarer, stage_params
from stagemesh_coordinator.tasks.roles import TaskRole

_MAX_IMAGES = 10
_NEUTRAL = {
    "background": "auto",
    "complexity": None,
    "frame_count": 1,
    "moderation": "auto",
    "output_compression": 100,
    "partial_images": 0,
    "quality": "auto",
    "stream": False,
    "style": "vivid",
    "svg": None,
    # Other servers'.
    "guidance_scale": None,
    "negative_prompt": "",
    "num_inference_steps": None,
    "seed": None,
}


async def generations(gateway: Gateway, request: web.Request) -> web.Response:
    fields = await read_json(request)
    caller = gateway.caller(request, fields, "image", "draw")
    role = caller.roles.require("draw")
    if not (prompt := fields.take("prompt", str)).strip():
        raise ApiError("'prompt' is empty", "prompt")
    if not 1 <= (count := fields.take("n", int, 1)) <= _MAX_IMAGES:
        raise ApiError(f"'n' must be from 1 to {_MAX_IMAGES}, got {count}", "n")
    fields.choice("response_format", ("b64_json",), "b64_json")
    format = "" if declarer(role, "output_format") else fields.take("output_format", str, "")
    _translate_size(fields, role)
    if fields.rest.get("quality") == "standard" and not declarer(role, "quality"):
        del fields.rest["quality"]  # the default of the older models
    params = await gently(lambda: stage_params(fields, role, _NEUTRAL), fields.rest)
    images: list[Image] = []

    async def receive(chunks: list[Chunk]) -> None:
        # Any before the last are previews.
        images[made:] = [*images[made:], *(chunk.image for chunk in chunks if chunk.image)][-1:]

    for made in range(count):
        await caller.run([Chunk(text=prompt)], role.entry, [role.output], params, receive, True)
        if len(images) == made:
            raise ApiError(f"stage '{role.output}' made no image", status=500)
        if format and (kind := images[-1].mime_type) != f"image/{format}":
            raise unsupported("output_format", f"stage '{role.output}' makes {kind or 'another'}")
        for values in params.values():
            if type(values.get("seed")) is int:
                values["seed"] += 1  # or all n would be the same
    data = await gently(lambda: list(map(_entry, images)), images)
    return await whole({"created": int(time.time()), "data": data}, caller.headers)


def _entry(image: Image) -> dict[str, str]:
    return {"b64_json": base64.b64encode(image.data).decode()}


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


ROUTES = [("POST", "/v1/images/generations", generations)]
