"""A talker's code predictor: from a frame's first code to all of them, for many requests.

It runs the weights of transformers' module in few kernels and with no trip to the host,
because a frame takes 75 passes through a layer, each too small to keep a GPU busy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import embedding, linear, rms_norm, scaled_dot_product_attention, silu

from stagemesh_services.kit.frames import pick
from stagemesh_services.kit.kernels import kernels_for

# Not cuDNN's, which compiles a plan for every shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Operations(NamedTuple):
    """In torch, or as Triton kernels."""

    product: Callable[..., torch.Tensor]
    attend: Callable[..., torch.Tensor]
    pick: Callable[..., torch.Tensor]


class CodePredictor:
    """`project` brings the talker's states and the codes' embeddings to the predictor's width."""

    def __init__(
        self,
        module: Any,
        top_k: int,
        top_p: float = 1.0,
        temperature: float = 1.0,
        project: Callable[[torch.Tensor], torch.Tensor] = lambda rows: rows,
    ) -> None:
        config, model, device = module.model.config, module.model, module.model.device
        if config.attention_bias or config.hidden_act != "silu":
            raise NotImplementedError("a code predictor must use silu, and no attention_bias")
        positions = torch.arange(config.num_code_groups, device=device)
        cos, sin = model.rotary_emb(torch.zeros(0, device=device), positions[None])
        self._layers = [_Layer(layer, config, cos[0], sin[0]) for layer in model.layers]
        self._heads = [_joined(model.norm, head) / temperature for head in module.lm_head]
        self._embeddings = [project(each.weight) for each in model.codec_embedding]
        self._project, self._epsilon, self._top = project, config.rms_norm_eps, (top_k, top_p)
        self._cache_shape = (config.num_code_groups, config.num_key_value_heads, config.head_dim)
        kernels = kernels_for(f"{__package__}.predictor_kernels", device)
        self._do = kernels or Operations(_product, _attend, pick)

    def __call__(
        self, hidden: torch.Tensor, first: torch.Tensor, draws: torch.Tensor
    ) -> torch.Tensor:
        """The other codes, [requests, groups - 1].

        `first` is the first code's embedding, and `hidden` the state that it was sampled from.
        """
        caches = hidden.new_empty(len(self._layers), 2, len(hidden), *self._cache_shape)
        states, start = self._project(torch.stack([hidden, first], dim=1)), 0
        codes = []
        with sdpa_kernel(_KERNELS):
            for group, head in enumerate(self._heads):
                for layer, cache in zip(self._layers, caches, strict=True):
                    layer(states, self._do, cache, start)
                start += states.shape[1]
                logits = self._do.product(states[:, -1], head, self._epsilon)
                codes.append(self._do.pick(logits, draws[:, group], *self._top))
                states = embedding(codes[-1], self._embeddings[group])[:, None]
        return torch.stack(codes, dim=1)


class _Layer:
    def __init__(self, layer: Any, config: Any, cos: torch.Tensor, sin: torch.Tensor) -> None:
        attention, mlp, self._epsilon = layer.self_attn, layer.mlp, config.rms_norm_eps
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        self._qkv, self._out = _joined(layer.input_layernorm, *projections), attention.o_proj.weight
        self._gate_up = _joined(layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
        self._down = mlp.down_proj.weight
        # The weights of the query and key norms, and the signs of the rotation, folded into it.
        scales = torch.stack(
            [attention.q_norm.weight] * config.num_attention_heads
            + [attention.k_norm.weight] * config.num_key_value_heads
        )
        left, right = scales.chunk(2, dim=1)
        self._cos = (cos[:, None] * scales).to(scales.dtype)
        self._sin = (sin[:, None] * torch.cat([-right, left], dim=1)).to(scales.dtype)

    def __call__(
        self, states: torch.Tensor, do: Operations, cache: torch.Tensor, start: int
    ) -> None:
        """Changes `states`, [requests, positions, hidden]. Several come only at the start."""
        rows, epsilon = states.view(-1, states.shape[2]), self._epsilon
        heads = do.product(rows, self._qkv, epsilon).view(*states.shape[:2], -1, self._cos.shape[2])
        attended = do.attend(heads, self._cos, self._sin, cache, start, epsilon)
        do.product(attended.flatten(0, 1), self._out, add_to=rows)
        do.product(do.product(rows, self._gate_up, epsilon, gated=True), self._down, add_to=rows)


def _product(
    rows: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float = 0.0,
    gated: bool = False,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    """A linear layer that is added to a residual, or else follows a norm."""
    if add_to is not None:
        return add_to.addmm_(rows, weight.T)
    result = linear(rms_norm(rows, rows.shape[1:], eps=epsilon), weight)
    if not gated:
        return result
    gate, up = result.chunk(2, dim=1)
    return silu(gate).mul_(up)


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


def _joined(norm: Any, *projections: Any) -> torch.Tensor:
    """With the weight of the norm before them folded in."""
    return torch.cat([each.weight for each in projections]) * norm.weight
