"""A session's work as requests to the mesh."""

from __future__ import annotations

import asyncio
import itertools
import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from stagemesh.chunk import CONTENT_FIELDS, INPUT, Chunk
from stagemesh.errors import MeshError
from stagemesh.media import Audio, Image
from stagemesh.v1.mesh_pb2 import GenerateRequest
from stagemesh.v1.stage_pb2 import EncodedResponse
from stagemesh.wire import codec
from stagemesh.wire.values import Encoder
from stagemesh_coordinator.live.events import Usage
from stagemesh_coordinator.live.items import Item, new_id, seconds_of
from stagemesh_coordinator.live.settings import Detection, Reply, Settings
from stagemesh_coordinator.live.stages import Outcome, Said
from stagemesh_coordinator.mesh.callers import caller_id
from stagemesh_coordinator.mesh.served import ServedPipeline
from stagemesh_coordinator.mesh.voice_choice import cloning_params
from stagemesh_coordinator.replicas.membership import Affinity
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.choices import Choices, counting_stage
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.exchange import Exchange
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.gateway import Caller, Gateway, TextTaker
from stagemesh_coordinator.tasks.generation import generation_params
from stagemesh_coordinator.tasks.message import Message, kind_of
from stagemesh_coordinator.tasks.options import (
    TRANSCRIPTION_HINTS,
    Params,
    declarer,
    stage_params,
    with_files,
)
from stagemesh_coordinator.tasks.roles import Roles, cannot
from stagemesh_coordinator.tasks.sound import mono
from stagemesh_coordinator.tasks.voices import own_voice

DETECTOR = "detect: {uses: detector, devices: cpu, output: data, standalone: true}"
# For a model that hears, in a pipeline with no transcriber.
_TRANSCRIBE = "Transcribe the audio into text. Write nothing else."
_TOKENS_A_SECOND = 12


