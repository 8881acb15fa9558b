"""The checkpoints that both stages take."""

from __future__ import annotations

from typing import Any

from transformers import AutoConfig

from stagemesh.errors import invalid
from stagemesh_services.kit.checkpoint import check_checkpoint


def load_config(checkpoint: str | None) -> Any:
    if not checkpoint:
        raise invalid("this stage needs a `model`: a SmolVLM checkpoint's folder or Hub id")
    check_checkpoint(checkpoint)
    config = AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    if config.model_type != "idefics3" or config.text_config.model_type != "llama":
        raise invalid(
            f"{checkpoint} is not a SmolVLM: its model type is '{config.model_type}', "
            "and this stage takes 'idefics3' with a 'llama' inside"
        )
    return config


def decoder_config(config: Any) -> Any:
    """The outer config alone decides whether the head is tied."""
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    return config.text_config
