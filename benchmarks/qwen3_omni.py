"""Qwen3-Omni on one GPU, with random weights at real size and fixed output lengths.

    python -m benchmarks.qwen3_omni [--only mesh|generate] [--tiny] [--set KEY=VALUE]

The mesh runs first, and then transformers' `generate` on the same prompt, lengths, sampling and
dtype. Both are warm. Times are taken at the client; step times come from the workers' metrics.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
from examples.tiny_qwen3_omni import write_checkpoint
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoProcessor, Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration

import stagemesh
from stagemesh_services.kit.checkpoint import random_model

STAGES = ("thinker", "talker", "code2wav")
# The tokenizer reads a byte a token, so with the template this makes 64.
PROMPT = "Explain in a few short sentences why the sky looks blue."
TOKENS, FRAMES = 50, 150


@dataclass
class Run:
    first_text: float = 0
    first_audio: float = 0
    total: float = 0
    # The least sound that a player, started at the first chunk, had left when another came.
    margin: float = float("inf")
    underruns: int = 0


async def request(client: stagemesh.AsyncClient, tokens: int, frames: int) -> Run:
    params = {"thinker": {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}}
    if frames:
        params["talker"] = {"max_tokens": frames + 1, "ignore_eos": True}
    run, written, samples, start = Run(), 0, 0, time.perf_counter()
    playing_until = 0.0
    outputs = ["text", "audio"] if frames else ["text"]
    async for chunk in client.generate(PROMPT, params=params, outputs=outputs):
        now = time.perf_counter() - start
        written += len(chunk.token_ids)
        run.first_text = run.first_text or now
        if chunk.audio:
            if samples:
                run.margin = min(run.margin, playing_until - now)
                run.underruns += now > playing_until
            playing_until = max(playing_until, now) + len(chunk.audio.pcm) / 2 / 24_000
            run.first_audio = run.first_audio or now
            samples += len(chunk.audio.pcm) // 2
    run.total = time.perf_counter() - start
    assert (written, samples) == (tokens, max(0, 1920 * frames - 555)), (written, samples)
    return run


def steps(http_address: str) -> dict[tuple[str, str], float]:
    """Each stage's count and sum of step times so far."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    totals = {}
    for group in json.load(opener.open(f"http://{http_address}/targets")):
        if stage := group["labels"].get("stage"):
            text = opener.open(f"http://{group['targets'][0]}/metrics").read().decode()
            for family in text_string_to_metric_families(text):
                for sample in family.samples if family.name.endswith("step_seconds") else ():
                    totals[stage, sample.name.rpartition("_")[2]] = sample.value
    return totals


async def measure_mesh(address: str, http_address: str, repeats: int) -> float:
    cases = {
        "first request": (1, TOKENS, FRAMES, 1),
        "1 request": (1, TOKENS, FRAMES, repeats),
        "10 at once": (10, TOKENS, FRAMES, repeats),
        # What taking turns on the card costs: each model alone, then both busy all the time.
        "1, thinker alone": (1, FRAMES, 0, 1),
        "1, speech alone": (1, 2, FRAMES, 1),
        "1, both": (1, 2 * FRAMES, FRAMES, 1),
        "10, thinker alone": (10, FRAMES, 0, 1),
        "10, speech alone": (10, 2, FRAMES, 1),
        "10, both": (10, 2 * FRAMES, FRAMES, 1),
    }
    print("ms                 first text  first audio (worst)   whole  margin  underruns", end="")
    print("   mean step: thinker, talker, code2wav")
    whole = {}
    async with stagemesh.AsyncClient(address) as client:
        for name, (count, tokens, frames, rounds) in cases.items():
            before, runs = steps(http_address), []
            for _ in range(rounds):
                runs += await asyncio.gather(
                    *(request(client, tokens, frames) for _ in range(count))
                )
            spent = {key: value - before.get(key, 0) for key, value in steps(http_address).items()}
            means = (spent.get((s, "sum"), 0) / (spent.get((s, "count")) or 1) for s in STAGES)
            whole[name] = median(run.total for run in runs)
            audio = [1e3 * run.first_audio for run in runs]
            print(
                f"{name:18} {1e3 * median(run.first_text for run in runs):10.0f}"
                f" {median(audio):12.0f} {max(audio):7.0f} {1e3 * whole[name]:7.0f}"
                f" {1e3 * min(run.margin for run in runs):7.0f}"
                f" {sum(run.underruns for run in runs):10}  ",
                *(f"{1e3 * mean:7.1f}" for mean in means),
                flush=True,
            )
    return whole["1 request"]


def measure_generate(folder: Path, device: str) -> float:
    config = Qwen3OmniMoeConfig.from_pretrained(folder)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = random_model(config, dtype, device, Qwen3OmniMoeForConditionalGeneration)
    processor = AutoProcessor.from_pretrained(folder)
    messages = [{"role": "user", "content": PROMPT}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, return_tensors="pt").to(device)

    def run() -> float:
        start = time.perf_counter()
        ids, sound = model.generate(
            **inputs,
            thinker_do_sample=False,
            thinker_max_new_tokens=TOKENS,
            thinker_eos_token_id=None,
            talker_max_new_tokens=FRAMES + 1,
            talker_min_new_tokens=FRAMES + 1,
        )
        assert ids.shape[1] == inputs["input_ids"].shape[1] + TOKENS
        assert sound.cpu().numel() == 1920 * FRAMES - 555
        return time.perf_counter() - start

    # At full length, since some kernels are planned for each length that they meet.
    cold, warm = run(), run()
    print(f"transformers' generate: {1e3 * warm:.0f} ms, after {1e3 * cold:.0f} ms the first time")
    return warm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=("mesh", "generate"))
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try this script")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], help="overrides a pipeline key")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as name:
        folder = write_checkpoint(Path(name), full_size=not args.tiny)
        print(f"{TOKENS} tokens and {FRAMES} frames ({FRAMES * 0.08:.0f} s) a request", flush=True)
        if args.only != "generate":
            overrides = [f"stages.{stage}.args.load_format=dummy" for stage in STAGES]
            # Every request has the same prompt.
            overrides += [f"stages.{each}.args.enable_prefix_caching=false" for each in STAGES[:2]]
            overrides += args.set
            start = time.perf_counter()
            with stagemesh.launch(folder, overrides=overrides) as client:
                print(f"ready after {time.perf_counter() - start:.0f} s")
                addresses = client.address, client.describe().http_address
                ours = asyncio.run(measure_mesh(*addresses, args.repeats))
        if args.only != "mesh":
            theirs = measure_generate(folder, device)
    if args.only is None:
        print(f"a whole request: {theirs / ours:.1f} times faster")
    print("on", torch.cuda.get_device_name() if device == "cuda" else "the CPU")


if __name__ == "__main__":
    main()
