"""Whisper through a mesh, alone and 64 at once, against transformers' batched `generate`.

    python -m benchmarks.whisper [--tiny] [--profile]

The model has whisper-large-v3-turbo's size and random weights in bfloat16, of which a few are set
so that every question gets the same 20 tokens. Both sides' texts are checked. The mesh has default
settings, so it detects the language, times the words and judges the text. Each figure is a median.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import tempfile
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
import uvloop
from benchmarks import profiles, random_whisper
from benchmarks.random_whisper import RATE, questions

import stagemesh
from stagemesh_services.kit import Checkpoint
from stagemesh_services.models.whisper.network import Network
from stagemesh_services.models.whisper.phrases import find_phrases
from stagemesh_services.models.whisper.reading import Job

TOKENS = 20
# As measured on an H200, by a copy and by a large product in bfloat16.
BYTES_A_SECOND, FLOPS = 4.3e12, 790e12
CHANCE = np.random.default_rng(0)


def floor(config: Any, batch: int) -> float:
    """Seconds: the encoder's arithmetic, and the bytes that the decoder's steps must read."""
    width, states, depth = config.d_model, config.max_source_positions, config.decoder_layers
    layer = 24 * width**2 + 4 * states * width
    front = 6 * width * (2 * config.num_mel_bins + width)
    flops = states * (front + config.encoder_layers * layer + 4 * depth * width**2)
    read = 2 * width * (14 * depth * width + config.vocab_size + batch * 2 * depth * states)
    # One step tells the language, and one ends the text.
    return batch * flops / FLOPS + (TOKENS + 2) * read / BYTES_A_SECOND


def generate(model: Any, processor: Any, batch: int, text: str, **options: Any) -> list[float]:
    """Seconds with the feature extraction, and without."""
    sounds, start = questions(batch, CHANCE), time.perf_counter()
    features = processor(sounds, sampling_rate=RATE, return_tensors="pt").input_features
    features = features.to(model.device, model.dtype)
    extracted = time.perf_counter()
    ids = model.generate(features, task="transcribe", **options).tolist()
    end = time.perf_counter()
    check(processor.batch_decode(ids, skip_special_tokens=True), text)
    return [end - start, end - extracted]


def check(texts: list[str], text: str) -> None:
    if wrong := [each for each in texts if each.strip() != text]:
        raise RuntimeError(f"{len(wrong)} texts are not the {TOKENS} tokens, such as {wrong[0]!r}")


async def ask(client: stagemesh.AsyncClient, batch: int, text: str) -> float:
    async def one(audio: stagemesh.Audio) -> str:
        return "".join([each.text async for each in client.generate(stagemesh.Chunk(audio=audio))])

    sounds = [stagemesh.Audio.from_samples(each, RATE) for each in questions(batch, CHANCE)]
    start = time.perf_counter()
    texts = await asyncio.gather(*map(one, sounds))
    seconds = time.perf_counter() - start
    check(texts, text)
    return seconds


async def through_mesh(
    mesh: stagemesh.Client, rounds: dict[int, int], text: str, profile: bool
) -> dict[int, list[float]]:
    """For each batch, the seconds of every round. Nothing is sent ahead to warm the mesh."""
    found = {}
    async with stagemesh.AsyncClient(mesh.address) as client:
        profiler = profiles.Profiler((await client.describe()).http_address)
        for batch, count in rounds.items():
            found[batch] = [await ask(client, batch, text) for _ in range(count)]
            if profile:
                async with profiler.watch():
                    for _ in range(count // 2):
                        await ask(client, batch, text)
                print(f"{batch} at once:", *profiles.as_lines(profiler.last()), sep="\n  ")
    return found


async def kernels(read: Callable[[Job], Awaitable[Any]], batch: int) -> None:
    """Where the time goes in this process, without the mesh."""

    async def once() -> float:
        jobs = [Job(each, find_phrases(each)) for each in questions(batch, CHANCE)]
        start = time.perf_counter()
        await asyncio.gather(*map(read, jobs))
        return 1e3 * (time.perf_counter() - start)

    print(f"\n{batch} at once without the mesh: {min([await once(), await once()]):.1f} ms")
    if not torch.cuda.is_available():
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        await once()
    events = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
    print(f"{sum(each.device_time_total for each in events) / 1e3:8.2f} ms in kernels")
    for each in events[:16]:
        print(f"{each.device_time_total / 1e3:8.2f} ms {each.count:5} x {each.key[:100]}")


def report(config: Any, batch: int, ours: list[float], peers: dict[str, list[list[float]]]) -> None:
    least, mesh = 1e3 * floor(config, batch), 1e3 * median(ours)
    spread = f"first {1e3 * ours[0]:.1f}, {1e3 * min(ours):.1f} to {1e3 * max(ours):.1f}"
    print(f"| {batch} | the mesh | {mesh:.1f} ({spread}) | {least:.1f} | |")
    for name, runs in peers.items():
        for part, seconds in zip(("with", "without"), zip(*runs, strict=True), strict=True):
            theirs = 1e3 * median(seconds)
            cells = f"{theirs:.1f} | {least:.1f} | {theirs / mesh:.2f}"
            print(f"| {batch} | `generate`, {name}, {part} its features | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", action="store_true", help="a toy size, on the CPU")
    parser.add_argument("--profile", action="store_true", help="also say where the time goes")
    options = parser.parse_args()
    if not options.tiny and not torch.cuda.is_available():
        parser.error("the real size needs a GPU; try --tiny")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    size, device, dtype = random_whisper.TURBO, "cuda", "bfloat16"
    rounds = {1: 30, 64: 7}
    if options.tiny:
        size, device, dtype, rounds = random_whisper.TINY, "cpu", "float32", {1: 3, 12: 2}
    model, processor = random_whisper.make(size, getattr(torch, dtype), device)
    text = processor.tokenizer.decode(random_whisper.script(model, TOKENS)).strip()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        stage = f"{{uses: whisper, model: {folder}, args: {{dtype: {dtype}}}, output: text}}"
        with open(pipeline := f"{folder}/whisper.yaml", "w") as file:
            file.write(f"name: whisper\nstages:\n  listen: {stage}\n")
        with ThreadPoolExecutor(1) as thread:  # Nothing is timed until the mesh has loaded.
            launch = stagemesh.launch(pipeline, cpu=options.tiny)
            loading = thread.submit(stack.enter_context, launch)
            for batch in rounds:
                generate(model, processor, batch, text)
            if options.profile:
                network = Network(Checkpoint(folder, device, {"dtype": dtype}), None)
                stack.enter_context(closing(network))
            mesh = loading.result()
        gc.freeze()
        card = "CPU" if options.tiny else torch.cuda.get_device_name()
        print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}")
        ours = uvloop.run(through_mesh(mesh, rounds, text, options.profile))
        print("\n| At once | | Milliseconds | Floor | Times the mesh's |\n|---|---|---|---|---|")
        for batch in rounds:
            peers = {
                name: [generate(model, processor, batch, text, **told) for _ in range(3)]
                for name, told in (("detecting", {}), ("told the language", {"language": "en"}))
            }
            report(model.config, batch, ours[batch], peers)
        for batch in rounds if options.profile else ():
            uvloop.run(kernels(network.read, batch))


if __name__ == "__main__":
    main()
