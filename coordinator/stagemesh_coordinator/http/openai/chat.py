"""/v1/chat/completions."""

from __future__ import annotations

import base64
import time
import uuid

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh_coordinator.http.body import read_json
from stagemesh_coordinator.http.messages import read_messages, read_video_options
from stagemesh_coordinator.http.stream import EVENTS, Stream, whole
from stagemesh_coordinator.http.templates import HOLE, quoted
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.choices import Choices, Json, Piece
from stagemesh_coordinator.tasks.errors import in_clients_words, unsupported
from stagemesh_coordinator.tasks.exchange import Exchange
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.gateway import REMEMBERED_SECONDS, Gateway
from stagemesh_coordinator.tasks.generation import generation_params
from stagemesh_coordinator.tasks.sound import Sound
from stagemesh_coordinator.tasks.voices import own_voice


async def completions(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    fields = await read_json(request)
    caller = gateway.caller(request, fields, "chatcmpl", "chat")
    streamed = fields.take("stream", bool, False)
    wants_usage = fields.child("stream_options", {}).take("include_usage", bool, False)
    exchange = Exchange(caller.roles, spoken=_wants_speech(fields))
    sound, audio = None, fields.child("audio", {})
    if exchange.speaker:
        fields.rest |= own_voice(audio, caller.roles, exchange.role)
        format = audio.take("format", str, "pcm16" if streamed else "wav")
        sound = Sound(format, "audio.format", streamed)
    messages = await gently(lambda: read_messages(fields, gateway.memory), fields.rest)
    names = {"voice": "audio.voice"} if sound else {}
    read_video_options(fields, names)
    with in_clients_words(names, "messages"):
        params = await gently(lambda: generation_params(fields, exchange.role, names), fields.rest)
    answer = _Answer(exchange, Choices(params, keeps_text=not streamed or bool(sound)), sound)
    if sound and answer.choices.are_several:
        raise unsupported("n", "a spoken answer has one choice")
    head = {"id": caller.id, "created": int(time.time()), "model": caller.roles.pipeline.name}

    def event(*choices: Json) -> Json:
        usage = {"usage": None} if wants_usage else {}
        return head | {"object": "chat.completion.chunk", "choices": choices} | usage

    async def receive(chunks: list[Chunk]) -> None:
        deltas = await answer.add(chunks)
        if sound and sound.streamed:  # Its transcript is kept.
            caller.account.keep(sum(len(chunk.text) for chunk in chunks))
        if streamed:
            await stream.send(*map(event, deltas))

    def take_text(text: str) -> bool:
        if streamed and not (stream.has_room and 0 in answer.opened):
            return False
        answer.choices.add_text(text)
        if sound and sound.streamed:
            caller.account.keep(len(text))
        if streamed:
            stream.send_at_once(token % quoted(text))
        return True

    async with Stream(request, EVENTS, caller.headers) as stream:
        token = stream.template(event(_choice(0, answer.text_delta(HOLE)))) if streamed else ""
        try:
            holds = answer.choices.have_logprobs or not (sound.streamed if sound else streamed)
            with in_clients_words(names, "messages"):
                summaries = await exchange.run(
                    caller, messages, params, receive, holds, take_text=take_text
                )
        finally:
            # Also of an answer that the caller hung up on, since it may still refer to it.
            if sound is not None:
                gateway.memory.put("said:" + answer.audio_id, answer.choices[0].text)
        usage = answer.choices.usage(summaries[0], exchange.role)
        cached = answer.choices.cached_tokens(summaries[0], exchange.role)
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        if not streamed:
            body = {"object": "chat.completion", "choices": await answer.whole(), "usage": usage}
            return await whole(head | body, caller.headers)
        await stream.send(*map(event, await answer.end()))
        if wants_usage:
            await stream.send(event() | {"usage": usage})
        await stream.write(b"data: [DONE]\n\n")
    return stream.response


def _wants_speech(fields: BodyFields) -> bool:
    modalities = fields.take("modalities", list, [])
    for modality in modalities:
        if modality not in ("text", "audio"):
            raise unsupported("modalities", f"got {modality!r:.80}; use text, audio")
    return "audio" in modalities


class _Answer:
    """Turns chunks into the `choices` of a stream's events, or of the whole response."""

    def __init__(self, exchange: Exchange, choices: Choices, sound: Sound | None) -> None:
        self.audio_id = f"audio_{uuid.uuid4().hex}"
        self.choices = choices
        self._speech_is_cut = False
        self._exchange = exchange
        self._sound = sound
        # The choices whose first event has been made.
        self.opened: set[int] = set()

    async def add(self, chunks: list[Chunk]) -> list[Json]:
        deltas = []
        for chunk in chunks:
            if chunk.source == self._exchange.answerer:
                deltas += self._written(self.choices.add(chunk))
        if self._sound is not None:
            speech = [each for each in chunks if each.source == self._exchange.speaker]
            self._speech_is_cut |= any(each.finish_reason == "length" for each in speech)
            deltas += self._spoken(await self._sound.add([c.audio for c in speech if c.audio]))
        return deltas

    async def end(self) -> list[Json]:
        deltas = []
        if self._sound is not None:
            deltas += self._spoken(await self._sound.end())
            deltas += self._streamed(0, {"audio": {"expires_at": _expiry()}})
        for index, _ in self.choices.items():
            deltas += self._streamed(index, {})
            deltas[-1]["finish_reason"] = self._finish_reason(index)
        return deltas

    async def whole(self) -> list[Json]:
        choices = []
        for index, choice in self.choices.items():
            message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
            if choice.reasoning:
                message["reasoning_content"] = "".join(choice.reasoning)
            if choice.calls:
                message |= {"content": choice.text or None, "tool_calls": choice.calls}
            if self._sound is not None:
                data = base64.b64encode(await self._sound.end()).decode()
                audio = {"id": self.audio_id, "data": data, "transcript": choice.text}
                message["audio"] = audio | {"expires_at": _expiry()}
            logprobs = _logprobs(choice.logprobs) if self.choices.have_logprobs else None
            ending = {"logprobs": logprobs, "finish_reason": self._finish_reason(index)}
            choices.append({"index": index, "message": message} | ending)
        return choices

    def text_delta(self, text: str) -> Json:
        return {"content": text} if self._sound is None else {"audio": {"transcript": text}}

    def _finish_reason(self, index: int) -> str:
        return "length" if self._speech_is_cut else self.choices[index].finish_reason

    def _streamed(self, index: int, delta: Json, logprobs: list[Json] | None = None) -> list[Json]:
        """The delta, after the one that opens its choice if this is the first."""
        deltas = [_choice(index, delta, logprobs)]
        if index not in self.opened:
            self.opened.add(index)
            rest = {"content": ""} if self._sound is None else {"audio": {"id": self.audio_id}}
            deltas.insert(0, _choice(index, {"role": "assistant", **rest}))
        return deltas

    def _spoken(self, data: bytes) -> list[Json]:
        delta = {"audio": {"data": base64.b64encode(data).decode()}}
        return self._streamed(0, delta) if data else []

    def _written(self, piece: Piece) -> list[Json]:
        delta: Json = {"reasoning_content": piece.reasoning} if piece.reasoning else {}
        if piece.text:
            delta |= self.text_delta(piece.text)
        index = piece.index
        deltas = self._streamed(index, delta, piece.logprobs) if delta or piece.logprobs else []
        # Each has an event to itself, since some clients read nothing else in such an event.
        for at, call in enumerate(piece.calls, len(self.choices[index].calls) - len(piece.calls)):
            deltas += self._streamed(index, {"tool_calls": [{"index": at} | call]})
        return deltas


def _choice(index: int, delta: Json, logprobs: list[Json] | None = None) -> Json:
    shown = _logprobs(logprobs) if logprobs else None
    return {"index": index, "delta": delta, "logprobs": shown, "finish_reason": None}


def _logprobs(entries: list[Json]) -> Json:
    return {"content": entries, "refusal": None}


def _expiry() -> int:
    return int(time.time()) + REMEMBERED_SECONDS


ROUTES = [("POST", "/v1/chat/completions", completions)]
