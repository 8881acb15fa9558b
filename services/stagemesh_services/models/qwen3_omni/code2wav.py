"""The code2wav stage: frames of codes in, sound out."""

from __future__ import annotations

from collections.abc import AsyncIterator
from math import prod
from typing import Any, ClassVar

import torch

from stagemesh import Chunk, Param, Request
from stagemesh_services.kit import Checkpoint, Vocoder
from stagemesh_services.models.qwen3_omni.network import MODEL_TYPE, SAMPLE_RATE, load_part
from stagemesh_services.models.qwen3_omni.reference import CODE2WAV_REFERENCE


class Code2Wav:
    tensors = "torch"
    reference = CODE2WAV_REFERENCE
    args = Checkpoint.args | Vocoder.args
    params: ClassVar[dict[str, Param]] = {}

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        auto = "float32" if device == "cpu" else None  # Few CPUs have fast 16-bit convolutions.
        checkpoint = Checkpoint(model, device, args, model_type=MODEL_TYPE, auto_dtype=auto)
        self._model = load_part(checkpoint, "code2wav")
        config, rates = self._model.config, self._model.config.upsample_rates
        self._vocoder = Vocoder(
            self._decode,
            device,
            args,
            groups=config.num_quantizers,
            codebook_size=config.codebook_size,
            sample_rate=SAMPLE_RATE,
            frame_samples=prod([*rates, *config.upsampling_ratios]),
            # Each block's transposed convolution holds back one step of its input.
            held_samples=sum(prod(rates[block:]) for block in range(len(rates))),
        )

    def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        return self._vocoder(request)

    def _decode(self, codes: torch.Tensor) -> torch.Tensor:
        """The module's own forward, but with a mask that is made without asking the host."""
        model, at = self._model, torch.arange(codes.shape[2], device=codes.device)
        behind = at[:, None] - at
        mask = (behind >= 0) & (behind < model.config.sliding_window)
        states = model.pre_transformer(
            inputs_embeds=model.code_embedding(codes + model.code_offset).mean(1),
            attention_mask={"sliding_attention": mask[None, None]},
        ).last_hidden_state.transpose(1, 2)
        for block in [*(each for pair in model.upsample for each in pair), *model.decoder]:
            states = block(states)
        return states[:, 0]
