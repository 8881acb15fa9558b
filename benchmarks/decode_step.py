"""python -m benchmarks.decode_step: the torch engine's step on a GPU, beside transformers'.

Weights are random, in bfloat16. A step's time is the mean gap between the tokens that a reader
gets, so it includes scheduling, sampling and delivery. Each figure is the median of three runs.
"""

import argparse
import asyncio
import random
import statistics
import time
from contextlib import closing
from itertools import pairwise

import torch
from transformers import AutoConfig

from stagemesh_services.engines.interface import Sampling
from stagemesh_services.engines.torch.engine import TorchEngine
from stagemesh_services.kit.checkpoint import random_model

MODELS = {
    "llama-0.37b": {
        "model_type": "llama",
        "vocab_size": 32000,
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
    },
    "llama-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 152064,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
}
PROMPT_TOKENS, LONG_PROMPT_TOKENS, RUNS = 64, 8192, 3
GREEDY = Sampling(65)
SAMPLED = Sampling(65, temperature=0.9, top_k=50, top_p=0.9, repetition_penalty=1.05)
NUCLEUS = Sampling(65, temperature=0.9, top_p=0.9)


def build(name):
    config = AutoConfig.for_model(**MODELS[name], max_position_embeddings=16384)
    return random_model(config, torch.bfloat16, "cuda")


def prompt_of(length):
    return random.choices(range(3, 32000), k=length)


def report(what, run):
    seconds = statistics.median(run() for _ in range(RUNS))
    print(f"{what:58} {seconds * 1000:8.2f} ms", flush=True)
    return seconds


def mean_gap(times):
    return (times[-1] - times[0]) / (len(times) - 1)


async def arrivals(engine, length, sampling):
    with closing(engine.session()) as session:
        return [time.perf_counter() async for _ in session.generate(prompt_of(length), sampling)]


def step(engine, batch, sampling, length=PROMPT_TOKENS):
    async def main():
        return await asyncio.gather(*(arrivals(engine, length, sampling) for _ in range(batch)))

    streams = asyncio.run(main())
    # Only while all of them decode.
    first, last = max(each[0] for each in streams), min(each[-1] for each in streams)
    return mean_gap([at for at in streams[0] if first <= at <= last])


def first_token(engine, length):
    start = time.perf_counter()
    return asyncio.run(arrivals(engine, length, Sampling(1)))[0] - start


def longest_gap_beside_a_long_prompt(engine):
    async def main():
        stream = arrivals(engine, PROMPT_TOKENS, Sampling(24))
        return await asyncio.gather(stream, arrivals(engine, LONG_PROMPT_TOKENS, Sampling(1)))

    return max(b - a for a, b in pairwise(asyncio.run(main())[0]))


def measure_engine(engine):
    alone = report("step, batch 1", lambda: step(engine, 1, GREEDY))
    report("step, batch 1, top-k, top-p and a penalty", lambda: step(engine, 1, SAMPLED))
    report("step, batch 1, top-p alone", lambda: step(engine, 1, NUCLEUS))
    report("step, batch 1, 8192 in context", lambda: step(engine, 1, GREEDY, LONG_PROMPT_TOKENS))
    report("step, batch 10", lambda: step(engine, 10, GREEDY))
    report("step, batch 32", lambda: step(engine, 32, GREEDY))
    report("step, batch 32, top-k, top-p and a penalty", lambda: step(engine, 32, SAMPLED))
    for length in (PROMPT_TOKENS, 512):
        report(f"first token of a prompt of {length}", lambda n=length: first_token(engine, n))
    report("longest gap beside a prompt of 8192", lambda: longest_gap_beside_a_long_prompt(engine))
    return alone


def measure_transformers(model):
    class Clock(list):
        def put(self, tokens):
            self.append(time.perf_counter())

        def end(self):
            pass

    def run(tokens=17):
        ids, clock = torch.tensor([prompt_of(PROMPT_TOKENS)], device="cuda"), Clock()
        settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **settings)
        return mean_gap(clock[1:])  # the first entry is the prompt

    run()  # attention plans each new length once
    return report("transformers' generate, batch 1", run)


def print_profile(engine, batch, length, tokens):
    async def main():
        await asyncio.gather(*(arrivals(engine, length, Sampling(tokens)) for _ in range(batch)))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        asyncio.run(main())
    kernels = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
    total = sum(each.device_time_total for each in kernels) / tokens
    print(f"batch {batch}, prompts of {length}: {total:.0f} us of kernels a step")
    for each in kernels[:14]:
        calls, micros = each.count / tokens, each.device_time_total / tokens
        print(f"  {micros:8.0f} us {calls:6.1f} calls  {each.key[:90]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-0.37b")
    parser.add_argument("--profile", action="store_true", help="list the kernels' times")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.model}")
    model = build(args.model)
    theirs, start = measure_transformers(model), time.perf_counter()
    with closing(TorchEngine(model, kv_cache_mib=4096)) as engine:
        print(f"the engine started in {time.perf_counter() - start:.1f} s", flush=True)
        print(f"{theirs / measure_engine(engine):.1f} times faster at batch 1")
        for work in [(1, 1, 4), (10, 1, 4), (1, 512, 1)] if args.profile else ():
            print_profile(engine, *work)


if __name__ == "__main__":
    main()
