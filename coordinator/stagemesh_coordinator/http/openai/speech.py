"""/v1/audio/speech."""

from __future__ import annotations

import base64

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh_coordinator.http.body import read_json
from stagemesh_coordinator.http.openai.speech_fields import speech_params
from stagemesh_coordinator.http.stream import EVENTS, Stream
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.choices import Choices
from stagemesh_coordinator.tasks.errors import ApiError, in_clients_words
from stagemesh_coordinator.tasks.gateway import Gateway
from stagemesh_coordinator.tasks.sound import Sound

_CUT = (
    "the speech was cut short at a limit, because the text is too long for it or the voice did not "
    "come to an end; send less text, or try again with another seed"
)
_USAGE = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "total_tokens": "total_tokens",
}


async def speech(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    fields = await read_json(request)
    caller = gateway.caller(request, fields, "speech", "speak")
    role = caller.roles.require("speak")
    if not (text := fields.take("input", str)).strip():
        raise ApiError("'input' is empty", "input")
    sound = Sound(fields.take("response_format", str, "mp3"), "response_format", streamed=True)
    as_events = fields.choice("stream_format", ("audio", "sse"), "audio") == "sse"
    names: dict[str, str] = {}
    with in_clients_words(names, "input"):
        params = await gently(lambda: speech_params(fields, caller.roles, role, names), fields.rest)

    async def write(data: bytes) -> None:
        if not as_events:
            await stream.write(data)
        elif data:
            audio = base64.b64encode(data).decode()
            await stream.send({"type": "speech.audio.delta", "audio": audio})

    async def receive(chunks: list[Chunk]) -> None:
        # A sound file has no way to say that it is not whole.
        if any(chunk.finish_reason == "length" for chunk in chunks):
            raise ApiError(f"stage '{role.output}': {_CUT}", "input", code="length")
        await write(await sound.add([chunk.audio for chunk in chunks if chunk.audio]))

    content_type = EVENTS if as_events else sound.content_type
    async with Stream(request, content_type, caller.headers) as stream:
        inputs, holds = [Chunk(text=text)], not sound.streamed
        with in_clients_words(names, "input"):
            summary = await caller.run(inputs, role.entry, [role.output], params, receive, holds)
        if sound.is_empty:
            raise ApiError(f"stage '{role.output}': 'input' has nothing to say aloud", "input")
        await write(await sound.end())
        if as_events:
            counts = Choices({}).usage(summary, role)
            usage = {name: counts[key] for name, key in _USAGE.items()}
            await stream.send({"type": "speech.audio.done", "usage": usage})
    return stream.response


ROUTES = [("POST", "/v1/audio/speech", speech)]
