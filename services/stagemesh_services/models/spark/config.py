"""A Spark-X2.5 checkpoint's config.json."""

from __future__ import annotations

from typing import Any

from transformers import PreTrainedConfig

from stagemesh import invalid

# What is implemented. Another value would load, and then compute something else.
_FIXED = {
    "hidden_act": "gelu",
    "headwise_attn_output_gate": True,
    "gate_attn_act_mode": "sigmoid",
    "attention_bias": False,
    "mlp_bias": False,
}
_ROPE_KEYS = {"rope_theta", "partial_rotary_factor", "rope_type"}


class SparkConfig(PreTrainedConfig):
    """Spark's settings. The defaults are the vendor's, which describe the 1.7B model."""

    model_type = "spark2_5"

    vocab_size: int = 131072
    hidden_size: int = 2048
    intermediate_size: int = 6656
    num_hidden_layers: int = 28
    num_attention_heads: int = 8
    num_key_value_heads: int = 2
    head_dim: int = 256
    sliding_window: int = 512
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    layer_types: list[str] | None = None
    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self, **others: Any) -> None:
        for name, value in _FIXED.items():
            if others.get(name, value) != value:
                raise invalid(
                    f"Spark with {name} {others[name]!r} is not supported, only {value!r}"
                )
        period = ["sliding_attention"] * 3 + ["full_attention"]
        layers = self.num_hidden_layers
        self.layer_types = (self.layer_types or period * layers)[:layers]
        self.rope_parameters = self.rope_parameters or {
            "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
            "full_attention": {"rope_theta": 5e6, "partial_rotary_factor": 0.25},
        }
        for kind in set(self.layer_types):
            rope = self.rope_parameters.get(kind) or {}
            scaled = rope.get("rope_type", "default") != "default" or rope.keys() - _ROPE_KEYS
            if scaled or "rope_theta" not in rope:
                raise invalid(f"Spark needs unscaled RoPE with a rope_theta; {kind} has {rope}")
        super().__post_init__(**others)
        # transformers 5.17 adds a base beside the kinds of layer, and then trips on it under vLLM.
        self.rope_parameters = {kind: self.rope_parameters[kind] for kind in self.layer_types}

    def window(self, layer: int) -> int | None:
        """How many positions the layer sees, its own included. None is all of them."""
        assert self.layer_types is not None
        return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None

    def rope(self, layer: int) -> tuple[float, int]:
        """The layer's base frequency, and how many channels of each head turn."""
        assert self.layer_types is not None and self.rope_parameters is not None
        rope = self.rope_parameters[self.layer_types[layer]]
        return rope["rope_theta"], int(self.head_dim * rope.get("partial_rotary_factor", 1.0))
