"""Turns a stage's entry in the pipeline into code that can be called."""

from __future__ import annotations

import asyncio
import gc
import inspect
import logging
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stagemesh.chunk import Chunk
from stagemesh.errors import MeshError, invalid
from stagemesh.params import Param, resolve
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.importing import import_target
from stagemesh.pipeline.load import model_location
from stagemesh.pipeline.placement import gpu_memory
from stagemesh.pipeline.placement.devices import Placement
from stagemesh.pipeline.placement.engines import asked_of
from stagemesh.pipeline.spec import CodeSpec, Pipeline, Stage
from stagemesh.request import Request
from stagemesh_services.engines.choice import choose, offer_of
from stagemesh_services.worker import gpu_check
from stagemesh_services.worker.quoted import as_declared, as_vllm_declares

log = logging.getLogger(__name__)

_TASKS = ("chat", "transcribe", "speak", "draw", "complete", "embed", "detect")


@dataclass(frozen=True)
class Code:
    """A stage or a transform, with the parameters that the pipeline gives it."""

    function: Callable[[Request], AsyncGenerator[Chunk, None]]
    defaults: Mapping[str, Any]
    declared: Mapping[str, Param] | None
    as_torch: bool
    tasks: tuple[str, ...] = ()

    def params(self, given: Mapping[str, Any]) -> dict[str, Any]:
        merged = {**_copied(self.defaults), **given}
        return merged if self.declared is None else resolve(self.declared, merged)


