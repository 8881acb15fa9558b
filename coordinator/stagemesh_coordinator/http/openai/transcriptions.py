"""/v1/audio/transcriptions."""

from __future__ import annotations

import contextlib
import json

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh.media import Audio
from stagemesh_coordinator.http.body import BodyFields, read_form
from stagemesh_coordinator.http.errors import ApiError
from stagemesh_coordinator.http.gateway import Gateway
from stagemesh_coordinator.http.options import declarer, stage_params
from stagemesh_coordinator.http.stream import EVENTS, Stream


async def transcriptions(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    fields = BodyFields(await read_form(request))
    caller = gateway.caller(request, fields, "transcription", "transcribe")
    role = caller.roles.require("transcribe")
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


ROUTES = [("POST", "/v1/audio/transcriptions", transcriptions)]
