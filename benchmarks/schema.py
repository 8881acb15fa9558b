"""What a JSON schema costs: tokens/s with one, against the same load without.

    python -m benchmarks.schema [--shape llama-8b] [--model FOLDER] [--engine vllm]

Each client asks for its answers one after another. Under the schema, each is sampled to its end and
parsed. The other side then writes exactly as many tokens for each answer, from the same prompt. The
model is read directly, so no cost of the mesh or of the text waters the difference down.

With `--shape`, the weights are random and only the tokenizer is `--model`'s. Random weights would
stay inside one string, where masks are cheapest, so both sides get a bias on the closing quote that
makes strings a few tokens long. "Kept" is the geometric mean over rounds, with its 95% interval.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import math
import os
import random
import tempfile
import time
from contextlib import closing
from statistics import fmean, geometric_mean
from typing import Any

import torch
from benchmarks.decode_step import MODELS, PROMPT_TOKENS
from benchmarks.one_stage import kept
from transformers import AutoConfig

from stagemesh.params import resolve
from stagemesh_services.kit import Checkpoint, LanguageModel, Prompt
from stagemesh_services.kit.lark import Lark

TARGET = 0.9
STRING_TOKENS, MOST_TOKENS = 6, 400


def record(**fields: Any) -> dict[str, Any]:
    strict = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **strict}


TEXT = {"type": "string"}
ITEM = record(
    sku={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
    description=TEXT,
    quantity={"type": "integer", "minimum": 1, "maximum": 99},
    price={"type": "number", "minimum": 0, "maximum": 9999, "multipleOf": 0.01},
)
SCHEMA = record(
    customer=record(
        name={"type": "string", "maxLength": 60}, city=TEXT, is_new={"type": "boolean"}
    ),
    date={"type": "string", "format": "date"},
    status={"enum": ["pending", "shipped", "delivered", "cancelled"]},
    items={"type": "array", "items": ITEM, "minItems": 1, "maxItems": 4},
    note={"anyOf": [TEXT, {"type": "null"}]},
)


class Asker:
    """A request, as much as a `LanguageModel` reads of one."""

    id = ""

    def __init__(self, **params: Any) -> None:
        self.params = resolve(LanguageModel.params, params)

    def kept(self, key: Any, make: Any) -> Any:
        self.state = make()
        return self.state


class Load:
    def __init__(self, model: LanguageModel, tokenizer: Any, is_random: bool) -> None:
        self._model, self._tokenizer, lark = model, tokenizer, Lark({})
        self.grammar = lark.grammar(lark.json(SCHEMA))
        self._params: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
        if is_random:
            quote = tokenizer.convert_tokens_to_ids('"')
            self._params["logit_bias"] = {str(quote): math.log(len(tokenizer) / STRING_TOKENS)}
        # By seed.
        self.lengths: dict[int, int] = {}
        self.cut = 0

    async def rate(self, seeds: list[range], has_schema: bool) -> float:
        """Each client has a range of seeds."""

        async def client(own: range) -> list[tuple[int, list[int], str]]:
            return [(seed, *await self._answer(seed, has_schema)) for seed in own]

        start = time.perf_counter()
        answers = [each for own in await asyncio.gather(*map(client, seeds)) for each in own]
        seconds = time.perf_counter() - start
        for seed, ids, reason in answers:
            if len(ids) != self.lengths.setdefault(seed, len(ids)):
                raise AssertionError("the two sides wrote different numbers of tokens")
            if has_schema and reason == "length":
                self.cut += 1
            elif (
                has_schema and [*json.loads(self._tokenizer.decode(ids[:-1]))] != SCHEMA["required"]
            ):
                raise AssertionError("an answer does not follow the schema")
        return sum(len(ids) for _, ids, _ in answers) / seconds

    async def _answer(self, seed: int, has_schema: bool) -> tuple[list[int], str]:
        # The sides' prompts differ in one word, or the second would find them in a prefix cache.
        words = random.Random(seed).choices(range(1000, 30000), k=PROMPT_TOKENS - 1)
        most = MOST_TOKENS if has_schema else self.lengths[seed]
        asker = Asker(**self._params, seed=seed, max_tokens=most, ignore_eos=not has_schema)
        prompt, grammar = Prompt([1000 + has_schema, *words]), self.grammar * has_schema
        chunks = [chunk async for chunk in self._model.generate(asker, prompt, grammar=grammar)]
        asker.state.close()
        return [token for chunk in chunks for token in chunk.token_ids], chunks[-1].finish_reason


async def compare(load: Load, options: argparse.Namespace) -> None:
    print("| Clients | Tokens an answer | Free tokens/s | Schema tokens/s | Kept | Target |")
    print("|---|---|---|---|---|---|")
    for clients in options.clients:
        free, held, each = [], [], options.answers
        load.lengths.clear()
        for _ in range(options.rounds + 1):
            first = random.getrandbits(48)
            seeds = [range(first + n * each, first + (n + 1) * each) for n in range(clients)]
            held.append(await load.rate(seeds, has_schema=True))
            free.append(await load.rate(seeds, has_schema=False))
        ratio, low, high = kept(free[1:], held[1:])  # The first round warms up.
        print(
            f"| {clients} | {fmean(load.lengths.values()):.0f} | {geometric_mean(free[1:]):.1f} "
            f"| {geometric_mean(held[1:]):.1f} | {ratio:.1%} ({low:.1%} to {high:.1%}), "
            f"cold {held[0] / geometric_mean(free[1:]):.1%} "
            f"| {'met' if ratio > TARGET else 'MISSED'} |",
            flush=True,
        )
    print(f"\n{load.cut} answers were cut at {MOST_TOKENS} tokens; all the others parsed")


def write_shape(folder: str, shape: str, tokenizer: Any) -> str:
    settings = MODELS[shape] | {"vocab_size": max(len(tokenizer), MODELS[shape]["vocab_size"])}
    config = AutoConfig.for_model(**settings, eos_token_id=tokenizer.eos_token_id)
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=MODELS, help="random weights of this size")
    parser.add_argument("--engine", choices=("torch", "vllm"), default="torch")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--answers", type=int, default=2, help="for each client in a round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("an interval takes at least two rounds")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    given = {"engine": options.engine, "max_batch_size": max(options.clients)}
    given |= {"context_length": 512, "load_format": "dummy" if options.shape else None}
    args, tokenizer = resolve(LanguageModel.args, given), Checkpoint(options.model).tokenizer
    name = torch.cuda.get_device_name() + ", " if device == "cuda" else ""
    print(f"{options.shape or options.model} on {options.engine}, {name}{os.cpu_count()} CPU cores")
    with tempfile.TemporaryDirectory() as folder:
        source = write_shape(folder, options.shape, tokenizer) if options.shape else options.model
        with closing(LanguageModel(Checkpoint(source, device, args), args)) as model:
            load, times = Load(model, tokenizer, bool(options.shape)), [time.perf_counter()]
            for grammar in ('start: "a"', load.grammar):
                model.check_grammar(grammar, "")
                times.append(time.perf_counter())
            print(
                f"{len(tokenizer)} tokens: the first grammar took {times[1] - times[0]:.2f} "
                f"s, and then the schema {times[2] - times[1]:.2f} s\n"
            )
            asyncio.run(compare(load, options))


if __name__ == "__main__":
    main()
