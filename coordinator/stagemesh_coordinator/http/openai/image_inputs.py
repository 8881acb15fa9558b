"""The pictures and the mask of /v1/images/edits, from a form or from JSON."""

from __future__ import annotations

from aiohttp import web

from stagemesh.media import Image
from stagemesh_coordinator.http.body import read_form, read_json
from stagemesh_coordinator.tasks.data_urls import from_data_url
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields

_MAX_INPUTS = 16


async def read_edit(request: web.Request) -> BodyFields:
    if request.content_type == "application/json":
        return await read_json(request)
    # An empty field is a form's null. An empty negative prompt, though, turns guidance on.
    form = (await read_form(request)).items()
    return BodyFields(
        {name: each for name, each in form if each != "" or name == "negative_prompt"}
    )


def take_pictures(fields: BodyFields) -> list[Image]:
    """It leaves any mask among the fields, as a file, for a stage that declares one."""
    files = fields.take("image", list, [])
    if not all(isinstance(each, bytes) for each in files):
        raise ApiError("'image' takes a form's files; in JSON, send 'images'", "image")
    if len(files) + len(linked := fields.take("images", list, [])) > _MAX_INPUTS:
        raise ApiError(f"'image' takes at most {_MAX_INPUTS} pictures", "image")
    files += [_file(BodyFields(each, f"images[{at}]")) for at, each in enumerate(linked)]
    if not files:
        raise ApiError("'image' is required", "image", code="missing_required_parameter")
    if isinstance(fields.rest.get("mask"), dict):
        fields.rest["mask"] = _file(fields.child("mask"))
    return list(map(Image, files))


def _file(reference: BodyFields) -> bytes:
    if "file_id" in reference.rest:
        raise unsupported(reference.path("file_id"), "send a base64 data URL as image_url")
    return from_data_url(reference.take("image_url", str), reference.path("image_url"))[0]
