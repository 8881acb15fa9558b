"""Finds and reads the three checkpoints. Only JSON and safetensors are ever opened."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from stagemesh import Param
from stagemesh.errors import invalid

DTYPE = Param(str, "auto", choices=("auto", "float32", "bfloat16", "float16"))
PUBLISHED = {
    "image_codec": "snu-aidas/magvitv2",
    "speech_codec": "snu-aidas/emova_speech_tokenizer_vllm",
}

Weights = dict[str, torch.Tensor]


def locate(checkpoint: str) -> Path:
    """A folder as it is, or a Hub repository's data without its code."""
    if (folder := Path(checkpoint).expanduser()).is_dir():
        return folder
    if checkpoint.startswith(("/", ".", "~")) or checkpoint.count("/") != 1:
        raise invalid(f"there is no folder {checkpoint}")
    return Path(snapshot_download(checkpoint, allow_patterns=["*.json", "*.safetensors"]))


def locate_codec(name: str, model: str | None, args: dict[str, Any]) -> Path:
    """The operator's choice, else the backbone's subfolder `name`, else the published codec."""
    if args[name]:
        return locate(args[name])
    if model and (Path(model).expanduser() / name).is_dir():
        return Path(model).expanduser() / name
    return locate(PUBLISHED[name])


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise invalid(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise invalid(f"{path} must hold a JSON object")
    return content


def read_weights(
    folder: Path, prefixes: tuple[str, ...], device: str, dtype: torch.dtype
) -> Weights:
    """The tensors whose names start with one of `prefixes`."""
    if (index := folder / "model.safetensors.index.json").is_file():
        paths = sorted({folder / name for name in read_json(index)["weight_map"].values()})
    else:
        paths = sorted(folder.glob("*.safetensors"))
    if not paths:
        raise invalid(f"{folder} has no .safetensors file; pickled weights are never loaded")
    weights = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 - it is not iterable
                    if name.startswith(prefixes):
                        weights[name] = file.get_tensor(name).to(device, dtype)
        except (OSError, SafetensorError) as error:
            raise invalid(f"cannot read {path}: {error}") from error
    return weights


def check_shapes(what: str, weights: Weights, expected: dict[str, tuple[int, ...]]) -> None:
    """A weight that is missing or left over would make a model that runs and is wrong."""
    if missing := sorted(expected.keys() - weights.keys()):
        raise invalid(f"{what} lacks {len(missing)} of its weights, such as {missing[0]}")
    if unknown := sorted(weights.keys() - expected.keys()):
        raise invalid(f"{what} has {len(unknown)} unknown weights, such as {unknown[0]}")
    for name, shape in expected.items():
        if (found := tuple(weights[name].shape)) != shape:
            raise invalid(f"{name} of {what} has the shape {list(found)}, not {list(shape)}")
