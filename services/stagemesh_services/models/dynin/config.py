"""The backbone's config.json, and the tensors that it implies."""

from __future__ import annotations

from dataclasses import dataclass

from stagemesh import invalid
from stagemesh_services.kit import Checkpoint

PREFIX = "model.transformer."

# LLaDA's config can describe many networks. This is the one that is implemented.
_REQUIRED = {
    "model_type": "dynin_omni",
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "rope": True,
    "block_group_size": 1,
    "alibi": False,
    "include_bias": False,
    "include_qkv_bias": False,
    "attention_layer_norm": False,
    "input_emb_norm": False,
    "scale_logits": False,
    "weight_tying": False,
}


@dataclass(frozen=True)
class Config:
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocab_size: int
    rope_theta: float
    norm_eps: float
    context: int
    mask_id: int

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Config:
        path, stored = checkpoint.folder / "config.json", checkpoint.json("config.json")
        keys = {name: value for name, value in stored.items() if value is not None}
        for name, value in _REQUIRED.items():
            if keys.get(name, value) != value:
                raise invalid(f"{path} has {name}={keys[name]!r}; only {value!r} is supported")
        try:
            return cls(
                width=keys["d_model"],
                layers=keys["n_layers"],
                heads=keys["n_heads"],
                kv_heads=keys.get("n_kv_heads", keys["n_heads"]),
                mlp_width=keys["mlp_hidden_size"],
                vocab_size=keys.get("embedding_size") or keys["vocab_size"],
                rope_theta=keys["rope_theta"],
                norm_eps=keys["rms_norm_eps"],
                context=keys["max_sequence_length"],
                mask_id=keys.get("mask_token_id", 126336),
            )
        except KeyError as error:
            raise invalid(f"{path} lacks the key {error}") from None

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, kv_width = self.width, self.kv_heads * self.head_width
        block = {
            "attn_norm": (width,),
            "q_proj": (width, width),
            "k_proj": (kv_width, width),
            "v_proj": (kv_width, width),
            "attn_out": (width, width),
            "ff_norm": (width,),
            "ff_proj": (self.mlp_width, width),
            "up_proj": (self.mlp_width, width),
            "ff_out": (width, self.mlp_width),
        }
        shapes = {
            "wte": (self.vocab_size, width),
            **{f"blocks.{n}.{name}": block[name] for n in range(self.layers) for name in block},
            "ln_f": (width,),
            "ff_out": (self.vocab_size, width),
        }
        return {f"{PREFIX}{name}.weight": shape for name, shape in shapes.items()}
