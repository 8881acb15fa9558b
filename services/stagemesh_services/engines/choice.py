"""Which engine a stage's code gets. It needs no torch, so that `check` can ask too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stagemesh.params import Param
from stagemesh.pipeline.placement import engines
from stagemesh.pipeline.placement.engines import Choice, Offer
from stagemesh.pipeline.spec import ENGINES
from stagemesh.plugin import ModelPlugin

# vLLM's runner has no place to call these.
TORCH_HOOKS = ("on_input", "ready")


def offer_of(declared: Mapping[str, Param], plugin: Any = None) -> Offer | None:
    """For a stage that declares these `args`. None if it has no engine of ours."""
    engine = declared.get("engine")
    if engine is None or not engine.choices or not set(engine.choices) <= set(ENGINES):
        return None
    usual = {hook: getattr(ModelPlugin, hook) for hook in TORCH_HOOKS}
    own = (hook for hook, method in usual.items() if getattr(plugin, hook, method) is not method)
    return Offer("vllm" in engine.choices and engine.default != "torch", next(own, ""))


def choose(asked: Any, offer: Offer, device: str) -> Choice:
    return engines.choose(asked, offer, device != "cpu", has_vllm())


def wants_vllm(asked: Any, device: str) -> bool:
    return choose(asked, Offer(), device).engine == "vllm"


def has_vllm() -> bool:
    return engines.has_vllm()
