"""The thinker's text model for vLLM. The stage keeps the encoders, and sends their rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.model_executor.models.interfaces import SupportsMRoPE
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM


class Qwen3OmniThinkerText(Qwen3MoeForCausalLM, SupportsMRoPE):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        thinker = vllm_config.model_config.hf_config.thinker_config
        config = vllm_config.model_config.hf_text_config
        config.tie_word_embeddings = getattr(thinker, "tie_word_embeddings", False)
        # transformers interleaves the axes whether or not the config says so.
        config.rope_parameters["mrope_interleaved"] = True
        # The checkpoint's own prefix, by which a quantized one names the layers that it spares.
        super().__init__(vllm_config=vllm_config, prefix="thinker")

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[Any]
    ) -> tuple[Tensor, int]:
        """vLLM's runner insists on these. A request's real ones come as `position_ids`."""
        return torch.arange(len(input_tokens)).expand(3, -1), 0

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        deepstack_visual_embeds: Tensor | tuple[()] = (),
    ) -> Tensor:
        """The last two are as transformers takes them, from the stage's plugins."""
        hidden = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        if position_ids is not None:  # The step's last rows may be no request's.
            positions = pad(position_ids[:, 0], (0, len(hidden) - position_ids.shape[-1]))
        residual = None
        for number, layer in enumerate(self.model.layers):
            hidden, residual = layer(positions, hidden, residual)
            if number < len(deepstack_visual_embeds):
                hidden = hidden + deepstack_visual_embeds[number]
        return self.model.norm(hidden, residual)[0]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return super().load_weights(
            (name.removeprefix("thinker."), weight)
            for name, weight in weights
            if name.startswith(("thinker.model.", "thinker.lm_head."))
        )
