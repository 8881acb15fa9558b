"""The stage that finds turns."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, ClassVar

from threadpoolctl import threadpool_limits

from stagemesh import Audio, Chunk, Param, Request, invalid
from stagemesh_services import kit
from stagemesh_services.models.detector.endings import Ending
from stagemesh_services.models.detector.microphone import Microphone
from stagemesh_services.models.detector.silero import RATE, Silero, first_state
from stagemesh_services.models.detector.smart_turn import REPO, SmartTurn
from stagemesh_services.models.detector.ticks import TICK_SECONDS, Ticks
from stagemesh_services.models.detector.turns import Event, Turns

_FILE_WINDOW_SECONDS = 30


class Detector:
    """Says where speech starts, where it pauses and where a turn ends, as the sound arrives."""

    openai_tasks = ("detect",)
    args: ClassVar[dict[str, Param]] = {
        "smart_turn": Param(
            str, None, f"Smart Turn's .onnx file or its folder, instead of {REPO}."
        ),
    }
    params: ClassVar[dict[str, Param]] = {
        "threshold": Param(float, 0.5, "How sure it must be of speech.", minimum=0, maximum=1),
        "silence_ms": Param(int, 500, "The silence that ends a turn.", minimum=0),
        "semantic": Param(bool, False, "Whether a model judges if the speaker has finished."),
        "max_silence_ms": Param(
            int, 4000, "With `semantic`, the silence that ends an unfinished turn.", minimum=0
        ),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        # On matrices this small, more threads would only spin on the other stages' cores.
        threadpool_limits(1, "blas")
        self._ticks = Ticks(Silero(model))
        self._smart_turn = SmartTurn(args["smart_turn"])

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        microphone, state = Microphone(), first_state()
        turns, ending = Turns(request.params["threshold"]), Ending(request.params, self._smart_turn)
        stepped_at = 0.0
        async for audio in _pcm(request):
            for run in microphone.runs(audio):
                # A stream that comes straight back is behind, and has no time to wait for company.
                is_behind = time.monotonic() - stepped_at < TICK_SECONDS / 10
                chances = await self._ticks.chances(run, state, hurry=is_behind)
                stepped_at = time.monotonic()
                for step, chance in enumerate(chances):
                    ending.hear(run, step)
                    if event := turns.step(chance):
                        yield _chunk(event)
                    if turns.quiet_ms and await ending.is_due(turns):
                        yield _chunk(turns.end())
        for event in turns.close():
            yield _chunk(event)


async def _pcm(request: Request) -> AsyncIterator[Audio]:
    """The request's sound, with its files decoded."""
    async for chunk in request.inputs:
        if chunk.video is not None:
            raise invalid("this stage takes no video; send the file as audio", "video")
        if chunk.audio and chunk.audio.file:
            decoded = _decoded(chunk.audio)
            while audio := await asyncio.to_thread(next, decoded, None):
                yield audio
        elif chunk.audio:
            yield chunk.audio


def _decoded(file: Audio) -> Iterator[Audio]:
    windows = kit.Windows(RATE, _FILE_WINDOW_SECONDS)
    for samples in windows.feed(file):
        yield Audio.from_samples(samples, RATE)
    for samples in windows.flush():
        yield Audio.from_samples(samples, RATE)


def _chunk(event: Event) -> Chunk:
    return Chunk(data={"event": event[0], "ms": event[1]})
