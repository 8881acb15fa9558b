"""Gives each of a request's remaining fields to the stage that declares it, or refuses it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stagemesh_coordinator.http.body import BodyFields
from stagemesh_coordinator.http.errors import unsupported
from stagemesh_coordinator.http.roles import TaskRole

Params = dict[str, dict[str, Any]]

# They say who calls or how OpenAI should bill and cache, and never change an answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")
# Programs written for OpenAI must name one of these, so each stands for the pipeline's own voice.
_OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"


def stage_params(fields: BodyFields, role: TaskRole, neutral: Mapping[str, Any]) -> Params:
    """`neutral` has the values that ask for nothing, and so need no stage to honour them."""
    by_stage = fields.child("params", {})
    params = {stage: by_stage.take(stage, dict) for stage in list(by_stage.rest)}
    for name, value in fields.rest.items():
        is_neutral = name in neutral and value == neutral[name]
        stage = declarer(role, name)
        # A stage may mean something else by the name, such as a speed of "fast".
        if is_neutral and stage and role.params[stage][name] == "str" and type(value) is not str:
            continue
        if stage:
            params.setdefault(stage, {}).setdefault(name, value)
        elif not is_neutral and name not in _LABELS:
            raise unsupported(name, f"no stage declares it ({_declared(role)})")
    return params


def declarer(role: TaskRole, name: str) -> str | None:
    return next((stage for stage, declared in role.params.items() if name in declared), None)


def own_voice(fields: BodyFields) -> dict[str, str]:
    """The `voice` parameter for a stage, unless it is one of OpenAI's."""
    voice = fields.take("voice", str, None)
    return {} if voice is None or voice in _OPENAI_VOICES.split() else {"voice": voice}


def _declared(role: TaskRole) -> str:
    return "; ".join(
        f"'{stage}' takes {', '.join(names) or 'none'}" for stage, names in role.params.items()
    )
