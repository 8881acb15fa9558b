"""Loads checkpoints with transformers, from a folder or the Hub, and never runs their code."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)

from stagemesh.errors import invalid


def check_checkpoint(checkpoint: str) -> None:
    _locate(checkpoint)
    _check_model_type(checkpoint)


def load_model(
    checkpoint: str, dtype: torch.dtype, model_class: Any = AutoModelForCausalLM, **options: Any
) -> Any:
    """`options`, such as `config` and `key_mapping`, go to `from_pretrained`."""
    check_checkpoint(checkpoint)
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
