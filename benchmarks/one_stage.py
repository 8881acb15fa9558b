"""What the mesh costs: tokens/s of a one-stage mesh against its engine called directly.

    python benchmarks/one_stage.py

Both sides have the same weights, arguments and threads, are warm, and decode a fixed number of
tokens greedily from the same ids. The direct side of vLLM is a stock `AsyncLLM`. Only the mesh
turns its tokens into text.

A machine's speed can drift by more than the mesh costs, so there are many short rounds, each with
both sides back to back. "Kept" is the geometric mean of their ratios, with its 95% interval.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import math
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean, stdev
from typing import Any
from uuid import uuid4

import torch

import stagemesh
from stagemesh_services.engines.interface import Sampling
from stagemesh_services.engines.torch.engine import TorchEngine
from stagemesh_services.kit import Checkpoint

TARGET = 0.95
CONCURRENCY = (1, 8)
# Takes a prompt and a number of tokens, and returns how many came.
Answer = Callable[[list[int], int], Awaitable[int]]


@asynccontextmanager
async def direct_torch(model: str, device: str, args: dict[str, Any]) -> AsyncIterator[Answer]:
    async def answer(prompt: list[int], tokens: int) -> int:
        with closing(engine.session()) as session:
            return len([token async for token in session.generate(prompt, Sampling(tokens))])

    network = Checkpoint(model, device, args).load().to(device)
    with closing(TorchEngine(network, context_length=args["context_length"])) as engine:
        yield answer


@asynccontextmanager
async def direct_vllm(model: str, device: str, args: dict[str, Any]) -> AsyncIterator[Answer]:
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    async def answer(prompt: list[int], tokens: int) -> int:
        params = SamplingParams(
            max_tokens=tokens,
            temperature=0,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        outputs = llm.generate({"prompt_token_ids": prompt}, params, uuid4().hex)
        return sum([len(output.outputs[0].token_ids) async for output in outputs])

    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, disable_log_stats=True, **args))
    try:
        yield answer
    finally:
        llm.shutdown()


async def through_mesh(client: stagemesh.AsyncClient, prompt: list[int], tokens: int) -> int:
    params = {"max_tokens": tokens, "temperature": 0, "repetition_penalty": 1, "ignore_eos": True}
    chunks = client.generate(stagemesh.Chunk(token_ids=prompt), params={"chat": params})
    return sum([len(chunk.token_ids) async for chunk in chunks])


async def rate(answer: Answer, prompts: list[list[int]], tokens: int) -> float:
    started = time.perf_counter()
    counts = await asyncio.gather(*(answer(prompt, tokens) for prompt in prompts))
    seconds = time.perf_counter() - started
    if counts != [tokens] * len(prompts):
        raise RuntimeError(f"asked for {tokens} tokens each, got {counts}")
    return sum(counts) / seconds


def kept(direct: list[float], meshed: list[float]) -> tuple[float, float, float]:
    """The ratio, and the ends of its interval."""
    logs = [math.log(ours / theirs) for theirs, ours in zip(direct, meshed, strict=True)]
    mean, margin = fmean(logs), 2 * stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


async def compare(engine: str, options: argparse.Namespace, device: str) -> None:
    args: dict[str, Any] = {"dtype": "float32" if device == "cpu" else "bfloat16"}
    with ExitStack() as stack:
        if engine == "torch":
            args |= {"context_length": 2048}
        else:
            # Two engines share the device.
            args |= {"max_model_len": 2048, "gpu_memory_utilization": 0.3}
            if device == "cpu":
                sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
                import vllm_on_cpu

                stack.enter_context(vllm_on_cpu.environment())
                args |= vllm_on_cpu.ARGS
                args["kv_cache_memory_bytes"] = args.pop("kv_cache_mib") << 20
        overrides = [f"stages.chat.engine={engine}", f"stages.chat.args={json.dumps(args)}"]
        mesh = stack.enter_context(
            stagemesh.launch("chat", overrides=overrides, model=options.model)
        )
        start = direct_torch if engine == "torch" else direct_vllm
        encode = Checkpoint(options.model).tokenizer.encode
        async with (
            start(options.model, device, args) as direct,
            stagemesh.AsyncClient(mesh.address) as client,
        ):
            sides = [direct, partial(through_mesh, client)]
            for requests in CONCURRENCY:
                prompts = [
                    encode(f"Story {n}. Once upon a time there was") for n in range(requests)
                ]
                rates: list[list[float]] = [[], []]
                for round_ in range(options.rounds + 1):
                    for side in (0, 1) if round_ % 2 else (1, 0):
                        rates[side].append(await rate(sides[side], prompts, options.tokens))
                alone, meshed = (each[1:] for each in rates)  # The first round warms up.
                ratio, low, high = kept(alone, meshed)
                verdict = "met" if ratio >= TARGET else "MISSED"
                print(
                    f"| {engine} | {requests} | {geometric_mean(alone):.1f} "
                    f"| {geometric_mean(meshed):.1f} | {ratio:.1%} ({low:.1%} to {high:.1%}) "
                    f"| {verdict} |",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--engines", nargs="+", choices=("torch", "vllm"), default=["torch", "vllm"]
    )
    parser.add_argument("--tokens", type=int, default=16, help="in each answer")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("an interval takes at least two rounds")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Every process that computes then gets as many threads as this one.
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    name = torch.cuda.get_device_name() if device == "cuda" else f"{os.cpu_count()} CPU cores"
    print(f"{options.model} on {name}, {torch.get_num_threads()} threads\n")
    print(f"| Engine | Requests | Direct tokens/s | Mesh tokens/s | Kept | {TARGET:.0%} target |")
    print("|---|---|---|---|---|---|")
    for engine in options.engines:
        asyncio.run(compare(engine, options, device))


if __name__ == "__main__":
    main()
