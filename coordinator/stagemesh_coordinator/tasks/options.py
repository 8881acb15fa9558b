"""The one rule for a request's other fields: each is honoured, harmless, or refused by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from itertools import chain
from typing import Any

from stagemesh.limits import MAX_PARAM_FILES_BYTES, MIB
from stagemesh_coordinator.mesh.declared import Declared
from stagemesh_coordinator.tasks.data_urls import from_data_url
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.roles import TaskRole
from stagemesh_coordinator.tasks.spelling import as_kind, sendable

Params = dict[str, dict[str, Any]]

# What steers a transcriber, each with the value that would not.
TRANSCRIPTION_HINTS = {"language": "", "languages": [], "prompt": "", "keywords": []}

_MAX_FIELDS = 256
_KINDS = {kind.__name__: kind for kind in (bool, int, float, list, dict)}
# How alike two names are when one is the other, misspelt.
_TYPO = 0.9


def stage_params(fields: BodyFields, role: TaskRole, neutral: Mapping[str, Any]) -> Params:
    """`neutral` has the fields that would change the result, each with the value that would not.

    A field that is neither there nor declared is a label or another server's own, and is dropped.
    """
    by_stage = fields.child("params", {})
    params = {
        stage: {
            name: sendable(value, f"params.{stage}.{name}"[:200])
            for name, value in by_stage.take(stage, dict).items()
        }
        for stage in list(by_stage.rest)
    }
    if len(fields.rest) > _MAX_FIELDS:
        raise ApiError(f"the body has more than {_MAX_FIELDS} fields")
    for name, value in fields.rest.items():
        is_neutral = name in neutral and as_kind(value, type(neutral[name])) == neutral[name]
        # A stage that clones need not declare `voice`: the mesh turns the name into a recording.
        if stage := declarer(role, name) or (cloner(role) if name == "voice" else None):
            kind = role.params[stage].get(name, "str")
            # A stage may mean something else by the name, such as a speed of "fast".
            if not (is_neutral and kind == "str" and type(value) is not str):
                value = as_kind(value, _KINDS.get(kind, type(value)))
                params.setdefault(stage, {}).setdefault(name, sendable(value, name))
        elif name in neutral:
            if not is_neutral:
                raise unsupported(name, f"no stage declares it ({_declared(role)})")
        else:
            refuse_typo(name, chain(*role.params.values()), name)
    return params


def refuse_typo(name: str, known: Iterable[str], path: str) -> None:
    if meant := get_close_matches(name[:200], known, 1, _TYPO):
        raise unsupported(path, f"did you mean '{meant[0]}'?")


def declarer(role: TaskRole, name: str) -> str | None:
    return next((stage for stage, declared in role.params.items() if name in declared), None)


def cloner(role: TaskRole) -> str | None:
    """The stage that has the role's voice, if it takes a recording for that."""
    stage = declarer(role, "voice") or declarer(role, "ref_audio")
    return stage if stage and role.params[stage].get("ref_audio") == "bytes" else None


def with_files(params: Params, declared: Declared) -> Params:
    """JSON has no bytes, so a parameter of that type comes as a data URL."""
    read = dict(params)
    for stage, values in params.items():
        for name in declared[stage].files:
            if isinstance(url := values.get(name), str):
                if len(data := from_data_url(url, name)[0]) > MAX_PARAM_FILES_BYTES:
                    message = f"'{name}' is over the limit of {MAX_PARAM_FILES_BYTES // MIB} MiB"
                    raise ApiError(message, name, 413)
                read[stage] = read[stage] | {name: data}
    return read


def _declared(role: TaskRole) -> str:
    return "; ".join(
        f"'{stage}' takes {', '.join(names) or 'none'}" for stage, names in role.params.items()
    )
