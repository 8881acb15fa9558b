"""The stage that speaks."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from stagemesh import Audio, Batcher, Chunk, Param, Request, Video, invalid, parts_of
from stagemesh_services.kit import Splitter
from stagemesh_services.models.piper.reading import lone_signs, speakable
from stagemesh_services.models.piper.voice import (
    DEFAULT_VOICE,
    VOICES_REPO,
    Read,
    Voice,
    voice_files,
)

_Speaker = Batcher[tuple[Voice, str, float, Read], tuple[str, Audio | None]]


class Piper:
    """Speaks each chunk of text as it arrives, one chunk of PCM for each sentence."""

    openai_tasks = ("speak",)
    args: ClassVar[dict[str, Param]] = {
        "revision": Param(str, None, f"A branch, tag or commit of {VOICES_REPO}."),
        "voices": Param(list, [], "More voices beside `model`, each a name or an .onnx file."),
    }
    params: ClassVar[dict[str, Param]] = {
        "speed": Param(float, 1.0, "How fast to speak; 1 is normal.", minimum=0.25, maximum=4),
        "voice": Param(str, None, "Which of the stage's voices speaks."),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        files = _files(model or DEFAULT_VOICE, args["voices"], args["revision"])
        self._models = [Voice.load(weights, config, device) for weights, config in files]
        speakers = [speaker for each in self._models for speaker in each.speakers()]
        self._voices = {voice.name: voice for voice in self._models + speakers}
        names = tuple(self._voices)
        voice = replace(self.params["voice"], default=names[0], choices=names)
        # Only the choices differ from the class's. Were this an assignment to `self.params`,
        # `stagemesh check` would take all of them as unknown until the voices are loaded.
        vars(self)["params"] = self.params | {"voice": voice}
        # A request queues one sentence at a time, so requests take turns.
        self._batcher: _Speaker = Batcher(
            lambda items: [Voice.speak(*item) for item in items], max_batch_size=1
        )

    async def warmup(self) -> None:
        for voice in self._models:
            await self._batcher((voice, "Ready.", 1.0, speakable))

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        voice, speed = self._voices[request.params["voice"]], request.params["speed"]
        turn = _Turn(self._batcher, voice, speed)
        async for chunk in request.inputs:
            parts = [chunk.video, *(part for each in chunk.messages for part in parts_of(each))]
            if any(isinstance(part, Video) for part in parts):
                raise invalid("this stage takes text; got video", "video")
            async for sound in turn.say(chunk.text):
                yield sound
            if chunk.segment_end:
                async for sound in turn.close():
                    yield sound
                turn = _Turn(self._batcher, voice, speed)
        if turn.unsent:
            async for sound in turn.close():
                yield sound


class _Turn:
    def __init__(self, batcher: _Speaker, voice: Voice, speed: float) -> None:
        self._batcher, self._voice, self._speed = batcher, voice, speed
        self.unsent = ""  # Text that makes no sound goes out with the next that does.
        self._starts_line = self._is_silent = True

    def say(self, text: str) -> AsyncIterator[Chunk]:
        return self._speak(
            text, lambda piece: speakable(piece, self._voice.locale, self._starts_line)
        )

    async def close(self) -> AsyncIterator[Chunk]:
        if self._is_silent:  # With no words to decorate, an emoji is the message.
            text, self.unsent = self.unsent, ""
            async for sound in self._speak(text, lone_signs):
                yield sound
        yield Chunk(text=self.unsent, segment_end=True)

    async def _speak(self, text: str, read: Read) -> AsyncIterator[Chunk]:
        for piece in _pieces(text):
            while piece:
                spoken, audio = await self._batcher((self._voice, piece, self._speed, read))
                self.unsent, piece = self.unsent + spoken, piece[len(spoken) :]
                if written := spoken.rstrip(" \t"):
                    self._starts_line = written.endswith("\n")
                if audio is not None:
                    yield Chunk(text=self.unsent, audio=audio)
                    self.unsent, self._is_silent = "", False


def _files(model: str, more: list[Any], revision: str | None) -> list[list[Path]]:
    """The weights and the config of each voice, with those of `model` first."""
    folder = Path(model).parent if model.endswith(".onnx") else Path()
    found: dict[str, list[Path]] = {}
    for at, each in enumerate([model, *more]):
        if not isinstance(each, str):
            raise invalid(f"`voices` lists names and .onnx files, got {each!r:.80}", "voices")
        if at and each.endswith(".onnx"):
            each = str(folder / Path(each).expanduser())
        files = voice_files(each, revision)
        name = files[0].stem
        if not found.setdefault(name, files)[1].samefile(files[1]):
            raise invalid(f"two voices are called '{name}'; rename one's files", "voices")
    return list(found.values())


def _pieces(text: str) -> Iterator[str]:
    splitter = Splitter()
    yield from splitter.feed(text)
    yield splitter.flush()
