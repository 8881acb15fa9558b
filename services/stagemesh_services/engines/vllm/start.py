"""Starts vLLM's `AsyncLLM` from a stage's arguments, or says why it cannot."""

from __future__ import annotations

import dataclasses
import os
import socket
import tempfile
from pathlib import Path
from typing import Any

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from stagemesh.errors import invalid, unknown_name
from stagemesh.limits import MIB
from stagemesh.telemetry import metrics
from stagemesh_services.engines.hooks import HookSettings
from stagemesh_services.engines.vllm import flashinfer
from stagemesh_services.engines.vllm.channel import FOLDER_VARIABLE
from stagemesh_services.engines.vllm.lifeline import Lifelines

_DEFAULTS = {
    "enable_prompt_embeds": True,
    "load_format": "safetensors",
    "disable_log_stats": True,
}
# The stage owns the tokenizer and the sampling defaults.
_FIXED = {
    "skip_tokenizer_init": True,
    "generation_config": "vllm",
    "worker_cls": "stagemesh_services.engines.vllm.worker.Worker",
}
_SCHEDULER = "stagemesh_services.engines.vllm.scheduler.with_grammars"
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


class _BatchSizes(StatLoggerBase):
    def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
        self._histogram = metrics.ENGINE_BATCH_SIZE.labels("vllm")

    def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
        if scheduler_stats is not None and scheduler_stats.num_running_reqs:
            self._histogram.observe(scheduler_stats.num_running_reqs)

    def log_engine_initialized(self) -> None:
        pass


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
    return (
        _DEFAULTS | spread | model_defaults | given | _FIXED | (_FIXED_FOR_HOOKS if hooks else {})
    )


def start(
    checkpoint: str,
    device: str,
    given: dict[str, Any],
    model_defaults: dict[str, Any],
    models: dict[str, str],
    hooks: HookSettings,
    lifelines: Lifelines,
) -> tuple[Any, socket.socket | None]:
    """The engine and, if there are hooks, the socket on which their outputs come."""
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    arguments = engine_arguments(given, model_defaults, hooks, gpus)
    if device == "cpu" and not current_platform.is_cpu():
        raise invalid("this build of vLLM needs a GPU, and the stage has none; use `engine: torch`")
    flashinfer.refuse_if_asked_for(arguments)
    _set_environment(bool(hooks))
    from stagemesh_services.engines.vllm.worker import register_models  # needs a platform

    register_models(models)
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/channel")
        listener.listen()
        # Not in additional_config, which is part of the key of vLLM's compilation cache.
        os.environ[FOLDER_VARIABLE] = folder
        ours = {"models": models, "hooks": dataclasses.asdict(hooks)}
        arguments["additional_config"] = arguments.get("additional_config", {}) | {
            "stagemesh": ours
        }
        try:
            with lifelines.tying_new_children():
                llm = _start_llm(AsyncEngineArgs(model=checkpoint, **arguments))
        except Exception as error:
            lifelines.cut()
            cause = Path(folder, "cause")
            reason = cause.read_text() if cause.exists() else error
            raise invalid(f"vLLM could not start: {reason}") from error
        return llm, listener.accept()[0] if hooks else None


def _start_llm(args: Any) -> Any:
    config = args.create_engine_config(UsageContext.ENGINE_CONTEXT)
    # Only now, since vLLM chooses a scheduler for some models unless it is given one.
    config.additional_config["stagemesh"]["scheduler"] = config.scheduler_config.scheduler_cls
    config.scheduler_config.scheduler_cls = _SCHEDULER
    return AsyncLLM.from_vllm_config(
        config,
        stat_loggers=[_BatchSizes],
        enable_log_requests=args.enable_log_requests,
        disable_log_stats=args.disable_log_stats,
    )


def _set_environment(hooks: bool) -> None:
    # A fork would copy gRPC's threads' locks.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # vLLM's processes talk among themselves, on every interface unless told otherwise.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if hooks:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # They read the first runner's batch.
