"""Qwen3-TTS on one GPU, with random weights at the 1.7B's size and default settings.

    python -m benchmarks.qwen3_tts [--rates N...] [--kind base] [--out FILE]

Requests come to /v1/audio/speech at random, whether or not the mesh keeps up. Each has a text of
its own, and plays its sound as that arrives. With `--kind base`, they share registered voices.
"""

from __future__ import annotations

import argparse
import base64
import gc
import io
import json
import random
import sys
import tempfile
import time
import wave
from pathlib import Path
from typing import Any

import aiohttp
import torch
import uvloop
from benchmarks import profiles
from examples.tiny_qwen3_tts import KINDS, WORDS, write_configs
from grpc import StatusCode

import stagemesh
from stagemesh_coordinator.cli.bench.callers import arrivals
from stagemesh_coordinator.cli.bench.figures import Figures, as_line, figures
from stagemesh_coordinator.cli.bench.listening import Answer, Window, sleep_until
from stagemesh_coordinator.cli.bench.questions import Speech

RECORDING = Path(__file__).parents[1] / "examples/question.wav"
RATE, FRAME_SAMPLES, TOKENS_A_SECOND = 24_000, 1920, 3.5
SECONDS, RECORDING_SECONDS, VOICES = (2, 8), (4, 12), 8
LEAST_REQUESTS = 60


class Callers:
    def __init__(self, session: aiohttp.ClientSession, args: argparse.Namespace) -> None:
        self.session, self.args, self.speech = session, args, Speech(RECORDING)
        self.chance = random.Random(0)

    def words(self, seconds: float) -> str:
        return " ".join(self.chance.choices(WORDS, k=round(seconds * TOKENS_A_SECOND))) + "."

    def recording(self) -> tuple[bytes, str]:
        seconds, file = self.chance.uniform(*RECORDING_SECONDS), io.BytesIO()
        audio = self.speech.cut(seconds, self.chance)
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, audio.sample_rate, 0, "NONE", ""))
            writer.writeframes(audio.pcm)
        return file.getvalue(), self.words(seconds)

    async def register(self) -> None:
        for number in range(VOICES):
            file, words = self.recording()
            form = aiohttp.FormData({"name": f"voice{number}", "ref_text": words})
            form.add_field("audio_sample", file, filename="voice.wav")
            (await self.session.post("/v1/audio/voices", data=form)).raise_for_status()

    def body(self, brings_recording: bool) -> dict[str, Any]:
        seconds = self.chance.uniform(*SECONDS)
        body = {"input": self.words(seconds), "response_format": "pcm", "ignore_eos": True}
        body["max_tokens"] = round(seconds * RATE / FRAME_SAMPLES) + 1  # The last makes no frame.
        if brings_recording:
            file, body["ref_text"] = self.recording()
            body["ref_audio"] = f"data:audio/wav;base64,{base64.b64encode(file).decode()}"
        elif self.args.kind == "base":
            body["voice"] = f"voice{self.chance.randrange(VOICES)}"
        elif self.args.kind == "voice_design":
            body["instructions"] = self.words(6)
        return body

    async def ask(self, body: dict[str, Any], answer: Answer) -> None:
        size = 0
        async with self.session.post("/v1/audio/speech", json=body) as response:
            if not response.ok:
                code = (
                    StatusCode.RESOURCE_EXHAUSTED if response.status == 429 else StatusCode.UNKNOWN
                )
                answer.error = stagemesh.MeshError(code, await response.text())
                return
            async for data in response.content.iter_any():
                size += len(data)
                answer.hear(stagemesh.Audio(pcm=data, sample_rate=RATE))
        assert size == 2 * FRAME_SAMPLES * (body["max_tokens"] - 1), "the sound is not whole"
        answer.end()

    async def level(self, rate: float, profiler: profiles.Profiler, is_new: bool) -> Figures:
        seconds, ramp = (
            max(self.args.seconds, self.args.requests / rate),
            self.args.ramp * (rate > 2),
        )
        begin = time.monotonic() + 0.05
        window = Window(begin + ramp, begin + ramp + seconds)
        async with window.running() as start:

            async def come() -> None:
                for at in arrivals(rate, ramp, seconds, self.chance):
                    window.answers.append(answer := Answer(begin + at))
                    body = self.body(is_new)
                    await sleep_until(answer.due)
                    start(self.ask(body, answer))

            start(come())
            await sleep_until(window.start)
            async with profiler.watch():
                await sleep_until(window.end)
            await window.settle(10)
        await sleep_until(time.monotonic() + 0.5)  # for the stages to drop what was cancelled
        return figures(window, rate) | {"profile": profiler.last()}


async def measure(http: str, args: argparse.Namespace) -> dict[str, Figures]:
    results, unlimited = {}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://{http}", connector=unlimited) as session:
        callers, profiler = Callers(session, args), profiles.Profiler(http)
        levels = [(f"{rate:g} a second", rate, False) for rate in args.rates]
        if args.kind == "base":
            await callers.register()
            levels.insert(0, ("2 a second, each with a new recording", 2, True))
        gc.freeze()  # Or a collection would walk all that torch has imported, while callers wait.
        for name, rate, is_new in levels:
            level = results[name] = await callers.level(rate, profiler, is_new)
            lines = [f"{name}: {as_line(level)}", *profiles.as_lines(level["profile"])]
            print(*lines, sep="\n  ", flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--rates", type=float, nargs="+", default=[1, 20, 40], help="requests a second")
    add("--kind", choices=KINDS, default=KINDS[0])
    add("--seconds", type=float, default=15, help="that a rate is measured for, at least")
    add("--requests", type=int, default=LEAST_REQUESTS, help="at each rate, at least")
    add("--ramp", type=float, default=5, help="seconds of load before the measurement")
    add("--tiny", action="store_true", help="a tiny model, to try this script")
    add("--set", action="append", default=[], help="overrides a pipeline key")
    add("--out", type=Path, metavar="FILE", help="gets the figures as JSON")
    args = parser.parse_args()
    overrides = [f"stages.{stage}.args.load_format=dummy" for stage in ("talker", "vocoder")]
    overrides += ["stages.vocoder.uses=benchmarks.ending_speech:EndingDecoder", *args.set]
    with tempfile.TemporaryDirectory() as name:
        folder, start = write_configs(Path(name), args.kind, not args.tiny), time.perf_counter()
        with stagemesh.launch(folder, overrides=overrides) as client:
            print(f"ready after {time.perf_counter() - start:.0f} s", flush=True)
            results = uvloop.run(measure(client.describe().http_address, args))
    if args.out:
        args.out.write_text(json.dumps(results, indent=1))
    print("on", torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU")
    return int(any(level["errors"] for level in results.values()))


if __name__ == "__main__":
    sys.exit(main())
