"""/v1/audio/speech, and the list of its voices."""

from __future__ import annotations

import base64
import re

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh_coordinator.http.body import read_json
from stagemesh_coordinator.http.stream import EVENTS, Stream
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.choices import Choices
from stagemesh_coordinator.tasks.errors import ApiError, in_clients_words
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.gateway import Gateway
from stagemesh_coordinator.tasks.options import stage_params
from stagemesh_coordinator.tasks.sound import RATE, Sound
from stagemesh_coordinator.tasks.voices import own_voice, voice_names

# The last two are other servers', but to ignore them would give a sound that nobody asked for.
_NEUTRAL = {"speed": 1, "instructions": "", "sample_rate": RATE, "ref_audio": None}
_USAGE = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "total_tokens": "total_tokens",
}
# OpenAI's Agents SDK sends this unless told otherwise. It asks for what every voice does anyway.
_JUST_READ = re.compile(
    r"You will receive partial sentences\. Do not complete the sentence,? just read out the text\."
)


async def speech(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    fields = await read_json(request)
    caller = gateway.caller(request, fields, "speech", "speak")
    role = caller.roles.require("speak")
    if not (text := fields.take("input", str)).strip():
        raise ApiError("'input' is empty", "input")
    sound = Sound(fields.take("response_format", str, "mp3"), "response_format", streamed=True)
    as_events = fields.choice("stream_format", ("audio", "sse"), "audio") == "sse"
    fields.rest.update(own_voice(fields, caller.roles, role))
    instructions = fields.take("instructions", str, "")
    if instructions.strip() and not _JUST_READ.fullmatch(instructions):
        fields.rest["instructions"] = instructions
    params = await gently(lambda: stage_params(fields, role, _NEUTRAL), fields.rest)

    async def write(data: bytes) -> None:
        if not as_events:
            await stream.write(data)
        elif data:
            audio = base64.b64encode(data).decode()
            await stream.send({"type": "speech.audio.delta", "audio": audio})

    async def receive(chunks: list[Chunk]) -> None:
        # A sound file has no way to say that it is not whole.
        if any(chunk.finish_reason == "length" for chunk in chunks):
            why = f"stage '{role.output}': the speech was cut short at a limit; send less text"
            raise ApiError(why, "input", code="length")
        await write(await sound.add([chunk.audio for chunk in chunks if chunk.audio]))

    content_type = EVENTS if as_events else sound.content_type
    async with Stream(request, content_type, caller.headers) as stream:
        inputs, holds = [Chunk(text=text)], not sound.streamed
        with in_clients_words({}, "input"):
            summary = await caller.run(inputs, role.entry, [role.output], params, receive, holds)
        if sound.is_empty:
            raise ApiError(f"stage '{role.output}': 'input' has nothing to say aloud", "input")
        await write(await sound.end())
        if as_events:
            counts = Choices({}).usage(summary, role)
            usage = {name: counts[key] for name, key in _USAGE.items()}
            await stream.send({"type": "speech.audio.done", "usage": usage})
    return stream.response


async def voices(gateway: Gateway, request: web.Request) -> web.Response:
    """OpenAI has no such route. This is the shape that Open WebUI reads."""
    roles = gateway.caller(request, BodyFields(dict(request.query)), "voices", "speak").roles
    names = voice_names(roles, roles.require("speak"))
    return web.json_response({"voices": [{"id": name, "name": name} for name in names]})


ROUTES = [("POST", "/v1/audio/speech", speech), ("GET", "/v1/audio/voices", voices)]
