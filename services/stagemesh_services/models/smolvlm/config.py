"""The checkpoints that both stages take."""

from __future__ import annotations

from typing import Any

from transformers import AutoImageProcessor, Idefics3Processor

from stagemesh import invalid
from stagemesh_services.kit import Checkpoint


def open_checkpoint(model: str | None, device: str, args: dict[str, Any]) -> Checkpoint:
    checkpoint = Checkpoint(model, device, args)
    if (kind := checkpoint.json("config.json").get("model_type")) not in ("idefics3", "smolvlm"):
        raise invalid(f"{model} has the model type '{kind}', not 'idefics3' or 'smolvlm'")
    if (inside := checkpoint.config.text_config.model_type) != "llama":
        raise invalid(f"{model} is not a SmolVLM: it has a '{inside}' inside, not a 'llama'")
    return checkpoint


def is_second(checkpoint: Checkpoint) -> bool:
    """Whether it is a SmolVLM2, which has the same network and has also learnt from video."""
    return checkpoint.config.model_type == "smolvlm"


def open_processor(checkpoint: Checkpoint) -> Any:
    """SmolVLM2's own needs num2words and torchvision, and treats a picture as this one does."""
    if not is_second(checkpoint):
        return checkpoint.processor
    tokenizer, rows = (
        checkpoint.tokenizer,
        checkpoint.json("processor_config.json")["image_seq_len"],
    )
    pictures = AutoImageProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
    return Idefics3Processor(pictures, tokenizer, rows, tokenizer.chat_template)


def decoder_config(config: Any) -> Any:
    """The outer config alone decides whether the head is tied."""
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    return config.text_config
