"""Starts vLLM's `AsyncLLM` from a stage's arguments, or says why it cannot."""

from __future__ import annotations

import os
import socket
import sys
import tempfile
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from stagemesh.errors import invalid
from stagemesh.telemetry import metrics
from stagemesh_services.engines.hooks import HookSettings
from stagemesh_services.engines.vllm import flashinfer
from stagemesh_services.engines.vllm.arguments import engine_arguments, with_share
from stagemesh_services.engines.vllm.channel import FOLDER_VARIABLE
from stagemesh_services.engines.vllm.lifeline import Lifelines
from stagemesh_services.engines.vllm.pickling import dumps

_SCHEDULER = "stagemesh_services.engines.vllm.scheduler.with_grammars"


# Takes the index of one of vLLM's schedulers, and the names of the requests that wait in it.
OnWaiting = Callable[[int, Collection[str]], None]


class _Steps(StatLoggerBase):
    """Hears of each step, on the event loop."""

    def __init__(self, on_waiting: OnWaiting, vllm_config: Any, engine_index: int = 0) -> None:
        self._on_waiting = partial(on_waiting, engine_index)
        self._histogram = metrics.ENGINE_BATCH_SIZE.labels("vllm")

    def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
        if scheduler_stats is None:
            return
        self._on_waiting(scheduler_stats.waiting_lora_adapters)  # See our scheduler's make_stats.
        if scheduler_stats.num_running_reqs:
            self._histogram.observe(scheduler_stats.num_running_reqs)

    def log_engine_initialized(self) -> None:
        pass


def start(
    checkpoint: str,
    device: str,
    given: dict[str, Any],
    model_defaults: dict[str, Any],
    models: dict[str, str],
    hooks: HookSettings,
    lifelines: Lifelines,
    on_waiting: OnWaiting,
) -> tuple[Any, socket.socket | None]:
    """The engine and, if there are hooks, the socket on which their outputs come."""
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    arguments = engine_arguments(given, model_defaults, hooks, gpus)
    if device == "cpu" and not current_platform.is_cpu():
        raise invalid("this build of vLLM needs a GPU, and the stage has none; use `engine: torch`")
    if device != "cpu" and current_platform.is_cpu():
        raise invalid("this vLLM runs on a CPU, and the stage has a GPU; use `engine: torch`")
    if gpus:
        arguments = with_share(arguments, _share_held())
    flashinfer.refuse_if_asked_for(arguments)
    _set_environment(bool(hooks))
    from stagemesh_services.engines.vllm.worker import register_models  # needs a platform

    register_models(models)
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/channel")
        listener.listen()
        # Not in additional_config, which is part of the key of vLLM's compilation cache.
        os.environ[FOLDER_VARIABLE] = folder
        Path(folder, "hooks").write_bytes(dumps(hooks))
        ours = {"models": models}
        arguments["additional_config"] = arguments.get("additional_config", {}) | {
            "stagemesh": ours
        }
        try:
            with lifelines.tying_new_children():
                llm = _start_llm(AsyncEngineArgs(model=checkpoint, **arguments), on_waiting)
        except Exception as error:
            lifelines.cut()
            cause = Path(folder, "cause")
            reason = cause.read_text() if cause.exists() else error
            raise invalid(f"vLLM could not start: {reason}") from error
        return llm, listener.accept()[0] if hooks else None


def engine_config(args: Any) -> Any:
    # For the batch sizes of `vllm serve`, which suit the GPU. Other contexts get small fixed ones.
    return args.create_engine_config(UsageContext.OPENAI_API_SERVER)


def _share_held() -> float:
    """By what the stage has loaded beside the engine, such as encoders."""
    held = torch.cuda.memory_reserved()
    return held and held / torch.cuda.get_device_properties(0).total_memory


def _start_llm(args: Any, on_waiting: OnWaiting) -> Any:
    config = engine_config(args)
    # Only now, since vLLM chooses a scheduler for some models unless it is given one.
    config.additional_config["stagemesh"]["scheduler"] = config.scheduler_config.scheduler_cls
    config.scheduler_config.scheduler_cls = _SCHEDULER
    return AsyncLLM.from_vllm_config(
        config,
        stat_loggers=[partial(_Steps, on_waiting)],
        enable_log_requests=args.enable_log_requests,
        disable_log_stats=args.disable_log_stats,
    )


def _set_environment(hooks: bool) -> None:
    # A fork would copy gRPC's threads' locks.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # vLLM's processes talk among themselves, on every interface unless told otherwise.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if hooks:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # They read the first runner's batch.
