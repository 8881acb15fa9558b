"""/v1/chat/completions."""

from __future__ import annotations

import base64
import json
import time
import uuid
from typing import Any

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh.v1.mesh_pb2 import StageSummary, Summary
from stagemesh_coordinator.http.body import BodyFields, read_json
from stagemesh_coordinator.http.errors import ApiError, unsupported
from stagemesh_coordinator.http.exchange import Exchange
from stagemesh_coordinator.http.gateway import Gateway
from stagemesh_coordinator.http.messages import read_messages
from stagemesh_coordinator.http.options import declarer, own_voice, stage_params
from stagemesh_coordinator.http.roles import TaskRole
from stagemesh_coordinator.http.sound import Sound
from stagemesh_coordinator.http.stream import EVENTS, Stream

Json = dict[str, Any]

_NEUTRAL = {
    "n": 1,
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "stop": [],
    "store": False,
    "response_format": {"type": "text"},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning_effort": "none",
}
_AUDIO_ID_SECONDS = 3600


async def completions(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    fields = await read_json(request)
    caller = gateway.caller(request, fields, "chatcmpl", "chat")
    streamed = fields.take("stream", bool, False)
    wants_usage = fields.child("stream_options", {}).take("include_usage", bool, False)
    sound = _sound(fields, streamed)
    exchange = Exchange(caller.roles, spoken=sound is not None)
    messages = read_messages(fields, gateway.memory)
    _rename(fields, exchange.role)
    params = stage_params(fields, exchange.role, _NEUTRAL)
    answer = _Answer(exchange, sound, f"audio_{uuid.uuid4().hex}")
    head = {"id": caller.id, "created": int(time.time()), "model": caller.roles.pipeline.name}

    def event(delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return head | {"object": "chat.completion.chunk", "choices": [choice]}

    async def receive(chunks: list[Chunk]) -> None:
        deltas = await answer.add(chunks)
        if streamed:
            await stream.send(*map(event, deltas))

    async with Stream(request, EVENTS, caller.headers) as stream:
        try:
            holds = not (streamed and (sound is None or sound.streamed))
            summaries = await exchange.run(caller, messages, params, receive, holds)
        finally:
            # Also of an answer that the caller hung up on, since it may still refer to it.
            if sound is not None:
                gateway.memory.put("said:" + answer.audio_id, "".join(answer.texts))
        usage = _usage(summaries[0], exchange.role)
        if not streamed:
            choice = {"index": 0, "message": await answer.whole(), "logprobs": None}
            choice["finish_reason"] = answer.finish_reason
            body = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
            return web.json_response(body, headers=caller.headers)
        await stream.send(*map(event, await answer.end()), event({}, answer.finish_reason))
        if wants_usage:
            await stream.send(event({}) | {"choices": [], "usage": usage})
        await stream.write(b"data: [DONE]\n\n")
    return stream.response


def _sound(fields: BodyFields, streamed: bool) -> Sound | None:
    modalities, audio = fields.take("modalities", list, []), fields.child("audio", {})
    for modality in modalities:
        if modality not in ("text", "audio"):
            raise unsupported("modalities", f"got {modality!r:.80}; use text, audio")
    if "audio" not in modalities:
        return None
    fields.rest |= own_voice(audio)
    format = audio.take("format", str, "pcm16" if streamed else "wav")
    return Sound(format, "audio.format", streamed)


def _rename(fields: BodyFields, role: TaskRole) -> None:
    """From OpenAI's words to those of the stages."""
    rest = fields.rest
    if "max_completion_tokens" in rest:
        rest["max_tokens"] = fields.take("max_completion_tokens", int)
    # As the users of vLLM and SGLang write it.
    rest |= fields.child("chat_template_kwargs", {}).rest
    if rest.get("tool_choice") == "none":
        del rest["tool_choice"]
        rest.pop("tools", None)
    if rest.get("reasoning_effort") == "none" and declarer(role, "enable_thinking"):
        rest.setdefault("enable_thinking", False)


class _Answer:
    """Turns chunks into deltas, and keeps what the whole message needs."""

    def __init__(self, exchange: Exchange, sound: Sound | None, audio_id: str) -> None:
        self.audio_id = audio_id
        self.texts: list[str] = []
        self._text_reason = "stop"
        self._speech_is_cut = False
        self._exchange = exchange
        self._sound = sound
        self._reasoning: list[str] = []
        self._calls: list[Json] = []
        self._opened = False

    @property
    def finish_reason(self) -> str:
        return "length" if self._speech_is_cut else self._text_reason

    async def add(self, chunks: list[Chunk]) -> list[Json]:
        deltas = [self._delta(each) for each in chunks if each.source == self._exchange.answerer]
        if self._sound is not None:
            speech = [each for each in chunks if each.source == self._exchange.speaker]
            self._speech_is_cut |= any(each.finish_reason == "length" for each in speech)
            pieces = [each.audio for each in speech if each.audio]
            deltas.append(_audio_delta(await self._sound.add(pieces)))
        deltas = [delta for delta in deltas if delta]
        return self._opening() + deltas if deltas else []

    async def end(self) -> list[Json]:
        if self._sound is None:
            return self._opening()
        last = [_audio_delta(await self._sound.end()), {"audio": {"expires_at": _expiry()}}]
        return self._opening() + [delta for delta in last if delta]

    async def whole(self) -> Json:
        text = "".join(self.texts)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            message |= {"content": text or None, "tool_calls": self._calls}
        if self._sound is not None:
            data = base64.b64encode(await self._sound.end()).decode()
            audio = {"id": self.audio_id, "data": data, "transcript": text}
            message["audio"] = audio | {"expires_at": _expiry()}
        return message

    def _opening(self) -> list[Json]:
        if self._opened:
            return []
        self._opened = True
        rest = {"content": ""} if self._sound is None else {"audio": {"id": self.audio_id}}
        return [{"role": "assistant", **rest}]

    def _delta(self, chunk: Chunk) -> Json:
        delta: Json = {}
        self._text_reason = chunk.finish_reason or self._text_reason
        if (reasoning := chunk.data.get("reasoning")) and isinstance(reasoning, str):
            self._reasoning.append(reasoning)
            delta["reasoning_content"] = reasoning
        if chunk.text:
            self.texts.append(chunk.text)
            spoken = self._sound is not None
            delta |= {"audio": {"transcript": chunk.text}} if spoken else {"content": chunk.text}
        for call in tool_calls(chunk):
            delta.setdefault("tool_calls", []).append({"index": len(self._calls), **call})
            self._calls.append(call)
        if self._calls and self._text_reason == "stop":
            self._text_reason = "tool_calls"
        return delta


def tool_calls(chunk: Chunk) -> list[Json]:
    try:
        return [
            {
                "id": str(call.get("id") or f"call_{uuid.uuid4().hex[:24]}"),
                "type": "function",
                "function": {
                    "name": str(call["name"]),
                    "arguments": json.dumps(call.get("arguments", {}), ensure_ascii=False),
                },
            }
            for call in chunk.data.get("tool_calls", ())
        ]
    except (AttributeError, KeyError, TypeError):
        message = f"stage '{chunk.source}': tool_calls must be a list of {{id, name, arguments}}"
        raise ApiError(message, status=500) from None


def _audio_delta(data: bytes) -> Json:
    return {"audio": {"data": base64.b64encode(data).decode()}} if data else {}


def _expiry() -> int:
    return int(time.time()) + _AUDIO_ID_SECONDS


def _usage(summary: Summary, role: TaskRole) -> Json:
    """That of the stage nearest to the answer that counts tokens."""
    counted = {s.stage: s for s in summary.stages if s.input_tokens or s.output_tokens}
    stage = next((counted[name] for name in role.params if name in counted), StageSummary())
    return {
        "prompt_tokens": stage.input_tokens,
        "completion_tokens": stage.output_tokens,
        "total_tokens": stage.input_tokens + stage.output_tokens,
    }


ROUTES = [("POST", "/v1/chat/completions", completions)]
