"""Turns a stage's entry in the pipeline into code that can be called."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stagemesh.chunk import Chunk
from stagemesh.params import Param, resolve
from stagemesh.pipeline.importing import import_target
from stagemesh.pipeline.load import model_location
from stagemesh.pipeline.spec import CodeSpec, Pipeline
from stagemesh.request import Request

_TASKS = ("chat", "transcribe", "speak", "draw")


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


def load_stage(pipeline: Pipeline, name: str, device: str) -> LoadedStage:
    """Blocks for as long as the model takes to load."""
    stage = pipeline.stages[name]

    def load_transform(transform: CodeSpec) -> Code:
        target = import_target(transform.uses, pipeline.folder)
        if isinstance(target, type):
            return _code(transform.uses, target(None, device, _copied(transform.args)), {})
        return _code(transform.uses, target, transform.args)

    # Transforms first: a typo there should not cost a model's loading time.
    receive = {e.source: load_transform(e.receive) for e in pipeline.edges_into(name) if e.receive}
    send = {e.target: load_transform(e.send) for e in pipeline.edges_from(name) if e.send}
    target = import_target(stage.uses, pipeline.folder)
    args = _copied(stage.args)
    if stage.engine != "auto":
        args["engine"] = stage.engine
    if stage.plugin:
        import_target(stage.plugin.uses, pipeline.folder)  # From now on it needs no folder.
        args["plugin"] = stage.plugin
    if isinstance(target, type):
        import ml_dtypes  # noqa: F401 - a model will need it, and importing it takes a while

        target = target(model_location(pipeline, stage), device, args)
    elif args or stage.model:
        raise TypeError(
            f"'{stage.uses}' is a function, so nothing would read its model, engine, plugin or "
            "args; use params, or make it a class"
        )
    return LoadedStage(_code(stage.uses, target, stage.params), receive, send, device)


def _code(uses: str, function: Any, defaults: Mapping[str, Any]) -> Code:
    body = function if inspect.isroutine(function) else type(function).__call__
    if not callable(function) or not _may_be_async_generator(body):
        raise TypeError(f"'{uses}' must be an `async def` that takes a request and yields chunks")
    declared = getattr(function, "params", None)
    if declared is not None and not (
        isinstance(declared, Mapping) and all(isinstance(p, Param) for p in declared.values())
    ):
        raise TypeError(f"the `params` of '{uses}' must map names to stagemesh.Param")
    kind = getattr(function, "tensors", "numpy")
    if kind not in ("numpy", "torch"):
        raise TypeError(f"the `tensors` of '{uses}' must be 'numpy' or 'torch', got {kind!r}")
    if kind == "torch":
        import torch  # noqa: F401 - now, not in the middle of the first request
    tasks = getattr(function, "openai_tasks", ())
    if not isinstance(tasks, tuple | list) or not all(task in _TASKS for task in tasks):
        raise TypeError(f"the `openai_tasks` of '{uses}' must be a tuple of some of {_TASKS}")
    code = Code(function, defaults, declared, kind == "torch", tuple(tasks))
    code.params({})
    return code


def _may_be_async_generator(function: Any) -> bool:
    # A plain function may still return one, as a decorator's wrapper does.
    return not (inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function))
