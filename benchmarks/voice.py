"""Time to first audio: the voice pipeline against its models run one after another.

    python benchmarks/voice.py

Both sides use the same weights and dtype, decode greedily, are told the language, and are warm.
Their runs alternate. The script is timed on one thread and on every core, the faster counts, and
its clock stops at its first sentence of speech.
"""

from __future__ import annotations

import argparse
import os
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import soundfile
import soxr
import torch
from piper import PiperVoice
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

import stagemesh
from stagemesh.pipeline.load import load_pipeline
from stagemesh_services.media.sentences import Splitter
from stagemesh_services.models.piper import voice_files

QUESTION = Path(__file__).parents[1] / "examples" / "question.wav"
MAX_TOKENS = 256
TARGET = 4


@dataclass
class Run:
    first_audio: float
    total: float
    answer: str
    tokens: int
    gaps: list[float]


class Script:
    """What one would write without a mesh."""

    def __init__(self, dtype: str) -> None:
        stages = load_pipeline("voice", []).stages
        listen, think = stages["listen"].model, stages["think"].model
        self.processor = WhisperProcessor.from_pretrained(listen)
        self.listener = WhisperForConditionalGeneration.from_pretrained(listen, dtype=dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(think)
        self.thinker = AutoModelForCausalLM.from_pretrained(think, dtype=dtype)
        self.voice = PiperVoice.load(*voice_files(stages["speak"].model))

    def run(self, question: Path, threads: int) -> Run:
        torch.set_num_threads(threads)
        start = time.perf_counter()
        samples, rate = soundfile.read(question, dtype="float32", always_2d=True)
        samples = soxr.resample(samples.mean(axis=1), rate, 16000)
        mel = self.processor(samples, sampling_rate=16000, return_tensors="pt").input_features
        heard = self.listener.generate(mel.to(self.listener.dtype), language="en")
        text = self.processor.decode(heard[0], skip_special_tokens=True).strip()
        prompt = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = self.thinker.generate(**prompt, max_new_tokens=MAX_TOKENS, do_sample=False)
        ids = ids[0, prompt["input_ids"].shape[1] :]
        answer = self.tokenizer.decode(ids, skip_special_tokens=True)
        sounds = [
            (time.perf_counter() - start, len(sound.audio_float_array) / sound.sample_rate)
            for sound in self.voice.synthesize(answer)
        ]
        return Run(sounds[0][0], sounds[-1][0], answer, len(ids), underruns(sounds))


def run_mesh(client: stagemesh.Client, question: Path) -> Run:
    params = {"listen": {"language": "en"}, "think": {"temperature": 0, "max_tokens": MAX_TOKENS}}
    answer, tokens, sounds = "", 0, []
    start = time.perf_counter()
    inputs = stagemesh.Chunk(audio=stagemesh.Audio.from_file(question))
    for chunk in client.generate(inputs, params=params):
        if chunk.source == "think":
            answer, tokens = answer + chunk.text, tokens + len(chunk.token_ids)
        elif chunk.audio:
            seconds = len(chunk.audio.samples()) / chunk.audio.sample_rate
            sounds.append((time.perf_counter() - start, seconds))
    return Run(sounds[0][0], sounds[-1][0], answer, tokens, underruns(sounds))


def underruns(sounds: list[tuple[float, float]]) -> list[float]:
    """The silences of a player that starts at once, given each sound's arrival and length."""
    gaps, playing_until = [], sounds[0][0]
    for arrival, seconds in sounds:
        if arrival > playing_until:
            gaps.append(arrival - playing_until)
        playing_until = max(playing_until, arrival) + seconds
    return gaps


def report(name: str, runs: list[Run]) -> float:
    """Prints medians, and returns that of the time to first audio."""
    first = median(run.first_audio for run in runs)
    sentences = sum(1 for _ in Splitter().feed(runs[-1].answer + "\n"))
    print(
        f"{name:<20} first audio {first:5.2f} s   last {median(run.total for run in runs):5.2f} s"
        f"   {sentences} sentences, {runs[-1].tokens} tokens"
        f"   underruns {median(len(run.gaps) for run in runs):g}"
        f" ({median(sum(run.gaps) for run in runs):.2f} s)"
    )
    return first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--audio", type=Path, default=QUESTION)
    native = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default=native)
    args = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    script = Script(args.dtype)
    settings = ("devices=cpu", f"args.dtype={args.dtype}")
    overrides = [f"stages.{stage}.{each}" for stage in ("listen", "think") for each in settings]
    overrides.append("stages.think.args.enable_prefix_caching=false")  # Every run asks the same.
    mesh: list[Run] = []
    scripts: dict[int, list[Run]] = {threads: [] for threads in (1, cores)}
    with stagemesh.launch("voice", overrides=overrides) as client:
        run_mesh(client, args.audio)
        script.run(args.audio, cores)
        for _ in range(args.runs):
            mesh.append(run_mesh(client, args.audio))
            for threads, runs in scripts.items():
                runs.append(script.run(args.audio, threads))

    print(f"{cores} cores, {args.dtype}, medians of {args.runs}\nanswer: {mesh[-1].answer}")
    best = min(report(f"script, {threads} thread(s)", runs) for threads, runs in scripts.items())
    ratio = best / report("stagemesh", mesh)
    verdict = "met" if ratio >= TARGET else "MISSED"
    print(f"first audio is {ratio:.1f}x sooner (target {TARGET}x: {verdict})")


if __name__ == "__main__":
    main()
