"""Fewer kernels for the blocks that most decoders share: attention, the gated MLP, and the layer.

A block is replaced only if its own `forward` names nothing but what the usual one does, and gives
the same on a trial. It runs again if a part that the kernels skip is later replaced or hooked.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.functional import silu

from stagemesh_services.engines.torch.gpu import kernels
from stagemesh_services.engines.torch.gpu.paged_attention import Rotation
from stagemesh_services.engines.torch.gpu.trial import agree, random

Forward = Callable[..., Any]

_ATTENTION_NAMES = frozenset((
    "q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "apply_rotary_pos_emb", "scaling",
    "shape", "head_dim", "view", "transpose", "reshape", "contiguous", "update", "layer_idx",
    "ALL_ATTENTION_FUNCTIONS", "get_interface", "eager_attention_forward", "_attn_implementation",
    "config", "getattr", "training", "attention_dropout", "sliding_window",
))  # fmt: skip
_MLP_NAMES = frozenset(("down_proj", "act_fn", "gate_proj", "up_proj"))
_LAYER_NAMES = frozenset(("input_layernorm", "self_attn", "post_attention_layernorm", "mlp"))


def attention(module: Any) -> Forward | None:
    """The kernel that caches the keys also norms and rotates. `module` has its rotary kernel."""
    if not (_names_only(module, _ATTENTION_NAMES) and _is_fused(module)):
        return None
    own, width = module.forward, module.head_dim
    norms = [getattr(module, name) for name in ("q_norm", "k_norm") if hasattr(module, name)]
    if not all(_is_fused(each) and each.weight.shape == (width,) for each in norms):
        return None
    norming = (*(each.weight for each in norms), *{each.variance_epsilon for each in norms})
    if len(norming) not in (0, 3):
        return None
    is_untouched = _watch(module, "q_norm", "k_norm")

    def forward(*args: Any, **named: Any) -> Any:
        batch, states = named.get("packed_batch"), named.get("hidden_states")
        angles = named.get("position_embeddings")
        if args or states is None or angles is None or named.get("attention_mask") is not None:
            return own(*args, **named)
        is_usual = all(each.shape == (1, states.shape[1], width) for each in angles)
        if not (is_usual and getattr(batch, "rotates", False) and is_untouched()):
            return own(**named)
        projections = module.q_proj, module.k_proj, module.v_proj
        heads = [each(states)[0].unflatten(1, (-1, width)) for each in projections]
        rotation = Rotation(*(each[0].contiguous() for each in angles), *norming)
        mixed = named["packed_batch"].attend(
            module.layer_idx, *heads, module.scaling, None, rotation
        )
        return module.o_proj(mixed.flatten(1)[None]), None

    return forward if _agree_on_a_step(forward, own, module, 1.0) else None


class Gated:
    """`down(silu(gate) * up)`. With `onto`, the product is added to that."""

    def __init__(self, module: Any) -> None:
        self._module, self._is_untouched = module, _watch(module, "act_fn", "down_proj")

    def __call__(self, states: torch.Tensor, onto: torch.Tensor | None = None) -> torch.Tensor:
        module, down = self._module, self._module.down_proj
        if not self._is_untouched():
            result = type(module).forward(module, states)
        else:
            inner = kernels.gated(module.gate_proj(states), module.up_proj(states))
            if onto is not None and type(down) is nn.Linear and down.bias is None:
                if inner.shape[1] == 1:
                    return kernels.linear(inner, down.weight, onto[0, 0])
                return onto[0].addmm_(inner[0], down.weight.T)[None]
            result = down(inner)
        return result if onto is None else onto + result


def mlp(module: Any) -> Forward | None:
    if not (_names_only(module, _MLP_NAMES) and type(getattr(module, "up_proj", 0)) is nn.Linear):
        return None
    weight, forward = module.up_proj.weight, Gated(module)
    is_silu = agree(silu, module.act_fn, random(weight, 256))
    probe = random(weight, 1, 2, weight.shape[1])
    return forward if is_silu and agree(forward, module.forward, probe) else None


def layer(module: Any) -> Forward | None:
    """One sum of the residual stream goes with the norm after it, and the other with the MLP."""
    norm: Any = getattr(module, "post_attention_layernorm", None)
    if not (_names_only(module, _LAYER_NAMES) and norm and _is_fused(norm)):
        return None
    own, is_untouched = module.forward, _watch(module, "post_attention_layernorm", "mlp")

    def forward(hidden_states: torch.Tensor, *args: Any, **named: Any) -> Any:
        is_usual = len(hidden_states) == 1 and hidden_states.dtype == norm.weight.dtype
        if args or not (is_usual and is_untouched()):
            return own(hidden_states, *args, **named)
        normed = module.input_layernorm(hidden_states)
        mixed, _ = module.self_attn(hidden_states=normed, **{"attention_mask": None} | named)
        stream, normed = kernels.add_rms_norm(
            hidden_states, mixed, norm.weight, norm.variance_epsilon
        )
        if isinstance(module.mlp.forward, Gated):
            return module.mlp.forward(normed, stream)
        return stream + module.mlp(normed)

    # Small states show what the blocks add, and large ones what is kept.
    agrees = all(_agree_on_a_step(forward, own, module, size) for size in (1e-2, 1e2))
    return forward if agrees else None


def _agree_on_a_step(ours: Forward, theirs: Forward, module: Any, size: float) -> bool:
    inner = getattr(module, "self_attn", module)
    if type(getattr(inner, "q_proj", None)) is not nn.Linear or not hasattr(inner, "head_dim"):
        return False
    weight = inner.q_proj.weight
    named = {"position_embeddings": random(weight, 2, 1, 3, inner.head_dim).unbind()}
    batch = SimpleNamespace(attend=_mixed, attention_calls=0, rotates=True)

    def run(forward: Forward, states: torch.Tensor) -> torch.Tensor:
        return forward(hidden_states=states, attention_mask=None, packed_batch=batch, **named)[0]

    probe = size * random(weight, 1, 3, weight.shape[1])
    return agree(partial(run, ours), partial(run, theirs), probe)


def _mixed(
    layer: int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None,
    softcap: float | None,
    rotation: Rotation | None = None,
) -> torch.Tensor:
    """Stands for attention in a trial: each input shows, and no softmax magnifies the rounding."""
    if rotation:
        cos, sin, query_weight, key_weight, epsilon = rotation
        if query_weight is not None and key_weight is not None:
            query = kernels.rms_norm(query, query_weight, epsilon)
            key = kernels.rms_norm(key, key_weight, epsilon)
        heads = (each.transpose(0, 1)[None] for each in (query, key))
        turned = kernels.rotate(next(heads), next(heads), cos[None], sin[None])
        query, key = (each[0].transpose(0, 1) for each in turned)
    shared = (key * value).repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    return query * shared * (scale or 0) + (softcap or 0)


def _names_only(module: nn.Module, names: frozenset[str]) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and bool(code.co_names) and names.issuperset(code.co_names)


def _is_fused(module: nn.Module) -> bool:
    return "forward" in vars(module)


def _watch(module: nn.Module, *names: str) -> Callable[[], bool]:
    """Gives whether these parts of it are still as they are now, and have no hooks."""

    def state() -> list[Any]:
        parts = [each for name in names if (each := getattr(module, name, None)) is not None]
        return [
            (each, vars(each).get("forward"), bool(each._forward_hooks or each._forward_pre_hooks))
            for each in parts
        ]

    wanted = [(each, forward, False) for each, forward, _ in state()]
    return lambda: state() == wanted
