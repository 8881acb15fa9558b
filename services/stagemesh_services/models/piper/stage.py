"""The stage that speaks."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from stagemesh import Audio, Batcher, Chunk, Param, Request, invalid
from stagemesh_services.kit import Splitter
from stagemesh_services.models.piper.voice import DEFAULT_VOICE, VOICES_REPO, Voice, voice_files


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
        self._batcher: Batcher[tuple[Voice, str, float, bool], tuple[str, Audio | None]] = Batcher(
            lambda items: [Voice.speak(*item) for item in items], max_batch_size=1
        )

    async def warmup(self) -> None:
        for voice in self._models:
            await self._batcher((voice, "Ready.", 1.0, True))

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        voice, speed = self._voices[request.params["voice"]], request.params["speed"]
        unsent = ""  # Text that makes no sound goes out with the next that does.
        starts_line = True
        async for chunk in request.inputs:
            for piece in _pieces(chunk.text):
                while piece:
                    spoken, audio = await self._batcher((voice, piece, speed, starts_line))
                    unsent, piece = unsent + spoken, piece[len(spoken) :]
                    if written := spoken.rstrip(" \t"):
                        starts_line = written.endswith("\n")
                    if audio is not None:
                        yield Chunk(text=unsent, audio=audio)
                        unsent = ""
            if chunk.segment_end:
                yield Chunk(text=unsent, segment_end=True)
                unsent, starts_line = "", True
        if unsent:
            yield Chunk(text=unsent, segment_end=True)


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
