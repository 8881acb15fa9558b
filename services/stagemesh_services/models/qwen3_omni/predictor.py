"""The talker's code predictor: from a frame's first code to all of them, for many requests.

It runs the weights of transformers' module in few kernels and with no trip to the host,
because a frame takes 75 passes through a layer, each too small to keep a GPU busy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

from stagemesh_services.kit import pick
from stagemesh_services.models.qwen3_omni.kernels import kernels_for

# transformers fixes these too.
TOP_K, TOP_P = 50, 0.8
# Not cuDNN's, which compiles a plan for every shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Attend = Callable[..., torch.Tensor]


class Predictor:
    def __init__(self, module: Any) -> None:
        config, self._model, self._heads = module.config, module.model, module.lm_head
        positions = torch.arange(config.num_code_groups, device=module.device)
        cos, sin = self._model.rotary_emb(torch.zeros(0, device=module.device), positions[None])
        self._layers = [_Layer(layer, config, cos[0], sin[0]) for layer in self._model.layers]
        self._cache_shape = (config.num_code_groups, config.num_key_value_heads, config.head_dim)
        kernels = kernels_for("predictor", module.device)
        self._attend: Attend = kernels.attend if kernels else _attend

    def __call__(
        self, hidden: torch.Tensor, first: torch.Tensor, draws: torch.Tensor
    ) -> torch.Tensor:
        """The other codes, [requests, groups - 1].

        `first` is the first code's embedding, and `hidden` the state that it was sampled from.
        """
        caches = hidden.new_empty(len(self._layers), 2, len(hidden), *self._cache_shape)
        states, start = torch.stack([hidden, first], dim=1), 0
        codes = []
        with sdpa_kernel(_KERNELS):
            for group, head in enumerate(self._heads):
                for layer, cache in zip(self._layers, caches, strict=True):
                    layer(states, self._attend, cache, start)
                start += states.shape[1]
                logits = head(_norm(self._model.norm, states[:, -1]))
                codes.append(pick(logits, draws[:, group], TOP_K, TOP_P))
                states = self._model.codec_embedding[group](codes[-1])[:, None]
        return torch.stack(codes, dim=1)


class _Layer:
    def __init__(self, layer: Any, config: Any, cos: torch.Tensor, sin: torch.Tensor) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        if config.attention_bias:
            raise NotImplementedError("a code predictor with attention_bias is not supported")
        self._layer = layer
        self._qkv = _joined(attention.q_proj, attention.k_proj, attention.v_proj)
        self._gate_up = _joined(mlp.gate_proj, mlp.up_proj)
        # The weights of the query and key norms, and the signs of the rotation, folded into it.
        scales = torch.stack(
            [attention.q_norm.weight] * config.num_attention_heads
            + [attention.k_norm.weight] * config.num_key_value_heads
        )
        left, right = scales.chunk(2, dim=1)
        self._cos = (cos[:, None] * scales).to(scales.dtype)
        self._sin = (sin[:, None] * torch.cat([-right, left], dim=1)).to(scales.dtype)

    def __call__(
        self, states: torch.Tensor, attend: Attend, cache: torch.Tensor, start: int
    ) -> None:
        """Changes `states`, [requests, positions, hidden]. Several come only at the start."""
        layer, rows = self._layer, states.view(-1, states.shape[2])
        heads = linear(_norm(layer.input_layernorm, states), self._qkv)
        epsilon, width = layer.self_attn.q_norm.variance_epsilon, self._cos.shape[2]
        attended = attend(
            heads.unflatten(2, (-1, width)), self._cos, self._sin, cache, start, epsilon
        )
        rows.addmm_(attended.flatten(0, 1), layer.self_attn.o_proj.weight.T)
        gate, up = linear(_norm(layer.post_attention_layernorm, rows), self._gate_up).chunk(2, 1)
        rows.addmm_(layer.mlp.act_fn(gate).mul_(up), layer.mlp.down_proj.weight.T)


def _attend(
    heads: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    cache: torch.Tensor,
    start: int,
    epsilon: float,
) -> torch.Tensor:
    """Norms and turns the queries and keys of `heads`, adds to `cache`, and attends to it."""
    end, keys, width = start + heads.shape[1], *cache.shape[3:]
    normed = rms_norm(heads, (width,), eps=epsilon)[:, :, :-keys]
    swapped = normed.unflatten(3, (2, -1)).flip(3).flatten(3)
    turned = torch.addcmul(normed * cos[start:end], swapped, sin[start:end])
    cache[0, :, start:end] = turned[:, :, -keys:]
    cache[1, :, start:end] = heads[:, :, -keys:]
    query, (key, value) = turned[:, :, :-keys].transpose(1, 2), cache[:, :, :end].transpose(2, 3)
    attended = scaled_dot_product_attention(query, key, value, is_causal=not start, enable_gqa=True)
    return attended.transpose(1, 2).flatten(2)


def _norm(module: Any, states: torch.Tensor) -> torch.Tensor:
    return rms_norm(states, module.weight.shape, module.weight, module.variance_epsilon)


def _joined(*projections: Any) -> torch.Tensor:
    return torch.cat([each.weight for each in projections])
