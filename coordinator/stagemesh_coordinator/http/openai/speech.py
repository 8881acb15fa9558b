"""/v1/audio/speech."""

from __future__ import annotations

import base64

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh_coordinator.http.body import read_json
from stagemesh_coordinator.http.errors import ApiError
from stagemesh_coordinator.http.gateway import Gateway
from stagemesh_coordinator.http.options import own_voice, stage_params
from stagemesh_coordinator.http.sound import Sound
from stagemesh_coordinator.http.stream import EVENTS, Stream


async def speech(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    fields = await read_json(request)
    caller = gateway.caller(request, fields, "speech", "speak")
    role = caller.roles.require("speak")
    if not (text := fields.take("input", str)).strip():
        raise ApiError("'input' is empty", "input")
    sound = Sound(fields.take("response_format", str, "mp3"), "response_format", streamed=True)
    as_events = fields.choice("stream_format", ("audio", "sse"), "audio") == "sse"
    fields.rest.update(own_voice(fields))
    params = stage_params(fields, role, {"speed": 1, "instructions": ""})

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
        await caller.run(inputs, role.entry, [role.output], params, receive, holds)
        await write(await sound.end())
        if as_events:
            await stream.send({"type": "speech.audio.done"})
    return stream.response


ROUTES = [("POST", "/v1/audio/speech", speech)]
