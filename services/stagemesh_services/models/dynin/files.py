"""Which checkpoint holds each codec, and the check that a checkpoint's weights are all there."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from stagemesh import Param, invalid
from stagemesh_services.kit import Checkpoint

_PUBLISHED = {
    "image_codec": "snu-aidas/magvitv2",
    "speech_codec": "snu-aidas/emova_speech_tokenizer_vllm",
}

Weights = dict[str, torch.Tensor]


def codec_args(name: str) -> dict[str, Param]:
    return {
        name: Param(str, None, "A folder or Hub id."),
        f"{name}_revision": Param(str, None, "A branch, tag or commit of the codec on the Hub."),
    }


def codec(
    name: str, model: str | None, device: str, args: Mapping[str, Any], dtype: str = "auto"
) -> Checkpoint:
    """The operator's choice, else the backbone's subfolder `name`, else the published codec."""
    beside = Path(model or "").expanduser() / name
    source = args.get(name) or (str(beside) if model and beside.is_dir() else _PUBLISHED[name])
    own = {"revision": args.get(f"{name}_revision"), "dtype": dtype}
    return Checkpoint(source, device, own, auto_dtype="float32")


def check_shapes(what: str, weights: Weights, expected: dict[str, tuple[int, ...]]) -> None:
    """A weight that is missing or left over would make a model that runs and is wrong."""
    if missing := sorted(expected.keys() - weights.keys()):
        raise invalid(f"{what} lacks {len(missing)} of its weights, such as {missing[0]}")
    if unknown := sorted(weights.keys() - expected.keys()):
        raise invalid(f"{what} has {len(unknown)} unknown weights, such as {unknown[0]}")
    for name, shape in expected.items():
        if (found := tuple(weights[name].shape)) != shape:
            raise invalid(f"{name} of {what} has the shape {list(found)}, not {list(shape)}")
