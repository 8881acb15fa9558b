"""The reference for `stagemesh verify`: the whole pipeline, as diffusers loads and runs it."""

from __future__ import annotations

import inspect
from itertools import pairwise
from typing import Any

import diffusers
import torch

from stagemesh import Chunk
from stagemesh_services.kit import decode_image
from stagemesh_services.models.diffusion.families import QwenImage
from stagemesh_services.models.diffusion.files import Files
from stagemesh_services.models.diffusion.loading import dtype_of
from stagemesh_services.models.diffusion.results import result
from stagemesh_services.verify import Case, Reference


def run(case: Case, stage: str) -> dict[str, list[Chunk]]:
    chain = _chain(case, stage)
    params, spec = case.params[chain[0]], case.pipeline.stages[stage]
    is_direct = all(case.is_fed_by(b, a) for a, b in pairwise(["input", *chain]))
    is_plain = (
        "seed" in params and not params.get("mask") and not any(c.messages for c in case.inputs)
    )
    if not (is_direct and is_plain) or spec.args.get("load_format") == "dummy":
        return {}
    pipeline = _load(
        Files(case.model(stage), spec.revision or spec.args.get("revision")), case, chain
    )
    takes = inspect.signature(pipeline).parameters
    arguments = {name: params[name] for name in takes if params.get(name) is not None}
    arguments |= {"prompt": "".join(chunk.text for chunk in case.inputs), "output_type": "np"}
    if pictures := [decode_image(chunk.image) for chunk in case.inputs if chunk.image]:
        arguments["image"] = pictures if len(pictures) > 1 else pictures[0]
    if len(chain) > 1:
        if isinstance(pipeline, diffusers.QwenImagePipeline):
            arguments["max_sequence_length"] = QwenImage.tokens
        if (negative := params["negative_prompt"]) and "negative_prompt" not in takes:
            with torch.no_grad():
                arguments["negative_prompt_embeds"] = pipeline.encode_prompt(negative)[0]
    is_fast = len(chain) > 1 and pipeline.config.get("expand_timesteps")
    fps = params["fps"] or (24 if is_fast else 16)
    chunks = []
    for seed in range(params["seed"], params["seed"] + params["n"]):
        pixels = pipeline(**arguments, generator=torch.Generator().manual_seed(seed))[0][0]
        chunks.append(result(pixels, seed, fps if pixels.ndim == 4 else None))
    return {stage: chunks}


def _chain(case: Case, stage: str) -> list[str]:
    """This family's stages up to `stage`, in their order."""
    source = case.sources[stage][0]
    is_ours = source in case.sources and getattr(case.code(source), "reference", None) is REFERENCE
    return [*_chain(case, source), stage] if is_ours else [stage]


def _load(files: Files, case: Case, chain: list[str]) -> Any:
    device, dtypes, variants = case.devices[chain[-1]], {}, set()
    for part in files.parts:
        if (files.part(part) / "config.json").is_file():
            owner = (
                chain[-1] if part == "vae" else chain[0 if "encoder" in part else len(chain) // 2]
            )
            dtypes[part] = dtype_of(files, part, device, case.pipeline.stages[owner].args)
            variants.add(files.fetch_weights(part))
    variant = next(filter(None, variants), None)
    return diffusers.DiffusionPipeline.from_pretrained(
        files.folder, dtype=dtypes, variant=variant, use_safetensors=True, trust_remote_code=False
    ).to(device)


REFERENCE = Reference(
    "the whole pipeline in diffusers", run, inputs=lambda: [Chunk(text="A red fox in the snow.")]
)
