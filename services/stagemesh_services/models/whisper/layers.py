"""The encoder and the decoder as functions of tensors, on the weights that transformers loaded."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagemesh_services.models.whisper import plain
from stagemesh_services.models.whisper.padding import Sample

log = logging.getLogger(__name__)


def operations(device: torch.device) -> Any:
    """The module `kernels` where it works, and otherwise `plain`."""
    if device.type == "cuda":
        try:
            from stagemesh_services.models.whisper import kernels

            rows = torch.ones(2, 1, 32, device=device)
            kernels.add_norm(rows[0], rows[1], nn.LayerNorm(32, device=device))
            return kernels
        except Exception as error:  # Triton needs a C compiler, which a slim image lacks.
            log.warning("Triton does not work here, so the decoder has no CUDA graphs: %s", error)
    return plain


class EncoderLayers(nn.Module):
    """From whole windows of samples to their states."""

    def __init__(self, encoder: Any, features: Any, ops: Any) -> None:
        super().__init__()
        self._ops, self._heads = ops, encoder.config.encoder_attention_heads
        self._positions = encoder.embed_positions.weight
        device, self._hop = self._positions.device, features.hop_length
        self._window = torch.hann_window(features.n_fft, device=device)
        self._filters = torch.from_numpy(features.mel_filters).to(device, torch.float32)
        # As products, which are faster than cuDNN's convolutions and need no plan for each shape.
        self.convolutions = nn.ModuleList(
            _linear(each.weight.transpose(1, 2).flatten(1), each.bias)
            for each in (encoder.conv1, encoder.conv2)
        )
        self.layers, self.norm = encoder.layers, encoder.layer_norm
        for layer in self.layers:
            layer.self_attn.qkv = _fused([layer.self_attn], "qkv")

    def forward(self, samples: Tensor, kept: Sample | None = None) -> Tensor:
        """With `kept`, the windows are only as long as its positions are many."""
        ops, batch = self._ops, len(samples)
        positions, attend = self._positions, ops.attend_all
        if kept:
            bias = kept.bias.to(positions.dtype)[None]
            attend = partial(functional.scaled_dot_product_attention, attn_mask=bias)
            positions = positions[kept.positions]
        x = self._features(samples).to(self._positions.dtype)
        for stride, convolution in enumerate(self.convolutions, 1):
            taps = functional.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride).transpose(2, 3)
            x = ops.expand(taps.contiguous().view(-1, 3 * x.shape[2]), convolution)
            x = x.unflatten(0, (batch, -1))
        norms = [*(layer.self_attn_layer_norm for layer in self.layers), self.norm]
        x, normed = ops.add_norm(x.flatten(0, 1), positions.repeat(batch, 1), norms[0])
        for layer, next_norm in zip(self.layers, norms[1:], strict=True):
            qkv = layer.self_attn.qkv(normed).view(batch, len(positions), 3, self._heads, -1)
            found = attend(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).reshape(x.shape)
            x, normed = ops.add_product(x, found, layer.self_attn.out_proj, layer.final_layer_norm)
            x, normed = ops.add_product(x, ops.expand(normed, layer.fc1), layer.fc2, next_norm)
        return normed.unflatten(0, (batch, -1))

    def _features(self, samples: Tensor) -> Tensor:
        """The log-mel spectrogram, as `[batch, frames, bands]`."""
        # Float files may exceed full scale.
        samples = samples / samples.abs().amax(1, keepdim=True).clamp(min=1)
        size = len(self._window)
        waves = torch.stft(samples, size, self._hop, window=self._window, return_complex=True).mT
        power = waves.real[:, :-1].square() + waves.imag[:, :-1].square()
        levels = (power @ self._filters).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8) + 4) / 4


class DecoderLayers(nn.Module):
    def __init__(self, decoder: Any, head: nn.Linear, ops: Any) -> None:
        super().__init__()
        self._ops, self._heads = ops, decoder.config.decoder_attention_heads
        self.tokens, self.positions = decoder.embed_tokens, decoder.embed_positions.weight
        self.layers, self.norm = decoder.layers, decoder.layer_norm
        # cuBLAS has its fast kernels only for a width that is a round number.
        self.head = _linear(functional.pad(head.weight, (0, 0, 0, -len(head.weight) % 64)), None)
        if head.weight is self.tokens.weight:
            self.tokens.weight = self.head.weight
        for layer in self.layers:
            layer.self_attn.qkv = _fused([layer.self_attn], "qkv")
        self.hearing = _fused([layer.encoder_attn for layer in self.layers], "kv")

    def listen(self, encoded: Tensor, sound: Tensor) -> None:
        """Writes a window's keys and values into its slot, `[layers, 2, heads, states, size]`."""
        found = self.hearing(encoded).view(len(encoded), len(self.layers), 2, self._heads, -1)
        self._ops.copy(sound, found.permute(1, 2, 3, 0, 4))

    def forward(
        self, rows: Tensor, asked: Tensor, sound: Tensor, past: Tensor, bias: Tensor | None
    ) -> Tensor:
        """The logits after the rows that are `asked`. `plain.py` describes the others."""
        ops = self._ops
        attend = ops.attend_sound if bias is None else partial(plain.attend_sound, bias=bias)
        x, delta = self.tokens(rows[:, 0]), functional.embedding(rows[:, 2], self.positions)
        for layer, heard, kept in zip(self.layers, sound, past, strict=True):
            own, cross = layer.self_attn, layer.encoder_attn
            x, normed = ops.add_norm(x, delta, layer.self_attn_layer_norm)
            delta = own.out_proj(ops.attend_text(own.qkv(normed), kept, rows))
            x, normed = ops.add_norm(x, delta, layer.encoder_attn_layer_norm)
            delta = cross.out_proj(attend(cross.q_proj(normed), heard, kept, rows))
            x, normed = ops.add_norm(x, delta, layer.final_layer_norm)
            delta = layer.fc2(ops.expand(normed, layer.fc1))
        return self.head(ops.add_norm(x, delta, self.norm)[1].index_select(0, asked))


def _fused(attentions: list[Any], letters: str) -> nn.Linear:
    """Takes from each the projections that `letters` stand for, and makes one of them all."""
    parts = [each._modules.pop(f"{letter}_proj") for each in attentions for letter in letters]
    biases = [p.weight.new_zeros(len(p.weight)) if p.bias is None else p.bias for p in parts]
    return _linear(torch.cat([p.weight for p in parts]), torch.cat(biases))


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    linear.weight = nn.Parameter(weight.detach().contiguous(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach(), requires_grad=False)
    return linear
