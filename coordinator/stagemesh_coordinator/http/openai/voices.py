"""/v1/audio/voices: the list of voices, and registering a recording as one."""

from __future__ import annotations

import time

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh.limits import KIB, MAX_PARAM_FILES_BYTES, MIB
from stagemesh_coordinator.http.body import read_form
from stagemesh_coordinator.mesh.choosing import listed, named
from stagemesh_coordinator.mesh.voice_choice import DEFAULT, PEERS_DEFAULT, preset
from stagemesh_coordinator.mesh.voice_store import (
    MAX_TEXT_BYTES,
    Voice,
    check_name,
    one_line,
    taken,
)
from stagemesh_coordinator.tasks.errors import ApiError, in_clients_words, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.gateway import Caller, Gateway
from stagemesh_coordinator.tasks.options import cloner
from stagemesh_coordinator.tasks.roles import Roles
from stagemesh_coordinator.tasks.voices import presets

# OpenAI's and other servers'. They change no sound, and are not kept.
_LABELS = ("consent", "speaker_description")
_ONLY_HERE = (
    "this voice is only in this coordinator's memory, so a restart loses it and other coordinators "
    "lack it; start them all with the same --voices DIR to keep and share voices"
)


async def names(gateway: Gateway, request: web.Request) -> web.Response:
    """OpenAI has no such route. This is the shape that Open WebUI reads."""
    roles = gateway.caller(request, BodyFields(dict(request.query)), "voices", "speak").roles
    role = roles.require("speak")
    ours = [str(each) for each in presets(roles, role)]
    if cloner(role):
        ours += [each for each in await gateway.service.voices.names() if not preset(each, ours)]
    elif not ours:
        ours = [DEFAULT]
    return web.json_response({"voices": [{"id": name, "name": name} for name in ours]})


async def register(gateway: Gateway, request: web.Request) -> web.Response:
    fields, store = BodyFields(await read_form(request)), gateway.service.voices
    model = fields.take("model", str, request.query.get("model", ""))
    fields.rest["model"] = _cloning_pipeline(gateway, model)
    caller = gateway.caller(request, fields, "voice", "speak")
    voice = _read_voice(fields)
    # For a quick answer. The store decides, since another may take the name meanwhile.
    if preset(voice.name, await store.names()):
        raise taken(voice.name)
    await _check(caller, voice)
    await store.add(voice)
    body = {"id": voice.name, "name": voice.name, "object": "audio.voice", "type": "audio_sample"}
    warning = {} if store.is_durable else {"warning": _ONLY_HERE}
    made = {"created_at": int(time.time())}
    return web.json_response(body | made | warning, headers=caller.headers)


async def delete(gateway: Gateway, request: web.Request) -> web.Response:
    name = request.match_info["name"]
    if not await gateway.service.voices.remove(name):
        raise ApiError(f"there is no registered voice {name!r:.200}", "name", 404, "not_found")
    return web.json_response({"id": name, "object": "audio.voice", "deleted": True})


def _cloning_pipeline(gateway: Gateway, model: str) -> str:
    """The pipelines share their voices, so any that clones can judge one."""
    candidates = named(gateway.service.served, model) or gateway.service.served
    for served in candidates:
        if (role := Roles(served.membership).find("speak")) and cloner(role):
            return served.name
    for served in candidates:
        if Roles(served.membership).may_yet("speak"):
            message = f"the pipeline '{served.name}' has not loaded; try again"
            raise ApiError(message, "model", 503, "unavailable")
    why = "that needs a stage that speaks and has the parameter `ref_audio`, of type bytes"
    message = f"no voice can be cloned by {listed(candidates)}: {why}"
    raise ApiError(message, "model", 404, "unsupported_task")


def _read_voice(fields: BodyFields) -> Voice:
    fields.choice("type", ("audio_sample",), "audio_sample")
    for other in fields.rest.keys() - {"name", "audio_sample", "ref_text", *_LABELS}:
        raise unsupported(other, "a voice has a `name`, an `audio_sample` and its `ref_text`")
    check_name(name := fields.take("name", str).strip())
    if not (recording := fields.take("audio_sample", bytes)):
        raise ApiError("'audio_sample' is empty", "audio_sample")
    if len(recording) > MAX_PARAM_FILES_BYTES:
        message = f"'audio_sample' is over the limit of {MAX_PARAM_FILES_BYTES // MIB} MiB"
        raise ApiError(message, "audio_sample", 413)
    text = fields.take("ref_text", str, "")
    if len(text[: MAX_TEXT_BYTES + 1].encode()) > MAX_TEXT_BYTES:
        raise ApiError(f"'ref_text' is over the limit of {MAX_TEXT_BYTES // KIB} KiB", "ref_text")
    return Voice(name, recording, one_line(text))


async def _check(caller: Caller, voice: Voice) -> None:
    """With nothing to say, the stage only judges the recording."""
    role = caller.roles.require("speak")
    if preset(voice.name, [PEERS_DEFAULT, *presets(caller.roles, role)]):
        message = f"the name {voice.name!r} is that of a preset voice; choose another"
        raise ApiError(message, "name", 409, "already_exists")

    async def drop(chunks: list[Chunk]) -> None:
        pass

    given = {"ref_audio": voice.recording} | ({"ref_text": voice.text} if voice.text else {})
    with in_clients_words({"ref_audio": "audio_sample"}, "audio_sample"):
        params = {cloner(role) or role.entry: given}
        await caller.run([Chunk(text="")], role.entry, [role.output], params, drop, False)


ROUTES = [
    ("GET", "/v1/audio/voices", names),
    ("POST", "/v1/audio/voices", register),
    ("DELETE", "/v1/audio/voices/{name:.+}", delete),
]
