"""Gives the common parts of transformers' models fewer kernels, on one model and no other.

A replayed step is hundreds of kernels that each do almost nothing, so their number sets its time.
A part is known by its attributes, and is replaced only if it computes what the kernel does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear, silu

from stagemesh_services.engines.torch.gpu import blocks, kernels
from stagemesh_services.engines.torch.gpu.experts import grouped_experts
from stagemesh_services.engines.torch.gpu.trial import agree, random

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_ROTARY = "apply_rotary_pos_emb"


@torch.no_grad()
def fuse(model: nn.Module, stays: bool = True) -> None:
    """Unless the model `stays` as it is, its blocks and linear layers keep their own code."""
    kinds: list[Any] = [_norm, _attention, _router, _experts]
    kinds += [_linear, blocks.attention, blocks.mlp, blocks.layer] * stays
    for module in reversed(list(model.modules())):  # A block's parts come before it.
        if "forward" in vars(module):
            continue
        for names in _SIBLINGS:
            _merge([getattr(module, name, None) for name in names])
        for recognise in kinds:
            if forward := recognise(module):
                module.forward = forward


@contextmanager
def fused_unless_raising(model: nn.Module, stays: bool) -> Iterator[None]:
    """Fuses the model for good, unless the block, which tries it, raises."""
    plain = [module for module in model.modules() if "forward" not in vars(module)]
    try:
        fuse(model, stays)
        yield
    except Exception:
        for module in plain:
            vars(module).pop("forward", None)
        raise


def _merge(linears: list[Any]) -> None:
    if all(type(each) is nn.Linear for each in linears):
        kinds = {(each.in_features, each.weight.dtype, each.bias is None) for each in linears}
        if len(kinds) == 1:
            merged = _Merged(linears)
            for index, each in enumerate(linears):
                each.forward = partial(merged.part, index)


class _Merged:
    """Linear layers that are called in turn on one input. The first multiplies for all."""

    def __init__(self, linears: list[nn.Linear]) -> None:
        self._linears = linears
        self._widths = [each.out_features for each in linears]
        self._weight = self._join([each.weight for each in linears])
        self._bias = None if linears[0].bias is None else self._join([x.bias for x in linears])
        self._ready: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _join(self, parameters: list[Any]) -> torch.Tensor:
        joined = torch.cat(parameters)
        for parameter, view in zip(parameters, joined.split(self._widths), strict=True):
            parameter.data = view
        return joined

    def part(self, index: int, states: torch.Tensor) -> torch.Tensor:
        if index == 0:
            parts = kernels.linear(states, self._weight, self._bias).split_with_sizes(
                self._widths, -1
            )
            self._ready = {at: (states, part) for at, part in enumerate(parts)}
        given, part = self._ready.pop(index, (None, states))
        own = self._linears[index]
        return part if given is states else linear(states, own.weight, own.bias)


def _linear(module: Any) -> Callable[..., Any] | None:
    if type(module) is not nn.Linear or type(module.weight) is not nn.Parameter:
        return None
    return lambda states: kernels.linear(states, module.weight, module.bias)


def _norm(module: Any) -> Callable[..., Any] | None:
    epsilon, weight = getattr(module, "variance_epsilon", None), getattr(module, "weight", None)
    if not type(module).__name__.endswith("RMSNorm") or epsilon is None or weight is None:
        return None

    def forward(states: torch.Tensor, *more: Any, **named: Any) -> torch.Tensor:
        if more or named or states.dtype != weight.dtype:
            return type(module).forward(module, states, *more, **named)
        return kernels.rms_norm(states, weight, epsilon)

    probe = random(weight, 1, 2, weight.shape[-1]) + 1
    return forward if weight.dim() == 1 and agree(forward, module.forward, probe) else None


def _attention(module: Any) -> Callable[..., Any] | None:
    """Its own `forward`, with another rotary function among the globals that it sees."""
    code: Any = type(module).forward
    if not isinstance(code, FunctionType) or _ROTARY not in code.__code__.co_names:
        return None
    original, width = code.__globals__.get(_ROTARY), getattr(module, "head_dim", None)
    if original is None or not isinstance(width, int):
        return None

    def rotate(*args: Any, **named: Any) -> Any:
        if len(args) == 4 and not named:
            query, key, cos, _ = args
            usual = query.dim() == 4 and cos.dim() == 3 and query.dtype == key.dtype == cos.dtype
            whole = query.shape[-1] == key.shape[-1] == cos.shape[-1]
            if usual and whole and query.stride(3) == key.stride(3) == 1:
                return kernels.rotate(*args)
        return original(*args, **named)

    like = next(module.parameters())
    probe = [random(like, 1, heads, 3, width) for heads in (2, 1)]
    if not agree(rotate, original, *probe, *random(like, 2, 1, 3, width)):
        return None
    names = {**code.__globals__, _ROTARY: rotate}
    copy = FunctionType(code.__code__, names, None, code.__defaults__, code.__closure__)
    copy.__kwdefaults__ = code.__kwdefaults__
    return MethodType(copy, module)


def _router(module: Any) -> Callable[..., Any] | None:
    state = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    if not type(module).__name__.endswith("TopKRouter") or list(state) != ["weight"]:
        return None

    def forward(states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits = linear(states.reshape(-1, states.shape[-1]), module.weight)
        normalise = bool(getattr(module, "norm_topk_prob", True))
        return logits, *kernels.route(logits, module.top_k, normalise)

    def untied(function: Callable[..., Any], states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits, shares, chosen = function(states)
        return logits, shares, logits.gather(1, chosen)

    probe = random(module.weight, 8, module.weight.shape[-1])
    agrees = agree(partial(untied, forward), partial(untied, module.forward), probe)
    return forward if agrees else None


def _experts(module: Any) -> Callable[..., Any] | None:
    traits = [getattr(module, name, None) for name in ("has_gate", "has_bias", "is_transposed")]
    if traits != [True, False, False] or module._apply_gate.__name__ != "_default_apply_gate":
        return None
    gate_up, down = module.gate_up_proj, module.down_proj
    if not (gate_up.is_contiguous() and down.is_contiguous() and down.dtype.itemsize > 1):
        return None

    def forward(states: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        if states.dtype != down.dtype:
            return type(module).forward(module, states, chosen, shares)
        mix = kernels.experts if len(states) <= kernels.MOST_EXPERT_ROWS else grouped_experts
        return mix(states, chosen, shares, gate_up, down)

    return forward if agree(silu, module.act_fn, random(down, 256)) else None
