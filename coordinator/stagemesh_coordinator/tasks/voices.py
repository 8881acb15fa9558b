"""A route's `voice`, as a parameter for the stage that speaks."""

from __future__ import annotations

from typing import Any

from stagemesh_coordinator.mesh.voice_choice import DEFAULT, dealt, preset, stock_name
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.options import cloner, declarer
from stagemesh_coordinator.tasks.roles import Roles, TaskRole


def presets(roles: Roles, role: TaskRole) -> list[Any]:
    stage = declarer(role, "voice")
    return roles.choices(stage, "voice") if stage else []


def own_voice(fields: BodyFields, roles: Roles, role: TaskRole) -> dict[str, str]:
    """Takes `voice`, and gives the parameter for the stage. The default voice needs none."""
    voice = fields.take("voice", (str, dict), DEFAULT)
    if isinstance(voice, dict):
        voice = BodyFields(voice, fields.path("voice")).take("id", str)
    ours = presets(roles, role)
    if (own := preset(voice, ours)) is not None:
        return {"voice": own}
    if cloner(role):  # The name may be a registered voice's, which the mesh looks up.
        return {} if voice == DEFAULT else {"voice": voice}
    stock = stock_name(voice)
    if declarer(role, "voice") and not ours and voice != stock:  # Only the stage knows them.
        return {"voice": voice}
    if stock:
        return dealt(stock, ours)
    path, names = fields.path("voice"), ", ".join(map(str, ours)) or DEFAULT
    raise ApiError(f"'{path}' must be one of {names}, or one of OpenAI's; got {voice!r:.80}", path)
