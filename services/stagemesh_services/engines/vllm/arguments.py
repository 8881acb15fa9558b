"""A stage's arguments as vLLM's, with our defaults and what the stage fixes."""

from __future__ import annotations

import dataclasses
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs

from stagemesh.errors import invalid, unknown_name
from stagemesh.limits import MIB
from stagemesh.pipeline.placement.gpu_memory import KEY as SHARE
from stagemesh.pipeline.placement.gpu_memory import VLLM_DEFAULT
from stagemesh_services.engines.hooks import HookSettings

_LEAST_SHARE = 0.01
_DEFAULTS = {
    "enable_prompt_embeds": True,
    "load_format": "safetensors",
    "disable_log_stats": True,
    "max_model_len": -1,  # the model's own, or as much of it as the cache holds
}
# The stage owns the tokenizer and the sampling defaults.
_FIXED = {
    "skip_tokenizer_init": True,
    "generation_config": "vllm",
    "worker_cls": "stagemesh_services.engines.vllm.worker.Worker",
}
# Hooks must see every position, in Python, in one process, after the step before has ended.
_FIXED_FOR_HOOKS = {
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "async_scheduling": False,
}
_REFUSED_FOR_HOOKS = {
    "speculative_config": None,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
}
# Arguments that both engines take: vLLM's name for each, and the factor.
_SHARED = {
    "max_batch_size": ("max_num_seqs", 1),
    "prefill_tokens": ("max_num_batched_tokens", 1),
    "context_length": ("max_model_len", 1),
    "kv_cache_mib": ("kv_cache_memory_bytes", MIB),
}


def engine_arguments(
    given: dict[str, Any], model_defaults: dict[str, Any], hooks: HookSettings, gpus: int
) -> dict[str, Any]:
    given = dict(given)
    for ours, (theirs, factor) in _SHARED.items():
        if (value := given.pop(ours, None)) is not None:
            if theirs in given:
                raise invalid(f"'{ours}' and '{theirs}' are the same argument; give one")
            given[theirs] = value * factor
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for name in given:
        if name not in known:
            message = unknown_name("vLLM argument", name, [*known, *_SHARED])
            raise invalid(message.partition("; choose from")[0])  # there are hundreds
        if name == "model" or (name in _FIXED and given[name] != _FIXED[name]):
            raise invalid(f"the stage sets vLLM's '{name}' itself")
    for name, value in _REFUSED_FOR_HOOKS.items() if hooks else ():
        if given.get(name, value) != value:
            raise invalid(f"'{name}' cannot be used with a plugin or hidden_states")
    split = not {"pipeline_parallel_size", "data_parallel_size"}.isdisjoint(given)
    spread = {"tensor_parallel_size": gpus} if gpus > 1 and not split else {}
    name = "hf_overrides"
    if name in given and name in model_defaults:  # The family's pick the model's class.
        if not isinstance(given[name], dict):
            raise invalid(f"'{name}' must be a map")
        given[name] = model_defaults[name] | given[name]
    return (
        _DEFAULTS | spread | model_defaults | given | _FIXED | (_FIXED_FOR_HOOKS if hooks else {})
    )


def with_share(arguments: dict[str, Any], held: float) -> dict[str, Any]:
    """vLLM starts only if its share of the GPU is free. The stage itself has `held` of it."""
    if SHARE not in arguments and arguments.get("kv_cache_memory_bytes"):
        return arguments | {SHARE: _LEAST_SHARE}  # It then sizes nothing by the share.
    if not held:
        return arguments
    share = arguments.get(SHARE, VLLM_DEFAULT)
    if share <= held:
        raise invalid(f"`{SHARE}` is {share}, but the stage has {held:.3f} of its GPU without vLLM")
    return arguments | {SHARE: share - held}
