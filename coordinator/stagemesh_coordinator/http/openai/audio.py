"""/v1/audio/transcriptions and /v1/audio/speech."""

from __future__ import annotations

import base64
import contextlib
import json

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh.media import Audio
from stagemesh_coordinator.http.body import BodyFields, read_form, read_json
from stagemesh_coordinator.http.errors import ApiError
from stagemesh_coordinator.http.gateway import Gateway
from stagemesh_coordinator.http.options import declarer, own_voice, stage_params
from stagemesh_coordinator.http.sound import Sound
from stagemesh_coordinator.http.stream import EVENTS, Stream


async def transcriptions(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    fields = BodyFields(await read_form(request))
    caller = gateway.caller(request, fields, "transcription")
    role = gateway.roles.require("transcribe")
    if not (file := fields.take("file", bytes)):
        raise ApiError("'file' is empty", "file")
    format = fields.choice("response_format", ("json", "text"), "json")
    # A form has only strings.
    for name, value in fields.rest.items():
        if not (stage := declarer(role, name)) or role.params[stage][name] != "str":
            with contextlib.suppress(ValueError, RecursionError):
                fields.rest[name] = json.loads(value)
    streamed = fields.take("stream", bool, False)
    neutral = {"temperature": 0, "prompt": "", "chunking_strategy": "auto"}
    params = stage_params(fields, role, neutral)
    heard: list[str] = []

    async def receive(chunks: list[Chunk]) -> None:
        heard.append("".join(chunk.text for chunk in chunks))
        if streamed and heard[-1]:
            await stream.send({"type": "transcript.text.delta", "delta": heard[-1]})

    async with Stream(request, EVENTS, caller.headers) as stream:
        inputs = [Chunk(audio=Audio(file=file))]
        await caller.run(inputs, role.entry, [role.output], params, receive, holds=True)
        text = "".join(heard)
        if streamed:
            await stream.send({"type": "transcript.text.done", "text": text})
        elif format == "text":
            return web.Response(text=text + "\n", headers=caller.headers)
        else:
            return web.json_response({"text": text}, headers=caller.headers)
    return stream.response


async def speech(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    fields = await read_json(request)
    caller = gateway.caller(request, fields, "speech")
    role = gateway.roles.require("speak")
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
