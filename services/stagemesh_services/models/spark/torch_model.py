"""Spark-X2.5 as a transformers model. It keeps no KV cache: the engine's attention does that."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from stagemesh_services.models.spark.config import SparkConfig

Rotation = tuple[Tensor, Tensor]  # cosines and sines, [batch, 1, rows, pairs]


def eager_attention_forward(
    module: _Attention, query: Tensor, key: Tensor, value: Tensor, mask: None, **_: Any
) -> tuple[Tensor, None]:
    """For whole, unpadded sequences. transformers looks for a function of this name."""
    rows = query.shape[2]
    visible = torch.ones(rows, rows, dtype=torch.bool, device=query.device).tril()
    if module.window:
        visible = visible.triu(1 - module.window)
    output = functional.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
    return output.transpose(1, 2), None


def _rotation(positions: Tensor, theta: float, channels: int) -> Rotation:
    exponents = torch.arange(0, channels, 2, device=positions.device, dtype=torch.float32)
    angles = positions[:, None, :, None].float() * (1 / theta ** (exponents / channels))
    return angles.cos(), angles.sin()


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    pairs = cos.shape[-1]
    first, second, rest = heads.float().split([pairs, pairs, heads.shape[-1] - 2 * pairs], -1)
    turned = (first * cos - second * sin, second * cos + first * sin, rest)
    return torch.cat(turned, -1).to(heads.dtype)


class _Norm(nn.Module):
    """From the float32 residual stream to the weights' type."""

    def __init__(self, config: SparkConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self._eps = config.rms_norm_eps

    def forward(self, stream: Tensor) -> Tensor:
        normed = functional.rms_norm(stream, self.weight.shape, self.weight.float(), self._eps)
        return normed.to(self.weight.dtype)


class _Attention(nn.Module):
    def __init__(self, config: SparkConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer
        self.window = config.window(layer)
        heads, shared = config.num_attention_heads, config.num_key_value_heads
        self._heads = [heads, shared, shared]
        width = config.hidden_size
        self.q_k_v_proj = nn.Linear(width, sum(self._heads) * config.head_dim, bias=False)
        self.g_proj = nn.Linear(width, heads, bias=False)
        self.out_proj = nn.Linear(heads * config.head_dim, width, bias=False)

    def forward(self, hidden: Tensor, rotation: Rotation, **options: Any) -> Tensor:
        heads = self.q_k_v_proj(hidden).unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
        query, key, value = heads.split(self._heads, 1)
        query, key = _rotate(query, rotation), _rotate(key, rotation)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        scaling = self.config.head_dim**-0.5
        output, _ = attend(self, query, key, value, None, scaling=scaling, **options)
        gate = self.g_proj(hidden).float().sigmoid().to(output.dtype)
        return self.out_proj((output * gate[..., None]).flatten(2))


class _FeedForward(nn.Module):
    def __init__(self, config: SparkConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(functional.gelu(self.gate_proj(hidden)) * self.up_proj(hidden))


class _Layer(nn.Module):
    def __init__(self, config: SparkConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = _Norm(config)
        self.self_attn = _Attention(config, layer)
        self.post_attention_layernorm = _Norm(config)
        self.mlp = _FeedForward(config)

    def forward(self, stream: Tensor, rotation: Rotation, **options: Any) -> Tensor:
        stream = stream + self.self_attn(self.input_layernorm(stream), rotation, **options)
        return stream + self.mlp(self.post_attention_layernorm(stream))


class _Pretrained(PreTrainedModel):
    config_class = SparkConfig
    base_model_prefix = "model"
    _input_embed_layer = "embedding"
    _supports_attention_backend = True


class SparkModel(_Pretrained):
    def __init__(self, config: SparkConfig) -> None:
        super().__init__(config)
        layers = range(config.num_hidden_layers)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(_Layer(config, layer) for layer in layers)
        self.norm = _Norm(config)
        self._ropes = [config.rope(layer) for layer in layers]
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> BaseModelOutputWithPast:
        stream = (self.embedding(input_ids) if inputs_embeds is None else inputs_embeds).float()
        if position_ids is None:
            position_ids = torch.arange(stream.shape[1], device=stream.device)[None]
        rotations = {rope: _rotation(position_ids, *rope) for rope in set(self._ropes)}
        for layer, rope in zip(self.layers, self._ropes, strict=True):
            stream = layer(stream, rotations[rope], **options)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(stream))


# GenerationMixin makes transformers read the checkpoint's generation_config.json.
class Spark2_5ForCausalLM(_Pretrained, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embedding.weight"}

    def __init__(self, config: SparkConfig) -> None:
        super().__init__(config)
        self.model = SparkModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self, input_ids: Tensor | None = None, logits_to_keep: int | Tensor = 0, **options: Any
    ) -> CausalLMOutputWithPast:
        hidden = self.model(input_ids, **options).last_hidden_state
        rows = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        return CausalLMOutputWithPast(logits=self.lm_head(hidden[:, rows]))
