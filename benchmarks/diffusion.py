"""Pictures a second: several requests through the mesh, against diffusers' pipeline in a loop.

    python benchmarks/diffusion.py               # FLUX.2 klein 4B's size, on a GPU with 48 GB
    python benchmarks/diffusion.py --size tiny   # only shows that it works

Both sides draw the same random weights on the device, are warm, and end at the same PNG bytes,
which is checked. Their rounds alternate, and each goes first in turn. The exit status is 1 if the
bytes differ, or if the mesh is the slower at the real size.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import diffusers
import torch
import transformers

import stagemesh
from stagemesh_services.kit import encode_png
from stagemesh_services.models.diffusion.files import Files
from stagemesh_services.models.diffusion.loading import load_pipeline

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import tiny_diffusion

SUBJECTS = ("fox", "lighthouse", "violin", "glacier", "teapot", "tram", "orchid", "comet")
DUMMY = {"load_format": "dummy"}


def write_configs(folder: Path, size: str) -> None:
    """A checkpoint without its weights."""
    pipeline = tiny_diffusion.flux2_klein()
    if size == "klein-4b":
        qwen3_4b = transformers.Qwen3Config(
            hidden_size=2560,
            intermediate_size=9728,
            num_hidden_layers=36,
            num_attention_heads=32,
            num_key_value_heads=8,
            tie_word_embeddings=True,
        )
        with torch.device("meta"):
            pipeline.text_encoder = transformers.Qwen3ForCausalLM(qwen3_4b)
            pipeline.vae = diffusers.AutoencoderKLFlux2()
            pipeline.transformer = diffusers.Flux2Transformer2DModel(
                num_layers=5,
                num_single_layers=20,
                num_attention_heads=24,
                joint_attention_dim=3 * 2560,
                guidance_embeds=False,
            )
    pipeline.save_config(folder)
    pipeline.tokenizer.save_pretrained(folder / "tokenizer")
    pipeline.text_encoder.config.save_pretrained(folder / "text_encoder")
    for part in ("scheduler", "transformer", "vae"):
        getattr(pipeline, part).save_config(folder / part)


def in_a_loop(pipeline, prompts: list[str], settings: dict) -> list[bytes]:
    made = (
        pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **settings)
        for seed, prompt in enumerate(prompts)
    )
    return [encode_png(each.images[0]).data for each in made]


def together(client: stagemesh.Client, prompts: list[str], settings: dict) -> list[bytes]:
    def draw(seed: int, prompt: str) -> bytes:
        chunks = client.generate(prompt, params={"encode": settings | {"seed": seed}})
        (picture,) = (chunk.image.data for chunk in chunks if chunk.image)
        return picture

    with ThreadPoolExecutor(len(prompts)) as callers:
        return list(callers.map(draw, range(len(prompts)), prompts))


def compare(sides: dict, rounds: int) -> tuple[dict[str, list[float]], list[list[bytes]]]:
    """Each side's seconds in each round after a first, and what every run made."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    made = []
    for number in range(rounds + 1):
        for name in sorted(sides, reverse=number % 2 == 1):
            began = time.perf_counter()
            made.append(sides[name]())
            seconds[name].append(time.perf_counter() - began)
            print(f"round {number or 'to warm up'}: {name} {seconds[name][-1]:.2f} s", flush=True)
    return {name: each[1:] for name, each in seconds.items()}, made


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=("klein-4b", "tiny"), default="klein-4b")
    parser.add_argument("--requests", type=int, default=8, help="in each round")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    device, side = "cuda" if torch.cuda.is_available() else "cpu", 1024
    if args.size == "tiny":
        side = 64
    elif device == "cpu":
        parser.error("this size needs a GPU; try --size tiny")
    settings = {"width": side, "height": side, "num_inference_steps": args.steps}
    settings["guidance_scale"] = 1.0
    prompts = [f"A {SUBJECTS[at % len(SUBJECTS)]} at dawn." for at in range(args.requests)]

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        write_configs(Path(folder), args.size)
        overrides = [f"stages.{name}.args={DUMMY}" for name in ("encode", "denoise", "decode")]
        with ThreadPoolExecutor(1) as beside:  # while the workers start
            files = Files(folder, None)
            loading = beside.submit(load_pipeline, files, device, DUMMY, files.parts)
            client = stack.enter_context(stagemesh.launch(folder, overrides=overrides))
        pipeline = loading.result()
        sides = {
            "loop": lambda: in_a_loop(pipeline, prompts, settings),
            "mesh": lambda: together(client, prompts, settings),
        }
        seconds, made = compare(sides, args.rounds)

    ratios = [loop / mesh for loop, mesh in zip(seconds["loop"], seconds["mesh"], strict=True)]
    report = {
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        **{f"{name}_pictures_a_second": args.requests / median(s) for name, s in seconds.items()},
        "mesh_over_loop": median(ratios),
        "least_and_most": [min(ratios), max(ratios)],
        # Pictures that were all alike, such as black ones, would prove nothing.
        "same_bytes": all(each == made[0] for each in made) and len(set(made[0])) == len(prompts),
    }
    print(json.dumps(report, indent=2))
    return int(not report["same_bytes"] or (args.size != "tiny" and median(ratios) < 1))


if __name__ == "__main__":
    sys.exit(main())
