"""From a `uses` to the code that it names."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
import symtable
import sys
import traceback
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from stagemesh.errors import unknown_name
from stagemesh.pipeline import builtins
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.spec import CodeSpec, Pipeline

# Starts the name of what a vLLM-Omni file asks for and we do not have.
UNIMPLEMENTED = "unimplemented."
# Built-in names that a package was free to register under an earlier release, and so keeps.
_LATER_NAMES = ("detector",)


def import_target(uses: str, folder: Path | None) -> Any:
    """The stage or transform. `folder` joins the import path, as a script's own folder does."""
    module_name, attributes = _resolve(uses)
    if ":" in uses:
        # Only the top name, since a package may make its submodules when it is imported.
        top = module_name if module_name.endswith(".py") else module_name.partition(".")[0]
        _find_module(uses, top, folder)
        if folder and str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    try:
        target = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise PipelineError(_import_failure(uses, error)) from error
    for attribute in attributes:
        if not hasattr(target, attribute):
            raise _no_such_name(uses, attribute, dir(target))
        target = getattr(target, attribute)
    if not callable(target):
        raise PipelineError(f"'{uses}' is a {type(target).__name__}, not a function or a class")
    return target


def check_target(uses: str, folder: Path | None) -> None:
    """Raises PipelineError where `uses` surely names nothing. Runs none of its code."""
    module_name, attributes = _resolve(uses)
    if ":" not in uses:
        return
    origin = _find_module(uses, module_name, folder).origin
    if not origin or not origin.endswith(".py") or not Path(origin).is_file():
        return
    try:
        source = importlib.util.decode_source(Path(origin).read_bytes())
        table = symtable.symtable(source, origin, "exec")
    except (OSError, SyntaxError, ValueError) as error:
        raise PipelineError(f"cannot import '{uses}': {type(error).__name__}: {error}") from None
    names = list(table.get_identifiers())
    # These can define a name that the source does not spell out.
    dynamic = any(sign in source for sign in ("import *", "__getattr__", "globals()"))
    if attributes[0] not in names and not dynamic:
        raise _no_such_name(uses, attributes[0], names)


def source_of(uses: str, folder: Path | None) -> list[Path]:
    """The file of the module that `uses` names, if it has one."""
    origin = _find_module(uses, _resolve(uses)[0], folder).origin
    return [Path(origin)] if origin else []


def code_of(pipeline: Pipeline, name: str) -> list[CodeSpec]:
    """All that a stage's worker runs: the stage, its plugin and its transforms."""
    stage = pipeline.stages[name]
    specs = [CodeSpec(stage.uses, stage.args), stage.plugin]
    specs += [edge.receive for edge in pipeline.edges_into(name)]
    specs += [edge.send for edge in pipeline.edges_from(name)]
    return [spec for spec in specs if spec]


def unimplemented(uses: str) -> str | None:
    """What to tell the user, if `uses` only holds the place of something that we do not have."""
    if not uses.startswith(UNIMPLEMENTED) or ":" in uses:
        return None
    return (
        f"'{uses.removeprefix(UNIMPLEMENTED)}' has no implementation here, and code written for"
        " vLLM-Omni is never run; write a stage or transform and name it as module:name"
    )


def _resolve(uses: str) -> tuple[str, list[str]]:
    if missing := unimplemented(uses):
        raise PipelineError(missing)
    builtin = builtins.builtin("stages")
    is_taken = uses in _LATER_NAMES and uses in builtins.registered("stages")
    if ":" in uses or (uses in builtin and not is_taken):
        module_name, _, name = builtin.get(uses, uses).partition(":")
        return module_name, name.split(".")
    registered = builtins.registered("stages")
    if entry := registered.get(uses):
        return entry.module, entry.attr.split(".") if entry.attr else []
    message = unknown_name("`uses`", uses, sorted({*builtin, *registered}))
    raise PipelineError(f"{message} (code of your own is written module:name)")


def _find_module(uses: str, module_name: str, folder: Path | None) -> ModuleSpec:
    """Unlike importlib.util.find_spec, this does not import the packages on the way."""
    importlib.invalidate_caches()
    top, *rest = module_name.split(".")
    beside = PathFinder.find_spec(top, [str(folder)]) if folder else None
    loaded = sys.modules.get(top)
    if beside and beside.origin and loaded:
        other = getattr(loaded, "__file__", None)
        if not other or Path(other).resolve() != Path(beside.origin).resolve():
            raise PipelineError(
                f"cannot import '{uses}': the module name '{top}' is taken by {other or 'Python'};"
                f" rename {beside.origin}"
            )
    if beside and beside.origin:
        spec: ModuleSpec | None = beside
    elif loaded:
        spec = loaded.__spec__ or ModuleSpec(top, None)
    else:
        spec = importlib.util.find_spec(top) or beside
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is None:
        places = f"in {folder} or on the import path" if folder else "on the import path"
        message = f"cannot find '{uses}': there is no module '{module_name}' {places}"
        if module_name.endswith(".py"):
            message += "; leave out .py"
        elif folder and (near := [each.name for each in pkgutil.iter_modules([str(folder)])]):
            message += f" (beside the file: {', '.join(near[:10])})"
        raise PipelineError(message)
    return spec


def _no_such_name(uses: str, name: str, known: list[str]) -> PipelineError:
    public = [each for each in known if not each.startswith("_")]
    return PipelineError(f"cannot find '{uses}': {unknown_name('name', name, public)}")


def _import_failure(uses: str, error: BaseException) -> str:
    missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
    package = missing.partition(".")[0]
    if uses in builtins.builtin("stages") and package and not package.startswith("stagemesh"):
        extra = "vllm" if package == "vllm" else builtins.builtin("extras").get(uses, "models")
        return f"'{uses}' needs the package {package}: pip install 'stagemesh[{extra}]'"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename != __file__ and "importlib" not in frame.filename
    ]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"cannot import '{uses}': {type(error).__name__}: {error}{where}"