def _copied(value: Any) -> Any:
    """So that a request which changes its params changes nobody else's."""
    if isinstance(value, dict):
        return {name: _copied(item) for name, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


@dataclass(frozen=True)
class LoadedStage:
    main: Code
    # By the stage at the edge's other end.
    receive: dict[str, Code]
    send: dict[str, Code]
    device: str

    async def call_hook(self, name: str) -> None:
        """Calls `warmup`, `watch` or `close` where defined, off the loop unless it is async."""
        for code in (self.main, *self.receive.values(), *self.send.values()):
            hook = getattr(code.function, name, None)
            if inspect.iscoroutinefunction(hook):
                await hook()
            elif hook is not None:
                await asyncio.to_thread(hook)


def load_stage(pipeline: Pipeline, name: str, placement: Placement) -> LoadedStage:
    """Blocks for as long as the model takes to load."""
    stage, device = pipeline.stages[name], placement.device
    # Transforms first: a typo there should not cost a model's loading time.
    into = {edge.source: edge.receive for edge in pipeline.edges_into(name) if edge.receive}
    out = {edge.target: edge.send for edge in pipeline.edges_from(name) if edge.send}
    with _imports_unscanned():
        for transform in (*into.values(), *out.values()):
            import_target(transform.uses, pipeline.folder)
        target = import_target(stage.uses, pipeline.folder)
        plugin = stage.plugin and import_target(stage.plugin.uses, pipeline.folder)
    if placement.fault:
        gpu_check.warn_of_cpu(placement.fault)
    if device == "cuda":
        # A build of vLLM for GPUs has no CPU to fall back on.
        device = gpu_check.usable_device(target, placement.needs_gpu or asked_of(stage) == "vllm")

    def load_transform(transform: CodeSpec) -> Code:
        target = import_target(transform.uses, pipeline.folder)
        if isinstance(target, type):
            return as_code(transform.uses, construct(target, None, device, transform.args), {})
        return as_code(transform.uses, target, transform.args)

    receive = {source: load_transform(transform) for source, transform in into.items()}
    send = {consumer: load_transform(transform) for consumer, transform in out.items()}
    args = stage_args(stage, target, plugin)
    if isinstance(target, type):
        if not target.__module__.startswith("stagemesh_services."):  # Ours take bf16 as torch's.
            import ml_dtypes  # noqa: F401 - a model may need it, and importing it takes a while

        args |= _engine_args(declared_by(target, "args"), plugin, args, device, placement)
        target = construct(target, model_location(pipeline, stage), device, args)
    if device == "cuda":
        gpu_check.warn_of_idle_torch()
    return LoadedStage(as_code(stage.uses, target, stage.params, plugin), receive, send, device)


@contextmanager
def _imports_unscanned() -> Iterator[None]:
    """Imports leave next to no garbage, yet a third of their time goes to the search for it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _engine_args(
    declared: Mapping[str, Param],
    plugin: Any,
    args: dict[str, Any],
    device: str,
    placement: Placement,
) -> dict[str, Any]:
    """Settles a stage's engine and its share of the GPU, and logs them."""
    if not (offer := offer_of(declared, plugin)):
        return {}
    choice, more = choose(args.get("engine", "auto"), offer, device), dict[str, Any]()
    if device != "cpu" and choice.engine == "torch" and "torch" in declared["engine"].choices:
        more["engine"] = "torch"  # A `LanguageModel` does not see what its stage declares.
    takes_share = choice.engine == "vllm" or gpu_memory.KEY in declared
    is_planned = device != "cpu" and choice.engine == placement.engine
    if placement.gpu_share and is_planned and takes_share and args.get(gpu_memory.KEY) is None:
        more[gpu_memory.KEY] = placement.gpu_share
    share = device != "cpu" and (args | more).get(gpu_memory.KEY)
    log.info("%s%s", choice, f"; it has {share} of its GPU's memory" if share else "")
    return more


def stage_args(stage: Stage, target: Any, plugin: Any) -> dict[str, Any]:
    """The stage's `args`, with those of its keys that reach it among them."""
    args = dict(stage.args)
    if stage.engine != "auto":
        args["engine"] = stage.engine
    if stage.cpu_weights != "float":
        if "cpu_weights" in declared_by(target, "args"):
            args.setdefault("cpu_weights", stage.cpu_weights)
        else:  # No error, since an override may have put it in a built-in's place.
            log.warning("cpu_weights has no effect, since '%s' does not take it", stage.uses)
    if stage.revision and args.setdefault("revision", stage.revision) != stage.revision:
        raise invalid(f"`revision` is '{stage.revision}' but `args.revision` differs; keep one")
    if stage.plugin:  # It has been imported, so it needs no folder.
        args["plugin"] = CodeSpec(stage.plugin.uses, checked_args(plugin, stage.plugin.args))
    if not isinstance(target, type) and (args or stage.model):
        raise TypeError(
            f"'{stage.uses}' is a function, so nothing would read its model, revision, engine, "
            "plugin or args; use params, or make it a class"
        )
    return args


def explain(error: BaseException) -> str:
    """Why a stage did not load."""
    if isinstance(error, MeshError | PipelineError):
        return error.message
    return f"{type(error).__name__}: {error}"


def construct(stage: type, model: str | None, device: str, args: dict[str, Any]) -> Any:
    return stage(model, device, checked_args(stage, args, device))


def checked_args(owner: Any, given: dict[str, Any], device: str = "cpu") -> dict[str, Any]:
    """`given` with its defaults, if `owner` declares `args`."""
    given, declared = _copied(given), declared_by(owner, "args")
    if not declared:
        return given
    unchecked = {}
    if "plugin" in declared and given.get("plugin") is not None:
        if not isinstance(plugin := given.pop("plugin"), CodeSpec):
            raise invalid("`plugin` is a key of the stage, not one of its args")
        unchecked["plugin"] = plugin
    if _gets_vllm(owner, given, device):
        # vLLM has hundreds of arguments and more formats, and checks those itself.
        theirs = given.keys() - (declared.keys() - {"load_format"})
        unchecked |= as_vllm_declares({name: given.pop(name) for name in theirs})
    return resolve(declared, as_declared(declared, given), "argument") | unchecked


def _gets_vllm(owner: Any, args: Mapping[str, Any], device: str) -> bool:
    declared = declared_by(owner, "args")
    if not (offer := offer_of(declared)) or "vllm" not in declared["engine"].choices:
        return False
    return choose(args.get("engine", "auto"), offer, device).engine == "vllm"


def declared_by(owner: Any, attribute: str) -> Mapping[str, Param]:
    """Code may have an attribute of that name for a purpose of its own."""
    value = getattr(owner, attribute, None)
    is_declaration = isinstance(value, Mapping) and all(type(p) is Param for p in value.values())
    return value if value and is_declaration else {}


def as_code(uses: str, function: Any, defaults: Mapping[str, Any], plugin: Any = None) -> Code:
    body = function if inspect.isroutine(function) else type(function).__call__
    if not callable(function) or not _may_be_async_generator(body):
        raise TypeError(f"'{uses}' must be an `async def` that takes a request and yields chunks")
    defaults, declared = checked_params(uses, function, defaults, plugin)
    kind = getattr(function, "tensors", "numpy")
    if kind not in ("numpy", "torch"):
        raise TypeError(f"the `tensors` of '{uses}' must be 'numpy' or 'torch', got {kind!r}")
    if kind == "torch":
        import torch  # noqa: F401 - now, not in the middle of the first request
    tasks = getattr(function, "openai_tasks", ())
    if not isinstance(tasks, tuple | list) or not all(task in _TASKS for task in tasks):
        raise TypeError(f"the `openai_tasks` of '{uses}' must be a tuple of some of {_TASKS}")
    return Code(function, defaults, declared, kind == "torch", tuple(tasks))


def checked_params(
    uses: str, function: Any, defaults: Mapping[str, Any], plugin: Any = None
) -> tuple[Mapping[str, Any], Mapping[str, Param] | None]:
    """The pipeline's values, and what the code and its plugin declare."""
    declared = getattr(function, "params", None)
    if declared is not None and not (
        isinstance(declared, Mapping) and all(isinstance(p, Param) for p in declared.values())
    ):
        raise TypeError(f"the `params` of '{uses}' must map names to stagemesh.Param")
    if more := declared_by(plugin, "params"):
        if taken := sorted(more.keys() & (declared or {}).keys()):
            raise TypeError(f"'{uses}' and its plugin both declare the parameter '{taken[0]}'")
        declared = declared and {**declared, **more}
    if declared is not None:
        defaults = as_declared(declared, defaults)
        resolve(declared, defaults)
    return defaults, declared


def _may_be_async_generator(function: Any) -> bool:
    # A plain function may still return one, as a decorator's wrapper does.
    return not (inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function))
