"""Gets a conversation its next answer, by whichever stages that takes."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Collection
from dataclasses import replace

from stagemesh.chunk import Chunk, has_media
from stagemesh.media import Audio, kind_of
from stagemesh.v1.mesh_pb2 import Summary
from stagemesh_coordinator.mesh.voice_choice import VOICE_PARAMS
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.errors import unsupported
from stagemesh_coordinator.tasks.gateway import Caller, Receiver, TextTaker
from stagemesh_coordinator.tasks.json_limits import check_json, one_document
from stagemesh_coordinator.tasks.message import Message
from stagemesh_coordinator.tasks.options import Params
from stagemesh_coordinator.tasks.roles import Roles, TaskRole


class Exchange:
    def __init__(self, roles: Roles, spoken: bool) -> None:
        self.role = roles.require("chat")
        self.answerer = self.role.output
        self.kinds = roles.message_parts(self.answerer)
        # An answerer that reads recordings, or also transcribes, hears for itself.
        hearing = None if "audio" in (self.kinds or ()) else roles.find("transcribe")
        self.hearing = hearing if hearing and roles.only_transcribes(hearing.entry) else None
        self._hears_on_the_way = bool(
            self.hearing and self.answerer in roles.onward(self.hearing.entry)
        )
        self.speaker: str | None = None
        self._reading: TaskRole | None = None
        if spoken:
            self._find_speaker(roles)

    def _find_speaker(self, roles: Roles) -> None:
        chatting = next((n for n in self.role.params if roles.does(n, "chat")), self.answerer)
        # A stage that does both would take a wish for audio as one to read the question aloud.
        if not roles.does(chatting, "speak"):
            self.speaker = roles.output_after(chatting, "audio")
        if self.speaker:
            more = roles.params_between(chatting, self.speaker)
        elif reading := roles.find("speak"):
            self._reading, self.speaker, more = reading, reading.output, reading.params
        else:
            raise unsupported("modalities", f"no stage speaks the answer of '{self.answerer}'")
        self.role = replace(self.role, params=self.role.params | more)

    async def run(
        self,
        caller: Caller,
        messages: list[Message],
        params: Params,
        receive: Receiver,
        holds: bool,
        with_transcript: bool = False,
        take_text: TextTaker | None = None,
    ) -> list[Summary]:
        """The summary of the answer, and then that of reading it aloud if that came after."""
        await self._transcribe(caller, messages, params)
        inputs = await gently(lambda: as_inputs(messages, self.kinds), messages)
        outputs = [self.answerer]
        if with_transcript and self.hearing and self._hears_on_the_way:
            outputs.append(self.hearing.output)
        if self._reading is None:
            outputs += [self.speaker] if self.speaker else []
            return [await caller.run(inputs, "", outputs, params, receive, holds, take_text)]
        said: list[str] = []

        async def keep(chunks: list[Chunk]) -> None:
            said.extend(chunk.text for chunk in chunks if chunk.source == self.answerer)
            await receive(chunks)

        def keep_text(text: str) -> bool:
            if is_taken := take_text is not None and take_text(text):
                said.append(text)
            return is_taken

        summaries = [await caller.run(inputs, "", outputs, params, keep, True, keep_text)]
        if (text := "".join(said)).strip():
            # The answer's max_tokens, say, is not meant for its speech. Its seed and voice are.
            given = params.get(self.answerer, {})
            kept = {name: given[name] for name in ("seed", *VOICE_PARAMS) if name in given}
            params = {name: each for name, each in params.items() if name != self.answerer}
            if kept and self.answerer in self._reading.params:
                params[self.answerer] = kept
            entry, outputs = self._reading.entry, [self._reading.output]
            summaries.append(
                await caller.run([Chunk(text=text)], entry, outputs, params, receive, holds)
            )
        return summaries

    async def _transcribe(self, caller: Caller, messages: list[Message], params: Params) -> None:
        """Puts words in the place of each recording that the graph could not put in its place."""
        if (role := self.hearing) is None:
            return
        for message in messages:
            if message is messages[-1] and len(message.parts) == 1 and self._hears_on_the_way:
                break
            for at, part in enumerate(message.parts):
                if isinstance(part, Audio):
                    message.parts[at] = await _words(caller, role, part, params)


async def _words(caller: Caller, role: TaskRole, audio: Audio, params: Params) -> str:
    params = {name: each for name, each in params.items() if name in role.params}
    digest = await asyncio.to_thread(hashlib.sha256, audio.file or audio.pcm)
    digest.update(ascii((caller.roles.pipeline.name, audio.sample_rate, params)).encode())
    key = "heard:" + digest.hexdigest()
    if (known := caller.gateway.memory.get(key)) is not None:
        return known
    heard: list[str] = []

    async def keep(chunks: list[Chunk]) -> None:
        heard.extend(chunk.text for chunk in chunks)

    await caller.run([Chunk(audio=audio)], role.entry, [role.output], params, keep, True)
    caller.gateway.memory.put(key, "".join(heard))
    return "".join(heard)


def as_inputs(messages: list[Message], kinds: Collection[str] | None = None) -> list[Chunk]:
    """Media of these `kinds` stay in their messages. The others go as chunks of their own.

    Those of earlier turns cannot. They are refused, or left out if no stage names any `kinds`.
    A video is never left out.
    """
    _check_arguments(messages)
    answers = [
        at
        for at, each in enumerate(messages)
        if each.role == "assistant" and not each.extra.get("tool_calls")
    ]
    media = []
    for at, message in enumerate(messages):
        for index, part in enumerate(message.parts):
            if isinstance(part, str) or (kind := kind_of(part)) in (kinds or ()):
                continue
            if answers and at < answers[-1]:  # A stage would take the chunk as the question's.
                if kinds is None and kind != "video":
                    continue
                raise unsupported(
                    f"messages[{at}].content[{index}]",
                    f"this pipeline reads no {kind} from earlier turns; leave it out, or have the "
                    f"stages that get `messages` declare '{kind}' in their message_parts",
                )
            media.append(Chunk())
            setattr(media[-1], kind, part)
    sent, last = [each.sent(kinds or ()) for each in messages], messages[-1]
    if last.role in ("system", "assistant"):  # Alone, these would only set the context.
        sent.append({"role": "assistant", "content": "", "pending": True})
    # The question goes as text where it can, which the plainest stage understands.
    if last.role != "user" or last.extra or not any(last.parts) or has_media(sent[-1]["content"]):
        return [Chunk(messages=sent), *media]
    history = [Chunk(messages=sent[:-1])] if len(sent) > 1 else []
    return [*history, *media, *([Chunk(text=last.text)] if last.text else [])]


def _check_arguments(messages: list[Message]) -> None:
    """A stage parses them for its chat template."""
    with one_document():
        for message in messages:
            for call in message.extra.get("tool_calls", ()):
                function = call.get("function", call) if isinstance(call, dict) else None
                given = function.get("arguments") if isinstance(function, dict) else None
                if isinstance(given, str):
                    check_json(given, "the JSON in the arguments of tool calls")
