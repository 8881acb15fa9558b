"""The size of a stage's weights, from the headers of those files that are on this machine."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from stagemesh.pipeline import builtins
from stagemesh.pipeline.checkpoint import CONFIG, MODEL_INDEX
from stagemesh.pipeline.load import model_location
from stagemesh.pipeline.spec import Pipeline, Stage

# What transformers and diffusers call their weights, and the variants that a stage falls back on.
_STEMS, _VARIANTS = ("model", "diffusion_pytorch_model"), ("", ".bf16", ".fp16")
_WEIGHTLESS = re.compile("Tokenizer|Processor|Extractor|Scheduler")
_LONGEST_HEADER = 100_000_000  # the format's own limit
# With any of these, vLLM holds something other than what the files do.
_RESHAPING = ("quantization", "cpu_offload_gb", "hf_overrides")


class Weights(NamedTuple):
    size: int
    # False where the stage may load only a part of them, unpack them, or load more besides.
    is_exact: bool


def weights_of(pipeline: Pipeline, stage: Stage) -> Weights | None:
    """None where they cannot be known. It never asks the Hub."""
    is_builtin = stage.uses in builtins.builtin("stages")
    prefixes = builtins.builtin("weights").get(stage.uses) if is_builtin else [""]
    reads_files = stage.args.get("load_format") in (None, "auto", "safetensors")
    if not prefixes or not reads_files or any(map(stage.args.get, _RESHAPING)):
        return None
    try:
        tensors = [
            (part + name, tensor)
            for part, folder in _parts(_folder(pipeline, stage), prefixes).items()
            for path in _files(folder)
            for name, tensor in _header(path).items()
        ]
        own = [tensor for name, tensor in tensors if name.startswith(tuple(prefixes))]
        floats = [each for each in own if each["dtype"] in ("F16", "BF16", "F32")]
        packed = sum(map(_stored, own)) - sum(map(_stored, floats))
        width = 4 if stage.args.get("dtype") == "float32" else 2
        size = packed + width * sum(math.prod(each["shape"]) for each in floats)
    except (ImportError, OSError, ValueError, LookupError, TypeError, AttributeError):
        return None  # The stage says what is wrong with its checkpoint.
    is_exact = is_builtin and not stage.plugin and packed < size / 100
    return Weights(size, is_exact) if size else None


def _folder(pipeline: Pipeline, stage: Stage) -> Path | None:
    model = model_location(pipeline, stage)
    if not model or Path(model).is_dir():
        return Path(model) if model else None
    from huggingface_hub import try_to_load_from_cache  # A base install has none.

    revision = stage.revision or stage.args.get("revision")
    found = (
        try_to_load_from_cache(model, each, revision=revision) for each in (CONFIG, MODEL_INDEX)
    )
    return next((Path(each).parent for each in found if isinstance(each, str)), None)


def _parts(folder: Path | None, prefixes: Sequence[str]) -> dict[str, Path]:
    """The folders with the stage's weights, by what goes before the names of their tensors."""
    if folder is None or not (folder / MODEL_INDEX).is_file() or any(folder.glob("model.safet*")):
        return {"": folder} if folder else {}
    return {
        f"{name}/": folder / name
        for name, entry in json.loads((folder / MODEL_INDEX).read_bytes()).items()
        if name[0] != "_" and isinstance(entry, list) and entry and isinstance(entry[-1], str)
        if not _WEIGHTLESS.search(entry[-1])
        if any(prefix.partition("/")[0] in ("", name) for prefix in prefixes)
    }


def _files(folder: Path) -> list[Path]:
    """Never a bare listing, which would take half of a download for the whole."""
    for variant, stem in product(_VARIANTS, _STEMS):
        if (single := folder / f"{stem}{variant}.safetensors").is_file():
            return [single]
        if (index := folder / f"{stem}.safetensors.index{variant}.json").is_file():
            names = json.loads(index.read_bytes())["weight_map"].values()
            return [folder / name for name in set(names)]
    raise FileNotFoundError(folder)


def _header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _LONGEST_HEADER)))
    header.pop("__metadata__", None)
    return header


def _stored(tensor: dict[str, Any]) -> int:
    start, end = tensor["data_offsets"]
    return end - start
