"""Whisper's decoder, a step at a time, with where in the sound each step looked."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


class Decoder:
    """The decoder and its cache, over one batch of encoded sounds."""

    def __init__(self, model: Any, encoded: torch.Tensor) -> None:
        self._model = model
        self._encoded = encoded
        self._cache: Any = None
        self._mask: torch.Tensor | None = None

    def step(self, tokens: list[list[int]]) -> torch.Tensor:
        """The logits after each row. Only in the first step may rows differ in length."""
        device, width, padding = self._encoded.device, max(map(len, tokens)), {}
        if self._mask is not None or any(len(row) < width for row in tokens):
            rows = [[0] * (width - len(row)) + [1] * len(row) for row in tokens]
            mask = torch.tensor(rows, device=device)
            self._mask = mask if self._mask is None else torch.cat([self._mask, mask], 1)
            positions = (self._mask.cumsum(1)[:, -width:] - 1).clamp(min=0)
            padding = {"attention_mask": self._mask, "position_ids": positions}
            tokens = [[0] * (width - len(row)) + row for row in tokens]
        output = self._model.model.decoder(
            input_ids=torch.tensor(tokens, device=device),
            encoder_hidden_states=self._encoded,
            past_key_values=self._cache,
            use_cache=True,
            **padding,
        )
        self._cache = output.past_key_values
        return self._model.proj_out(output.last_hidden_state[:, -1]).float()

    def keep(self, rows: list[int]) -> None:
        indices = torch.tensor(rows, device=self._encoded.device)
        self._encoded = self._encoded[indices]
        self._mask = None if self._mask is None else self._mask[indices]
        self._cache.batch_select_indices(indices)


class Gaze:
    """The attention heads that follow the sound as it is written down.

    Their queries are noted while decoding, so that timing the tokens needs no second pass.
    """

    def __init__(self, model: Any, heads: list[list[int]] | None) -> None:
        layers, count = model.model.decoder.layers, model.config.decoder_attention_heads
        # A distilled checkpoint may list its teacher's. Its authors' default is the later half.
        if not heads or any(layer >= len(layers) or head >= count for layer, head in heads):
            heads = [[at, h] for at in range(len(layers) // 2, len(layers)) for h in range(count)]
        numbers = sorted({layer for layer, _ in heads})
        self._modules = [layers[number].encoder_attn for number in numbers]
        self._heads = [[head for layer, head in heads if layer == number] for number in numbers]
        self._latest: dict[Any, torch.Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        def note(module: Any, _: Any, queries: torch.Tensor) -> None:
            self._latest[module] = queries[:, -1]

        with ExitStack() as hooks:
            for module in self._modules:
                hooks.enter_context(module.q_proj.register_forward_hook(note))
            yield

    def queries(self) -> torch.Tensor:
        """Of the last step: [rows, layers, width]."""
        return torch.stack([self._latest[module.q_proj] for module in self._modules], 1)

    def weights(self, queries: list[torch.Tensor], encoded: torch.Tensor) -> np.ndarray:
        """How much each head looked at each frame of one sound: [heads, tokens, frames]."""
        found = []
        by_layer = torch.stack(queries).unbind(1)
        for module, heads, asked in zip(self._modules, self._heads, by_layer, strict=True):
            shape = (module.num_heads, module.head_dim)
            keys = module.k_proj(encoded).unflatten(-1, shape)[:, heads].float()
            scores = torch.einsum(
                "thd,fhd->htf", asked.unflatten(-1, shape)[:, heads].float(), keys
            )
            found.append((scores * module.scaling).softmax(-1))
        return torch.cat(found).cpu().numpy()


def use_eager_attention(decoder: Any) -> None:
    # For one bfloat16 query on a CPU, the fused kernel takes seven times as long as two matmuls.
    config = copy.deepcopy(decoder.config)
    config._attn_implementation = "eager"
    for module in decoder.modules():
        if hasattr(module, "config"):
            module.config = config
