"""The time to the first token of a request that shares its system prompt with an earlier one.

    python benchmarks/prefix.py

The built-in `chat` pipeline runs on the CPU. Each run writes a new system prompt of 900 tokens,
and sends two requests with it, one after the other, that ask different questions.
"""

from __future__ import annotations

import argparse
import os
import random
import time
from statistics import median

from transformers import AutoTokenizer

import stagemesh
from stagemesh import Chunk
from stagemesh.pipeline.load import load_pipeline

SYSTEM_TOKENS = 900
TARGET = 5
GOODS = ("lamp", "kettle", "ladder", "blanket", "radio", "helmet", "basket", "mirror")
QUESTIONS = ("What does the cheapest kettle cost?", "Which shelf should I look on for a ladder?")


def system_prompt(tokenizer, seed: int) -> str:
    """A price list. It starts with its seed, so that it shares nothing with another."""
    draw, text = random.Random(seed), f"{seed} is the number of your shop. Answer from this list."
    while len(ids := tokenizer.encode(text, add_special_tokens=False)) < SYSTEM_TOKENS:
        good, shelf, price = draw.choice(GOODS), draw.randrange(99), draw.randrange(99)
        text += f" The {good} on shelf {shelf} costs {price} euros."
    return tokenizer.decode(ids[:SYSTEM_TOKENS])


def first_token(client: stagemesh.Client, system: str, question: str) -> tuple[float, int, int]:
    """Its seconds, the prompt's tokens, and how many of those were cached."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    params = {"chat": {"temperature": 0, "max_tokens": 4}}
    start = time.perf_counter()
    stream = client.generate(Chunk(messages=messages), params=params)
    times = [time.perf_counter() for chunk in stream if chunk.token_ids]
    (stage,) = stream.summary.stages
    return times[0] - start, stage.input_tokens, stage.cached_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], help="overrides a pipeline key")
    args = parser.parse_args()

    overrides = ["stages.chat.engine=torch", "stages.chat.devices=cpu", *args.set]
    model = load_pipeline("chat", overrides).stages["chat"].model
    tokenizer = AutoTokenizer.from_pretrained(model)
    with stagemesh.launch("chat", overrides=overrides) as client:
        first_token(client, "Be brief.", "Say hello.")  # so that the first run is warm too
        systems = [system_prompt(tokenizer, seed) for seed in range(args.runs)]
        runs = [[first_token(client, system, each) for each in QUESTIONS] for system in systems]

    print(f"{model}, {len(os.sched_getaffinity(0))} cores, medians of {args.runs}")
    medians = []
    for name, results in zip(("first", "second"), zip(*runs, strict=True), strict=True):
        seconds, tokens, cached = zip(*results, strict=True)
        medians.append(median(seconds))
        spread = f"({min(seconds) * 1000:.0f} to {max(seconds) * 1000:.0f})"
        hits = f"{median(cached):.0f} of {median(tokens):.0f} tokens cached"
        print(f"{name + ' request':<16}{medians[-1] * 1000:7.0f} ms  {spread}, {hits}")
    ratio = medians[0] / medians[1]
    print(f"{ratio:.1f}x sooner (target {TARGET}x: {'met' if ratio >= TARGET else 'MISSED'})")


if __name__ == "__main__":
    main()
