"""The voices that a pipeline speaks in, and which of them each of OpenAI's names means."""

from __future__ import annotations

from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.options import declarer
from stagemesh_coordinator.tasks.roles import Roles, TaskRole

# Programs written for OpenAI must name one of these. Its first six come first, since more programs
# offer them. Add only at the end: a name's place decides whose voice it is.
_OPENAI_VOICES = (
    *("alloy", "echo", "fable", "onyx", "nova", "shimmer"),
    *("ash", "ballad", "coral", "sage", "verse", "marin", "cedar"),
)
_DEFAULT = _OPENAI_VOICES[0]


def voice_names(roles: Roles, role: TaskRole) -> list[str]:
    """Where no stage names its voices, there is only the default one to offer."""
    stage = declarer(role, "voice")
    ours = roles.choices(stage, "voice") if stage else []
    return [str(each) for each in ours] or [_DEFAULT]


def own_voice(fields: BodyFields, roles: Roles, role: TaskRole) -> dict[str, str]:
    """Takes `voice`, and gives the parameter for the stage. The default voice needs none."""
    voice = fields.take("voice", (str, dict), _DEFAULT)
    if isinstance(voice, dict):
        voice = BodyFields(voice, fields.path("voice")).take("id", str)
    stage = declarer(role, "voice")
    ours = roles.choices(stage, "voice") if stage else []
    if voice in ours:
        return {"voice": voice}
    if voice in _OPENAI_VOICES:
        place = _OPENAI_VOICES.index(voice)
        return {"voice": ours[place % len(ours)]} if ours and place else {}
    if stage and not ours:  # Only the stage knows them.
        return {"voice": voice}
    path, names = fields.path("voice"), ", ".join(voice_names(roles, role))
    raise ApiError(f"'{path}' must be one of {names}, or one of OpenAI's; got {voice!r:.80}", path)
