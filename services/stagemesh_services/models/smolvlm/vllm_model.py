"""The decoder inside a SmolVLM checkpoint, for vLLM, without the vision tower."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm.model_executor.models.llama import LlamaForCausalLM

from stagemesh_services.models.smolvlm.config import decoder_config


class SmolVLMDecoder(LlamaForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        config = decoder_config(vllm_config.model_config.hf_config)
        inner = vllm_config.with_hf_config(config, architectures=["LlamaForCausalLM"])
        super().__init__(vllm_config=inner, prefix=prefix)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return super().load_weights(
            (name.replace("model.text_model.", "model."), weight)
            for name, weight in weights
            if name.startswith(("model.text_model.", "lm_head."))
        )
