"""The one rule for a request's other fields: each is honoured, harmless, or refused by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from itertools import chain
from typing import Any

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
        if stage := declarer(role, name):
            kind = role.params[stage][name]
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


def _declared(role: TaskRole) -> str:
    return "; ".join(
        f"'{stage}' takes {', '.join(names) or 'none'}" for stage, names in role.params.items()
    )