class MeshStages:
    def __init__(self, gateway: Gateway, served: ServedPipeline, traceparent: str) -> None:
        self._gateway, self._served, self._traceparent = gateway, served, traceparent
        self._roles = roles = Roles(served.membership)
        self._affinity: Affinity = {}
        self._name, self._numbers = new_id("live"), itertools.count(1)
        self._client = caller_id(self._name)
        self._transcriber = roles.find("transcribe")
        self._chats = bool(roles.find("chat"))
        if not self._chats and (roles.may_yet("chat") or not self._transcriber):
            roles.require("chat")  # for its error
        exchange = Exchange(roles, spoken=False) if self._chats else None
        self._message_parts = (exchange.kinds if exchange else None) or set()
        self.hears = exchange is not None and exchange.hearing is None
        self.hears_earlier_turns = "audio" in self._message_parts

    def defaults(self, answers: bool) -> Settings:
        if not (answers and self._chats):
            return Settings(reply=None)
        outputs = {stage.output for stage in self._served.pipeline.graph_stages.values()}
        reply = Reply(spoken="audio" in outputs or bool(self._roles.find("speak")))
        # Without a transcriber the words would cost a second answer, so they have to be asked for.
        return Settings(reply, transcription={} if self._transcriber else None)

    def check(self, settings: Settings) -> None:
        if settings.reply:
            self._exchange(settings.reply)
        if self._transcriber:
            self._transcriber_params(settings.transcriber_fields)
        elif settings.reply is None and not self._takes("audio"):
            raise cannot(f"the pipeline '{self._served.name}' cannot", "transcribe")

    async def check_voice(self, reply: Reply) -> None:
        declared, store = self._served.declared, self._gateway.service.voices
        if cloners := [name for name in self._served.pipeline.stages if declared[name].clones]:
            exchange, params = self._exchange(reply)
            params = await gently(lambda: with_files(params, declared), params)
            try:
                for stage in (each for each in cloners if each in exchange.role.params):
                    await cloning_params(params.get(stage, {}), declared[stage], store)
            except MeshError as error:
                raise ApiError.of(error) from None

    def check_item(self, item: Item) -> None:
        for at, part in enumerate(item.parts):
            kind, param = kind_of(part), f"item.content[{at}]"
            if kind != "text" and item.kind != "user":
                raise unsupported(param, f"only the user's messages may have {kind}")
            if isinstance(part, Audio) and part.pcm and not (part.sample_rate and part.channels):
                raise ApiError(f"'{param}' is PCM with no sample rate", param)
            if kind != "text" and not self._takes(kind):
                raise unsupported(param, f"the pipeline '{self._served.name}' takes no {kind}")

    async def detect(
        self, detection: Detection, sound: AsyncIterator[Audio], report: Callable[[str, int], None]
    ) -> None:
        stage, model = self._detector(), self._served.name
        request = GenerateRequest(request_id=self._id(), entry=stage, outputs=[stage], model=model)
        declared = self._roles.params_between(stage, stage)[stage]
        params = {name: value for name, value in detection.params.items() if name in declared}
        Encoder().fields(params, request.params[stage].fields)

        async def feed() -> None:
            try:
                async for audio in sound:
                    call.put_input(codec.encode(Chunk(audio=audio)))
                    await call.wait_for_credit()
                call.end_input()
            except MeshError as error:
                call.finish(error)

        def move_if_draining() -> None:
            """Between turns nothing is lost by starting again, and the replica can go."""
            if call.route[stage].state == "draining" and self._served.membership.is_ready(stage):
                raise ApiError(f"stage '{stage}': the replica is draining", status=503)

        async def read(response: EncodedResponse) -> None:
            for data in (codec.load(payload).data for payload in response.chunks):
                event, ms = data.get("event"), data.get("ms")
                if isinstance(event, str) and type(ms) is int:
                    report(event, ms)
                    if event == "quiet":
                        move_if_draining()
                elif data:
                    raise ApiError(f"stage '{stage}' must give an `event` and its `ms`", status=500)

        try:
            # The affinity marks it as a session's, which a drain does not refuse.
            with self._gateway.service.admitted(
                request, self._traceparent, None, self._client, {}
            ) as call:
                feeding = asyncio.create_task(feed())
                try:
                    await call.replies.deliver(read)
                finally:
                    feeding.cancel()
        except MeshError as error:
            raise ApiError.of(error) from None

    async def transcribe(self, audio: Audio, fields: Mapping[str, Any]) -> str:
        texts: list[str] = []

        async def keep(chunks: list[Chunk]) -> None:
            texts.extend(chunk.text for chunk in chunks)

        # With an affinity of its own, since it may go to the stage that holds our prefix.
        caller = replace(self._caller(), affinity={})
        if role := self._transcriber:
            params = self._transcriber_params(fields)
            await caller.run([Chunk(audio=audio)], role.entry, [role.output], params, keep, True)
        else:
            exchange = Exchange(self._roles, spoken=False)
            most = math.ceil(_TOKENS_A_SECOND * (seconds_of(audio) + 2)) if audio.pcm else None
            wishes = {"temperature": 0.0, "max_tokens": most}.items()
            given = BodyFields(
                {name: each for name, each in wishes if declarer(exchange.role, name)}
            )
            params = stage_params(given, exchange.role, {})
            await exchange.run(
                caller, [Message("user", [audio, _to_transcribe(fields)], {})], params, keep, True
            )
        return "".join(texts)

    async def answer(
        self,
        messages: list[Message],
        reply: Reply,
        receive: Callable[[Said], Awaitable[None]],
        take_text: TextTaker,
    ) -> Outcome:
        exchange, params = self._exchange(reply)
        choices, speech_is_cut = Choices(params), False

        async def read(chunks: list[Chunk]) -> None:
            nonlocal speech_is_cut
            for chunk in chunks:
                if chunk.source == exchange.answerer:
                    piece = choices.add(chunk)
                    await receive(Said(piece.text, list(map(_call_item, piece.calls))))
                elif chunk.source == exchange.speaker:
                    speech_is_cut |= chunk.finish_reason == "length"
                    audio = chunk.audio and _mono(chunk.audio)
                    await receive(Said(audio=audio, audio_text=chunk.text))

        messages = _sendable(messages, exchange.kinds)
        summary, *_ = await exchange.run(
            self._caller(), messages, params, read, False, take_text=take_text
        )
        stage = counting_stage(summary, exchange.role)
        usage = Usage(stage.input_tokens, stage.output_tokens, stage.cached_tokens)
        return Outcome(usage, choices[0].reason == "length", stage.context_tokens, speech_is_cut)

    def _id(self) -> str:
        return f"{self._name}-{next(self._numbers)}"

    def _caller(self) -> Caller:
        caller = Caller(
            self._gateway, self._roles, True, self._id(), self._traceparent, self._client
        )
        return replace(caller, affinity=self._affinity)

    def _takes(self, kind: str) -> bool:
        edges = self._served.pipeline.edges_from(INPUT)
        in_messages = kind in self._message_parts
        return in_messages or any(kind in (edge.only or CONTENT_FIELDS) for edge in edges)

    def _detector(self) -> str:
        membership = self._served.membership
        names = [name for name, each in membership.pipeline.stages.items() if each.standalone]
        if found := next((name for name in names if self._roles.does(name, "detect")), None):
            return found
        why = f"the pipeline '{self._served.name}' has no detector; add the stage `{DETECTOR}`"
        for name in (each for each in names if each not in membership.declared):
            try:
                membership.pick(name)
            except MeshError as error:
                why = f"stage '{name}': {error.message}"
        message = f"turns cannot be detected: {why}. Or turn detection off, and commit each turn"
        raise ApiError(message, "turn_detection", 400, "no_detector")

    def _exchange(self, reply: Reply) -> tuple[Exchange, Params]:
        exchange = Exchange(self._roles, reply.spoken)
        fields = BodyFields(dict(reply.options))
        if reply.spoken:
            fields.rest |= own_voice(BodyFields({"voice": reply.voice}), self._roles, exchange.role)
            fields.rest |= {} if reply.speed == 1 else {"speed": reply.speed}
        params = generation_params(fields, exchange.role, {}, {"speed": 1})
        for stage in params:
            if self._roles.does(stage, "detect"):
                raise unsupported(f"params.{stage}", "set the detector through `turn_detection`")
        if Choices(params).are_several:
            raise unsupported("n", "a live answer has one choice")
        return exchange, params

    def _transcriber_params(self, fields: Mapping[str, Any]) -> Params:
        assert self._transcriber is not None
        return stage_params(BodyFields(dict(fields)), self._transcriber, TRANSCRIPTION_HINTS)


def _to_transcribe(fields: Mapping[str, Any]) -> str:
    """Pipecat and LiveKit name a language by default, so hints cannot be refused."""
    hints = {name: fields[name] for name in TRANSCRIPTION_HINTS if fields.get(name)}
    return f"{_TRANSCRIBE} Hints: {json.dumps(hints, ensure_ascii=False)}" if hints else _TRANSCRIBE


def _sendable(messages: list[Message], kinds: set[str] | None) -> list[Message]:
    """Less the media of earlier turns, where the stages take media only beside the question."""
    # A call of a tool does not end the turn.
    answers = [at for at, e in enumerate(messages) if e.role == "assistant" and not e.extra]
    for message in messages[: max(answers, default=0)]:
        message.parts = [
            part if not isinstance(part, Audio | Image) or kind_of(part) in (kinds or ()) else ""
            for part in message.parts
        ]
    return messages


def _call_item(call: dict[str, Any]) -> Item:
    function = call["function"]
    return Item("call", [function["arguments"]], call_id=call["id"], name=function["name"])


def _mono(audio: Audio) -> Audio:
    samples = mono(audio)
    return audio if audio.channels == 1 else Audio.from_samples(samples, audio.sample_rate)
