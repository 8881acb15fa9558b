"""Spark-X2.5 made of vLLM's layers, which bring its kernels and tensor parallelism."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.activation import GeluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from stagemesh import invalid

# vLLM multiplies by both in one layer, of which each is a numbered part.
_MERGED = {"gate_proj": 0, "up_proj": 1}


def _linear(kind: type, setup: Any, prefix: str, *sizes: Any) -> Any:
    return kind(
        *sizes, bias=False, return_bias=False, quant_config=setup.quant_config, prefix=prefix
    )


class _Attention(nn.Module):
    def __init__(self, setup: Any, layer: int, prefix: str) -> None:
        super().__init__()
        config = setup.model_config.hf_config
        width, size = config.hidden_size, config.head_dim
        heads, shared = config.num_attention_heads, config.num_key_value_heads
        self.q_k_v_proj = _linear(
            QKVParallelLinear, setup, f"{prefix}.q_k_v_proj", width, size, heads, shared
        )
        self.g_proj = ColumnParallelLinear(width, heads, bias=False, return_bias=False)
        self.out_proj = _linear(RowParallelLinear, setup, f"{prefix}.out_proj", heads * size, width)

        ranks = get_tensor_model_parallel_world_size()
        heads, shared = heads // ranks, max(1, shared // ranks)
        self._widths = [heads * size, shared * size, shared * size]
        theta, channels = config.rope(layer)
        self.rope = get_rope(
            size,
            # Its table has a row for each position, and the model's own limit is a million.
            max_position=setup.model_config.max_model_len,
            rope_parameters={"rope_theta": theta, "partial_rotary_factor": channels / size},
        )
        self.attend = Attention(
            heads,
            size,
            size**-0.5,
            shared,
            cache_config=setup.cache_config,
            quant_config=setup.quant_config,
            per_layer_sliding_window=config.window(layer),
            prefix=f"{prefix}.attend",
        )

    def forward(self, hidden: Tensor, positions: Tensor) -> Tensor:
        query, key, value = self.q_k_v_proj(hidden).split(self._widths, -1)
        output = self.attend(*self.rope(positions, query, key), value)
        gate = self.g_proj(hidden).float().sigmoid().to(output.dtype)
        output = output.unflatten(-1, (gate.shape[-1], -1)) * gate[..., None]
        return self.out_proj(output.flatten(-2))


class _FeedForward(nn.Module):
    def __init__(self, setup: Any, prefix: str) -> None:
        super().__init__()
        config = setup.model_config.hf_config
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_up_proj = _linear(
            MergedColumnParallelLinear, setup, f"{prefix}.gate_up_proj", width, [inner, inner]
        )
        self.activation = GeluAndMul()
        self.down_proj = _linear(RowParallelLinear, setup, f"{prefix}.down_proj", inner, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_up_proj(hidden)))


class _Layer(nn.Module):
    def __init__(self, setup: Any, layer: int) -> None:
        super().__init__()
        config, prefix = setup.model_config.hf_config, f"model.layers.{layer}"
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = _Attention(setup, layer, f"{prefix}.self_attn")
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = _FeedForward(setup, f"{prefix}.mlp")

    def forward(self, stream: Tensor, positions: Tensor) -> Tensor:
        stream = stream + self.self_attn(self.input_layernorm(stream), positions)
        return stream + self.mlp(self.post_attention_layernorm(stream))


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0, "inputs_embeds": 0})
class SparkModel(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.embedding = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(_Layer(vllm_config, n) for n in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, inputs_embeds: Tensor | None
    ) -> Tensor:
        stream = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        for layer in self.layers:
            stream = layer(stream, positions)
        return self.norm(stream)


class Spark2_5ForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.model = SparkModel(vllm_config=vllm_config, prefix="model")
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        if config.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.model.embedding)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embedding(input_ids)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        return self.model(input_ids, positions, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Returns what was loaded, from which vLLM finds what is missing."""
        parameters: dict[str, Any] = dict(self.named_parameters())
        loaded = set()
        for name, weight in weights:
            if name == "lm_head.weight" and self.config.tie_word_embeddings:
                continue
            part, module = [], name.split(".")[-2]
            if module in _MERGED:
                name, part = name.replace(module, "gate_up_proj"), [_MERGED[module]]
            if (parameter := parameters.get(name)) is None:
                raise invalid(f"the checkpoint has a weight that Spark does not: {name}")
            if hasattr(parameter, "weight_loader"):
                parameter.weight_loader(parameter, weight, *part)  # takes this rank's share
            else:
                parameter.data.copy_(weight)
            loaded.add(name)
        return loaded
