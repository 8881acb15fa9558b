"""The checkpoints that both stages take."""

from __future__ import annotations

from typing import Any

from stagemesh import invalid
from stagemesh_services.kit import Checkpoint


def open_checkpoint(model: str | None, device: str, args: dict[str, Any]) -> Checkpoint:
    checkpoint = Checkpoint(model, device, args, model_type="idefics3")
    if (inside := checkpoint.config.text_config.model_type) != "llama":
        raise invalid(f"{model} is not a SmolVLM: it has a '{inside}' inside, not a 'llama'")
    return checkpoint


def decoder_config(config: Any) -> Any:
    """The outer config alone decides whether the head is tied."""
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    return config.text_config
