"""The process that `stagemesh check` starts: a worker's checks of a stage, with nothing loaded.

Each setting is tried alone, so that every mistake is found, and with its line.
"""

from __future__ import annotations

import difflib
import dis
import faulthandler
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from stagemesh.errors import MeshError, invalid, unknown_name
from stagemesh.pipeline.document import Keys
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.importing import import_target
from stagemesh.pipeline.spec import Pipeline, Stage
from stagemesh.process.children import Parent
from stagemesh_services.engines.choice import has_vllm, offer_of
from stagemesh_services.worker import loading

# Where a setting is written, and a call that raises if it is wrong, or returns a warning.
Trial = tuple[Keys, Callable[[], str | None]]


def _findings(pipeline: Pipeline, name: str) -> Iterator[tuple[Keys, str, bool]]:
    """Where, what, and whether it is an error."""
    try:
        for keys, trial in _trials(pipeline, pipeline.stages[name]):
            try:
                if warning := trial():
                    yield keys, warning, False
            except (MeshError, TypeError) as error:
                yield keys, error.message if isinstance(error, MeshError) else str(error), True
    except (PipelineError, ImportError) as error:
        yield ("stages", name, "uses"), f"not checked: {loading.explain(error)}", False


def _offer(pipeline: Pipeline, stage: Stage) -> dict[str, Any]:
    """What the stage's code says of its engine, if it can be imported."""
    try:
        target = import_target(stage.uses, pipeline.folder)
        plugin = stage.plugin and import_target(stage.plugin.uses, pipeline.folder)
    except PipelineError:
        return {}
    return {"offer": offer_of(loading.declared_by(target, "args"), plugin)}


def _trials(pipeline: Pipeline, stage: Stage) -> Iterator[Trial]:
    at, target = ("stages", stage.name), import_target(stage.uses, pipeline.folder)
    plugin = stage.plugin and import_target(stage.plugin.uses, pipeline.folder)
    yield (*at, "uses"), partial(_try_params, stage.uses, target, {}, plugin)
    for key, value in stage.params.items():
        yield (*at, "params", key), partial(_try_params, stage.uses, target, {key: value}, plugin)
    bare = Stage(stage.name, stage.uses, devices=stage.devices)
    keys: dict[str, Any] = {key: getattr(stage, key) for key in ("model", "engine", "revision")}
    keys["plugin"] = stage.plugin and replace(stage.plugin, args={})
    for key, value in keys.items():
        yield (*at, key), partial(_try_args, replace(bare, **{key: value}), target, plugin)
    for key, value in stage.args.items():
        engine = stage.args.get("engine", "auto") if stage.engine == "auto" else stage.engine
        alone = replace(bare, engine=engine, revision=stage.revision, args={key: value})
        yield (*at, "args", key), partial(_try_args, alone, target, None)
    for key, value in stage.plugin.args.items() if stage.plugin else ():
        yield (*at, "plugin", "args", key), partial(_try_part, "", plugin, {key: value})
    for index, edge in enumerate(pipeline.edges):
        for side, owner in (("send", edge.source), ("receive", edge.target)):
            if owner == stage.name and (spec := getattr(edge, side)):
                check = partial(_try_part, spec.uses, import_target(spec.uses, pipeline.folder))
                yield ("edges", index, side), partial(check, {})
                for key, value in spec.args.items():
                    yield ("edges", index, side, "args", key), partial(check, {key: value})


def _try_part(uses: str, target: Any, args: dict[str, Any]) -> None:
    """A plugin or a transform. A function gets its `args` as params."""
    if isinstance(target, type):
        loading.checked_args(target, args)
    else:
        loading.as_code(uses, target, args)


def _try_params(uses: str, target: Any, params: dict[str, Any], plugin: Any) -> str | None:
    if not isinstance(target, type):
        loading.as_code(uses, target, params, plugin)
    elif _sets_params_when_made(target):
        return "not checked: the class sets `params` when it is made" if params else None
    elif isinstance(getattr(target, "params", None), Mapping):
        loading.checked_params(uses, target, params, plugin)
    return None


def _sets_params_when_made(stage: type) -> bool:
    """Then only an instance knows them."""
    members = [each for base in stage.__mro__ for each in vars(base).values()]
    code = map(dis.get_instructions, filter(inspect.isfunction, members))
    return any((op.opname, op.argval) == ("STORE_ATTR", "params") for ops in code for op in ops)


def _try_args(stage: Stage, target: Any, plugin: Any) -> str | None:
    args, declared = loading.stage_args(stage, target, plugin), loading.declared_by(target, "args")
    can_use_vllm = "engine" in declared and "vllm" in declared["engine"].choices
    is_open = stage.engine == "auto" and set(stage.devices) != {"cpu"}
    may_get_vllm = is_open and bool((offer := offer_of(declared)) and offer.takes_vllm)
    for name in stage.args.keys() - declared.keys():
        # vLLM would be given this name, but has none so like one of the stage's own.
        if difflib.get_close_matches(name, declared, cutoff=0.8):
            raise invalid(unknown_name("argument", name, declared))
        if (may_get_vllm or (can_use_vllm and stage.engine == "vllm")) and has_vllm():
            from stagemesh_services.engines.hooks import HookSettings
            from stagemesh_services.engines.vllm.start import engine_arguments

            engine_arguments(stage.args, {}, HookSettings(), gpus=1)
    try:
        loading.checked_args(target, args)
    except MeshError as error:
        # The machine that serves it may have what this one lacks.
        if not may_get_vllm:
            raise
        loading.checked_args(target, {**args, "engine": "vllm"})
        return f"it needs a GPU and vLLM, since the torch engine refuses it: {error.message}"
    return None


if __name__ == "__main__":
    parent, nowhere = Parent(), os.open(os.devnull, os.O_WRONLY)
    for each in parent.settings["stages"]:
        # It needs no GIL, and unlike an alarm it works on Windows.
        faulthandler.dump_traceback_later(parent.settings["seconds"], exit=True, file=nowhere)
        findings = list(_findings(parent.pipeline, each))
        parent.tell(findings=findings, **_offer(parent.pipeline, parent.pipeline.stages[each]))
