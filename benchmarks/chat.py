"""Tokens/s of 8 requests: `chat` on the torch engine against transformers' `generate` in turn.

    python benchmarks/chat.py

Both sides are on the CPU with the same weights and dtype, decode the same number of tokens
greedily, and are warm. Their runs alternate. `generate` is timed on one thread and on every core,
and the faster counts.
"""

from __future__ import annotations

import argparse
import os
import time
from functools import partial
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stagemesh
from stagemesh.pipeline.load import load_pipeline

TOPICS = ("tides", "bread", "chess", "volcanoes", "bees", "glass", "sleep", "maps")
PROMPTS = [f"Tell me about {topic}." for topic in TOPICS]
TARGET = 4


def in_turn(tokenizer, model, threads: int, tokens: int) -> list[list[int]]:
    torch.set_num_threads(threads)
    answers = []
    for text in PROMPTS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=tokens, do_sample=False, eos_token_id=None)
        answers.append(ids[0, prompt["input_ids"].shape[1] :].tolist())
    return answers


def together(client: stagemesh.Client, tokens: int) -> list[list[int]]:
    params = {"chat": {"temperature": 0, "max_tokens": tokens, "ignore_eos": True}}
    streams = [client.generate(text, params=params) for text in PROMPTS]
    return [[token for chunk in stream for token in chunk.token_ids] for stream in streams]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--model", default=load_pipeline("chat", []).stages["chat"].model)
    native = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default=native)
    args = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    settings = [f"model={args.model}", "engine=torch", "devices=cpu", f"args.dtype={args.dtype}"]
    settings.append("args.enable_prefix_caching=false")  # Every run has the same prompts.
    with stagemesh.launch("chat", overrides=[f"stages.chat.{each}" for each in settings]) as client:
        sides = {
            f"generate, {n} thread(s)": partial(in_turn, tokenizer, model, n) for n in (1, cores)
        }
        sides["stagemesh"] = partial(together, client)
        rates, answers = {name: [] for name in sides}, {}
        for side in sides.values():
            side(2)
        for _ in range(args.runs):
            for name, side in sides.items():
                start = time.perf_counter()
                answers[name] = side(args.tokens)
                rates[name].append(len(PROMPTS) * args.tokens / (time.perf_counter() - start))
                if {len(answer) for answer in answers[name]} != {args.tokens}:
                    raise AssertionError(f"{name} did not make {args.tokens} tokens an answer")

    print(f"{args.model}, {args.dtype}, {cores} cores, medians of {args.runs}")
    for name, values in rates.items():
        print(f"{name:<24}{median(values):7.1f} tokens/s  ({min(values):.1f} to {max(values):.1f})")
    ours = answers.pop("stagemesh")
    same = sum(a == b for a, b in zip(ours, answers.popitem()[1], strict=True))
    print(f"{same} of {len(PROMPTS)} answers are equal; 16-bit rounding can part them")
    ratio = median(rates.pop("stagemesh")) / max(map(median, rates.values()))
    print(f"{ratio:.1f}x the tokens/s (target {TARGET}x: {'met' if ratio >= TARGET else 'MISSED'})")


if __name__ == "__main__":
    main()
