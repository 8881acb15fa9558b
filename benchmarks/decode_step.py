"""python -m benchmarks.decode_step: the torch engine on a GPU, beside what the hardware allows.

The built-in `chat` pipeline serves random weights of a real size in bfloat16, with its default
settings, to one Python client. A step is the mean gap between a stream's tokens while all streams
decode. No prompt repeats, unless the case is about that. Each figure is the median of its runs.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from examples.tiny_qwen3_omni import make_tokenizer
from transformers import AutoConfig

import stagemesh
from stagemesh_services.engines.interface import Sampling
from stagemesh_services.engines.torch.engine import TorchEngine
from stagemesh_services.kit.checkpoint import random_model

_QWEN = {"vocab_size": 151_936, "num_attention_heads": 32, "head_dim": 128}
_QWEN |= {"max_position_embeddings": 40_960}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-8b": _QWEN
    | {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12_288}
    | {"num_hidden_layers": 36, "num_key_value_heads": 8},
    "qwen3-30b-a3b": _QWEN
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768}
    | {"num_hidden_layers": 48, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    # To try the benchmark on a CPU.
    "tiny": _QWEN
    | {"model_type": "qwen3", "hidden_size": 16, "intermediate_size": 16, "vocab_size": 4096}
    | {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16},
}
# What one H200 reaches in a copy and in a large product.
BYTES_A_SECOND, FLOPS = 4.3e12, 790e12
PROMPT, ANSWER = 64, 128

# Takes a prompt, the answer's length and a top_p (None is greedy). Gives when each token came.
Ask = Callable[[list[int], int, float | None], Awaitable[list[float]]]


def prompt_of(length: int) -> list[int]:
    return random.choices(range(3, 4000), k=length)


async def step(ask: Ask, batch: int, top_p: float | None = None, length: int = PROMPT) -> float:
    streams = await asyncio.gather(*(ask(prompt_of(length), ANSWER, top_p) for _ in range(batch)))
    first, last = max(each[0] for each in streams), min(each[-1] for each in streams)
    return (last - first) * batch / sum(first < at <= last for each in streams for at in each)


async def whole(ask: Ask, count: int, length: int, tokens: int) -> float:
    prompts, start = [prompt_of(length) for _ in range(count)], time.perf_counter()
    streams = await asyncio.gather(*(ask(prompt, tokens, None) for prompt in prompts))
    return max(each[-1] for each in streams) - start


async def after_a_prefix(ask: Ask) -> float:
    shared = prompt_of(4096)
    await ask(shared + prompt_of(16), 1, None)
    prompt, start = shared + prompt_of(16), time.perf_counter()
    return (await ask(prompt, 1, None))[0] - start


async def longest_gap(ask: Ask) -> float:
    stream, _ = await asyncio.gather(
        ask(prompt_of(PROMPT), 24, None), ask(prompt_of(8192), 1, None)
    )
    return max(b - a for a, b in pairwise(stream))


def floor(config: Any, rows: int, keys: int, sampled: int, pairs: int) -> float:
    """The seconds of a step that reads `keys` from the cache and attends over `pairs`.

    The products are bound by memory or by arithmetic, and so is attention. Rows choose their
    experts evenly.
    """
    width, layers = config.hidden_size, config.num_hidden_layers
    queries, shared = (
        n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    read = used = 3 * width * config.intermediate_size
    if experts := getattr(config, "num_experts", 0):
        one, top = 3 * width * config.moe_intermediate_size, config.num_experts_per_tok
        read, used = one * experts * (1 - (1 - top / experts) ** rows), one * top
    around, head = 2 * width * (queries + shared), width * config.vocab_size
    parts = [
        (layers * (around + read) + head, layers * (around + used) * rows + head * sampled),
        (layers * 2 * shared * keys, layers * 2 * queries * pairs),
    ]
    return sum(max(2 * size / BYTES_A_SECOND, 2 * work / FLOPS) for size, work in parts)


class Case(NamedTuple):
    name: str
    run: Callable[[Ask], Awaitable[float]]
    floor: float
    runs: int = 3
    # With these, the figure is tokens a second.
    tokens: int = 0


def cases(config: Any) -> list[Case]:
    def decoding(batch: int, context: int = PROMPT) -> float:
        keys = batch * (context + ANSWER // 2)
        return floor(config, batch, keys, batch, keys)

    def reading(length: int, cached: int = 0) -> float:
        return floor(config, length, cached + length, 1, length * (cached + length // 2))

    def first_token(length: int) -> Callable[[Ask], Awaitable[float]]:
        return partial(whole, count=1, length=length, tokens=1)

    few = [Case(f"a step at batch {n}", partial(step, batch=n), decoding(n)) for n in (1, 32)]
    if hasattr(config, "num_experts"):
        return few
    many, long = partial(whole, count=256, length=1024, tokens=ANSWER), 32_768
    least = 256 * reading(1024) + (ANSWER - 1) * decoding(256, 1024)
    return [
        *few,
        Case("a step at batch 256, with top-p", partial(step, batch=256, top_p=0.9), decoding(256)),
        Case("256 requests of 1,024 in and 128 out", many, least, 1, 256 * ANSWER),
        Case("first token after a shared prefix of 4,096", after_a_prefix, reading(16, 4096)),
        Case("first token of a prompt of 32,768", first_token(long), reading(long), 1),
        Case("a step after it", partial(step, batch=1, length=long), decoding(1, long), 1),
        Case("longest gap beside a prompt of 8,192", longest_gap, reading(1536, 6144)),
    ]


@asynccontextmanager
async def through_a_mesh(config: Any, overrides: list[str]) -> AsyncIterator[Ask]:
    async def ask(prompt: list[int], tokens: int, top_p: float | None) -> list[float]:
        params = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0.8 if top_p else 0}
        params |= {"top_p": top_p or 1, "top_k": 0}
        chunks = client.generate(stagemesh.Chunk(token_ids=prompt), params={"chat": params})
        times = [time.perf_counter() async for chunk in chunks if chunk.token_ids]
        if len(times) != tokens:
            raise RuntimeError(f"asked for {tokens} tokens, got {len(times)}")
        return times

    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        make_tokenizer(config.vocab_size).save_pretrained(folder)
        own = ["stages.chat.engine=torch", "stages.chat.args.load_format=dummy"]
        with stagemesh.launch("chat", overrides=own + overrides, model=folder) as mesh:
            async with stagemesh.AsyncClient(mesh.address) as client:
                yield ask


@asynccontextmanager
async def directly(config: Any) -> AsyncIterator[Ask]:
    async def ask(prompt: list[int], tokens: int, top_p: float | None) -> list[float]:
        sampling = Sampling(tokens, 0.8, top_p) if top_p else Sampling(tokens)
        with closing(engine.session()) as session:
            return [time.perf_counter() async for _ in session.generate(prompt, sampling)]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with closing(TorchEngine(random_model(config, config.dtype, device))) as engine:
        yield ask


async def print_kernels(case: Case, ask: Ask) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        await case.run(ask)
    totals: dict[str, list[int]] = {}
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            totals.setdefault(event.name(), []).append(event.duration_ns())
    print(f"  {sum(map(sum, totals.values())) / 1e6:.1f} ms of kernels in one run")
    for name, times in sorted(totals.items(), key=lambda each: -sum(each[1]))[:16]:
        each = f"{len(times):6} calls, median {statistics.median(times) / 1e3:7.1f} us"
        print(f"  {sum(times) / 1e6:8.1f} ms {each}  {name[:70]}")


async def measure(options: argparse.Namespace) -> None:
    config, start = (
        AutoConfig.for_model(**MODELS[options.model], dtype="bfloat16"),
        time.monotonic(),
    )
    async with directly(config) if options.direct else through_a_mesh(config, options.set) as ask:
        print(f"{options.model} is ready after {time.monotonic() - start:.0f} s", flush=True)
        gc.freeze()  # Or a collection would walk all that torch has imported, while tokens wait.
        for case in (each for each in cases(config) if options.only in each.name):
            seconds = statistics.median([await case.run(ask) for _ in range(case.runs)])
            figures = (
                f"{case.tokens / each:,.0f} tokens/s" if case.tokens else f"{1e3 * each:,.2f} ms"
                for each in (seconds, case.floor)
            )
            print(f"{case.name:44} {next(figures):>15}, floor {next(figures)}", flush=True)
            if options.direct and torch.cuda.is_available():
                await print_kernels(case, ask)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b")
    parser.add_argument("--only", default="", help="the cases with these words in their names")
    parser.add_argument("--set", action="append", default=[], help="overrides a pipeline key")
    parser.add_argument("--direct", action="store_true", help="no mesh; lists the kernels' times")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
