"""/v1/audio/transcriptions and /v1/audio/translations."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh.media import Audio
from stagemesh_coordinator.http.body import read_form
from stagemesh_coordinator.http.openai import subtitles
from stagemesh_coordinator.http.stream import EVENTS, Stream
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.errors import ApiError, in_clients_words, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.gateway import Gateway
from stagemesh_coordinator.tasks.json_text import parse_json
from stagemesh_coordinator.tasks.options import TRANSCRIPTION_HINTS, declarer, stage_params
from stagemesh_coordinator.tasks.roles import TaskRole

_UNTIMED, _TIMED = ("json", "text"), ("verbose_json", "srt", "vtt")
_GRANULARITIES = "timestamp_granularities"
_NEUTRAL = {
    **TRANSCRIPTION_HINTS,
    "temperature": 0.0,
    "task": "transcribe",
    "known_speaker_names": [],
    "known_speaker_references": [],
    # Other servers' own, which ask for other words.
    "to_language": None,
    "hotwords": "",
}
# Clients need these in a segment, and a stage need not know them.
_SEGMENT = {"seek": 0, "tokens": []} | dict.fromkeys(
    ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob"), 0.0
)


async def transcribe(gateway: Gateway, request: web.Request, task: str) -> web.StreamResponse:
    fields = BodyFields(await _read_fields(request))
    caller = gateway.caller(request, fields, "transcription", "transcribe")
    role = caller.roles.require("transcribe")
    if not (file := fields.take("file", bytes)):
        raise ApiError("'file' is empty", "file")
    format = fields.choice("response_format", _UNTIMED + _TIMED, "json")
    if (streamed := fields.take("stream", bool, False)) and format in _TIMED:
        raise unsupported("stream", f"'{format}' is sent whole; stream 'json' or 'text'")
    await gently(lambda: _read_lists(fields, role), fields.rest)
    _ask_for_task(fields, role, task)
    granularities = _ask_for_times(fields, role, format)
    with_logprobs = _ask_for_logprobs(fields, role)
    task = fields.rest.get("task", task)
    params = await gently(lambda: stage_params(fields, role, _NEUTRAL), fields.rest)
    heard: list[Chunk] = []

    def text_of(chunks: list[Chunk], name: str = "text") -> dict[str, Any]:
        logprobs = [each | {"bytes": list(each["bytes"])} for each in _all(chunks, "logprobs")]
        text = "".join(chunk.text for chunk in chunks)
        return {name: text, "logprobs": logprobs} if with_logprobs else {name: text}

    async def receive(chunks: list[Chunk]) -> None:
        heard.extend(chunks)
        if streamed and any(chunk.text for chunk in chunks):
            await stream.send({"type": "transcript.text.delta", **text_of(chunks, "delta")})

    async with Stream(request, EVENTS, caller.headers) as stream:
        with in_clients_words({}, "file"):
            inputs = [Chunk(audio=Audio(file=file))]
            await caller.run(inputs, role.entry, [role.output], params, receive, holds=True)
        body = text_of(heard)
        if streamed:
            await stream.send({"type": "transcript.text.done", **body})
            return stream.response
        if granularities:
            body |= _times(heard, granularities, task, role)
        return _response(body, format, caller.headers)
    return stream.response


async def _read_fields(request: web.Request) -> dict[str, Any]:
    """A form spells a null as an empty field, and an object as fields named `a[b]`."""
    form = {name: value for name, value in (await read_form(request)).items() if value != ""}
    # We always cut at pauses. How to find them is a hint, which changes no word.
    kind = form.pop("chunking_strategy[type]", "server_vad")
    whole = form.pop("chunking_strategy", "auto")
    if kind != "server_vad" or not (whole == "auto" or "server_vad" in whole):
        raise unsupported("chunking_strategy", "use 'auto' or the type 'server_vad'")
    return form


def _read_lists(fields: BodyFields, role: TaskRole) -> None:
    """A list may also come as one field, with its only item or with JSON."""
    declared = [n for each in role.params.values() for n, kind in each.items() if kind == "list"]
    for name in (_GRANULARITIES, "include", *declared):
        if isinstance(text := fields.rest.get(name), str):
            fields.rest[name] = [text]
            with contextlib.suppress(ValueError):
                if isinstance(items := parse_json(text), list):
                    fields.rest[name] = items


def _ask_for_task(fields: BodyFields, role: TaskRole, task: str) -> None:
    if task == "translate":
        if not declarer(role, "task"):
            why = f"the stage '{role.entry}' cannot translate: it declares no parameter 'task'"
            raise ApiError(why, "model", 404, "unsupported_task")
        fields.rest["task"] = fields.choice("task", [task], task)


def _ask_for_times(fields: BodyFields, role: TaskRole, format: str) -> list[str]:
    given = fields.take(_GRANULARITIES, list, [])
    if any(each not in ("segment", "word") for each in given):
        raise unsupported(_GRANULARITIES, f"got {given!r:.80}; use segment, word")
    if "word" in given and format != "verbose_json":
        raise unsupported(_GRANULARITIES, "only the response_format 'verbose_json' has words")
    if format in _UNTIMED:
        return []
    if not declarer(role, _GRANULARITIES):
        raise _untimed(role, f"it declares no parameter '{_GRANULARITIES}'")
    fields.rest[_GRANULARITIES] = ["segment", "word"] if "word" in given else ["segment"]
    return fields.rest[_GRANULARITIES]


def _ask_for_logprobs(fields: BodyFields, role: TaskRole) -> bool:
    if not (given := fields.take("include", list, [])):
        return False
    if any(each != "logprobs" for each in given):
        raise unsupported("include", f"got {given!r:.80}; use logprobs")
    if not declarer(role, "logprobs"):
        raise unsupported("include", f"the stage '{role.entry}' declares no parameter 'logprobs'")
    fields.rest["logprobs"] = True
    return True


def _untimed(role: TaskRole, why: str) -> ApiError:
    why = f"the stage '{role.entry}' gives no timestamps: {why}; use {', '.join(_UNTIMED)}"
    return unsupported("response_format", why)


def _all(chunks: list[Chunk], key: str) -> list[dict[str, Any]]:
    return [item for chunk in chunks for item in chunk.data.get(key, ())]


def _times(heard: list[Chunk], granularities: list[str], task: str, role: TaskRole) -> dict:
    segments = [{"id": at} | _SEGMENT | each for at, each in enumerate(_all(heard, "segments"))]
    if not segments and any(chunk.text.strip() for chunk in heard):
        raise _untimed(role, f"data['segments'] is not in the output of '{role.output}'")
    last = {key: value for chunk in heard for key, value in chunk.data.items()}
    return {
        "task": task,
        "language": "english" if task == "translate" else last.get("language", ""),
        "duration": last.get("duration", segments[-1]["end"] if segments else 0.0),
        "segments": segments,
        **({"words": _all(heard, "words")} if "word" in granularities else {}),
    }


def _response(body: dict[str, Any], format: str, headers: dict[str, str]) -> web.Response:
    if format == "text":
        return web.Response(text=body["text"] + "\n", headers=headers)
    if format == "srt":
        return web.Response(text=subtitles.srt(body["segments"]), headers=headers)
    if format == "vtt":
        text = subtitles.vtt(body["segments"])
        return web.Response(text=text, content_type="text/vtt", headers=headers)
    return web.json_response(body, headers=headers)


ROUTES = [
    ("POST", "/v1/audio/transcriptions", partial(transcribe, task="transcribe")),
    ("POST", "/v1/audio/translations", partial(transcribe, task="translate")),
]
