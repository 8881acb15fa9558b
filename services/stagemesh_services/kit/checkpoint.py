"""Loads checkpoints with transformers, from a folder or the Hub, and never runs their code."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)

from stagemesh.errors import invalid
from stagemesh.params import Param

LOAD_FORMAT = Param(
    str, "auto", "`dummy` draws random weights.", choices=("auto", "safetensors", "dummy")
)
_random_on: ContextVar[str | None] = ContextVar("random_on", default=None)


def check_checkpoint(checkpoint: str) -> None:
    _locate(checkpoint)
    _check_model_type(checkpoint)


def load_model(
    checkpoint: str, dtype: torch.dtype, model_class: Any = AutoModelForCausalLM, **options: Any
) -> Any:
    """`options`, such as `config` and `key_mapping`, go to `from_pretrained`."""
    check_checkpoint(checkpoint)
    if device := _random_on.get():
        reader = getattr(model_class, "config_class", None) or AutoConfig
        config = options.get("config") or reader.from_pretrained(checkpoint)
        return random_model(config, dtype, device, model_class)
    model, report = model_class.from_pretrained(
        checkpoint,
        dtype=dtype,
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers.
        raise invalid(f"{checkpoint} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model


@contextmanager
def load_format(name: str, device: str) -> Iterator[None]:
    """Under `dummy`, `load_model` reads only the config, and gives `random_model`."""
    token = _random_on.set(device if name == "dummy" else None)
    try:
        yield
    finally:
        _random_on.reset(token)


@torch.no_grad()
def random_model(
    config: Any, dtype: torch.dtype, device: str, model_class: Any = AutoModelForCausalLM
) -> Any:
    """Weights drawn on the device, the same each time, that keep activations of a usual size."""
    build = getattr(model_class, "_from_config", None) or model_class.from_config
    with torch.device(device):
        model = build(config, dtype=dtype)
    generator = torch.Generator(device).manual_seed(0)
    # Every matrix, since transformers leaves some of them, such as experts, empty.
    for module in model.to(device).modules():
        for weight in module.parameters(recurse=False):
            if weight.dim() > 1:
                reads = weight[0].numel() if hasattr(module, "kernel_size") else weight.shape[-1]
                weight.normal_(std=0.7 * reads**-0.5, generator=generator)
    return model.eval()


def load_generation_config(checkpoint: str) -> Any:
    try:
        return GenerationConfig.from_pretrained(checkpoint)
    except OSError:
        config, _ = PreTrainedConfig.get_config_dict(checkpoint)
        return GenerationConfig.from_model_config(config)


def load_tokenizer(checkpoint: str) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
    except ValueError as error:
        raise invalid(f"cannot load the tokenizer of {checkpoint}: {error}") from error
    # Without its files, a tokenizer may load all the same, with an empty vocabulary.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise invalid(f"{checkpoint} has no tokenizer files")
    return tokenizer


def _locate(checkpoint: str) -> None:
    if Path(checkpoint).is_dir():
        return
    if checkpoint.startswith(("/", ".", "~")) or checkpoint.count("/") > 1:
        raise invalid(f"there is no folder {checkpoint}")
    if not try_to_load_from_cache(checkpoint, "config.json"):
        # The Hub's progress bars show only on a terminal, and a log should not fall silent.
        print(f"downloading {checkpoint}", file=sys.stderr, flush=True)


def _check_model_type(checkpoint: str) -> None:
    """transformers' own error here advises trusting the checkpoint's code."""
    config, _ = PreTrainedConfig.get_config_dict(checkpoint)
    if "model_type" not in config:
        raise invalid(f"{checkpoint} has no config.json with a model_type")
    if config["model_type"] not in CONFIG_MAPPING:
        raise invalid(
            f"transformers does not know the model type '{config['model_type']}' of {checkpoint}, "
            "and code in a checkpoint is never run"
        )
