"""Makes a diffusers pipeline that holds only some of its parts. A checkpoint's code never runs."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any

import accelerate  # noqa: F401 - without it, Wan fails to load with no word of the cause
import diffusers
import torch
import transformers

from stagemesh import invalid
from stagemesh_services.kit import Checkpoint
from stagemesh_services.models.diffusion.files import INDEX, Files

_PART_KINDS = (
    diffusers.ModelMixin,
    diffusers.SchedulerMixin,
    transformers.PreTrainedModel,
    transformers.PreTrainedTokenizerBase,
    transformers.ProcessorMixin,
    transformers.ImageProcessingMixin,
    transformers.AutoTokenizer,
    transformers.AutoProcessor,
)


def pipeline_class(files: Files) -> Any:
    name = files.index.get("_class_name")
    found = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not (isinstance(found, type) and issubclass(found, diffusers.DiffusionPipeline)):
        raise _unknown(files, f"diffusers {diffusers.__version__} has no pipeline {name!r:.80}")
    return found


def load_pipeline(
    files: Files, device: str, args: Mapping[str, Any], parts: Collection[str]
) -> Any:
    """Parts that are not among `parts` are None, except that a VAE is there without weights.

    A pipeline reads its scale from that.
    """
    kind, given = pipeline_class(files), dict[str, Any]()
    for name, parameter in inspect.signature(kind).parameters.items():
        if name in files.parts and name in parts:
            given[name] = _load(files, name, device, args)
        elif name in files.parts and name == "vae":
            with torch.device("meta"):
                given[name] = _class_of(files, name).from_config(files.json("vae/config.json"))
        elif name in files.parts or files.index.get(name) == [None, None]:
            given[name] = None
        elif name in files.index:
            given[name] = files.index[name]
        elif name in kind._optional_components:
            given[name] = None
        elif parameter.default is parameter.empty:
            raise invalid(f"the {INDEX} of {files.name} names no {name}")
    pipeline = kind(**given)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def dtype_of(files: Files, part: str, device: str, args: Mapping[str, Any]) -> torch.dtype:
    # diffusers' own default on a CPU, and what Wan's makers ask for its VAE.
    is_wide = device == "cpu" or files.parts[part][1] == "AutoencoderKLWan"
    auto = "float32" if is_wide else None
    return Checkpoint(str(files.folder), device, args, auto_dtype=auto).dtype


def _class_of(files: Files, part: str) -> Any:
    library, name = files.parts[part]
    # Some parts, such as a safety checker, live in the package of their pipeline.
    module = {"diffusers": diffusers, "transformers": transformers}.get(library)
    module = module or getattr(diffusers.pipelines, library, None)
    # Older checkpoints have the names that transformers had before its version 5.
    renamed = re.sub("FeatureExtractor$|ImageProcessorFast$", "ImageProcessor", name)
    for found in (getattr(module, each, None) for each in (renamed, name)):
        if isinstance(found, type) and issubclass(found, _PART_KINDS):
            return found
    raise _unknown(files, f"its {part} is {library}.{name}, unknown to diffusers and transformers")


def _unknown(files: Files, cause: str) -> Exception:
    return invalid(f"cannot serve {files.name}: {cause}, and code in a checkpoint is never run")


def _load(files: Files, part: str, device: str, args: Mapping[str, Any]) -> Any:
    kind, folder = _class_of(files, part), files.part(part)
    if issubclass(kind, diffusers.SchedulerMixin):
        return kind.from_pretrained(folder)
    if not issubclass(kind, torch.nn.Module):
        loaded = kind.from_pretrained(folder, trust_remote_code=False)
        tokenizer = getattr(loaded, "tokenizer", loaded)
        # Without its files, a tokenizer may load all the same, with nothing but control tokens.
        added = getattr(tokenizer, "added_tokens_decoder", None)
        if added is not None and len(tokenizer) <= len(added) + 1:
            raise invalid(f"{files.name} has no vocabulary in its folder {part}")
        return loaded
    dtype, config = dtype_of(files, part, device, args), files.json(f"{part}/config.json")
    if args["load_format"] == "dummy":
        if issubclass(kind, transformers.PreTrainedModel):
            return Checkpoint(str(folder), device, args).load(kind).to(dtype)
        return _random(kind, config, device, dtype)
    variant = files.fetch_weights(part)
    model, report = kind.from_pretrained(
        folder, dtype=dtype, variant=variant, use_safetensors=True, output_loading_info=True
    )
    # The libraries would draw them at random, or leave them empty.
    empty = {name for name, weight in model.state_dict().items() if weight.is_meta}
    if missing := sorted(empty.union(report["missing_keys"])):
        raise invalid(f"{files.name} lacks {len(missing)} weights, such as {part}/{missing[0]}")
    return model.to(device)


@torch.no_grad()
def _random(kind: Any, config: dict[str, Any], device: str, dtype: torch.dtype) -> Any:
    """One of diffusers' models, drawn on the device, and the same each time."""
    torch.manual_seed(0)
    with torch.device(device):
        model = kind.from_config(config)
    for weight in model.parameters():
        if weight.dim() > 1:  # diffusers leaves a few of them empty.
            weight.normal_(std=weight[0].numel() ** -0.5)
    torch.nn.Module.to(model, dtype)  # Its own `to` warns of layers that it would keep wide.
    torch.cuda.empty_cache()
    return model.eval()
