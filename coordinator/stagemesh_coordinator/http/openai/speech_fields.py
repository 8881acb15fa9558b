"""The fields of /v1/audio/speech that steer the voice, from each server's words to the stage's."""

from __future__ import annotations

import re
from typing import Any

from stagemesh_coordinator.mesh.voice_choice import stock_name
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.options import Params, cloner, declarer, stage_params
from stagemesh_coordinator.tasks.roles import Roles, TaskRole
from stagemesh_coordinator.tasks.sound import RATE
from stagemesh_coordinator.tasks.voices import own_voice

_OPENAI = {"speed": 1, "instructions": ""}
# vLLM-Omni's and SGLang-Omni's. To ignore one would give a sound that nobody asked for.
_OTHERS: dict[str, Any] = {
    "extra_params": {},
    "language": "",
    "max_tokens": None,
    "non_streaming_mode": None,
    "ref_audio": None,
    "ref_text": "",
    "sample_rate": RATE,
    "speaker_embedding": [],
    "stage_params": {},
    "word_timestamps": False,
}
# OpenAI's Agents SDK sends this unless told otherwise. It asks for what every voice does anyway.
_JUST_READ = re.compile(
    r"You will receive partial sentences\. Do not complete the sentence,? just read out the text\."
)


def speech_params(
    fields: BodyFields, roles: Roles, role: TaskRole, names: dict[str, str]
) -> Params:
    """Takes all the remaining fields. `names` learns what the client called a renamed one."""
    rest = fields.rest

    def is_ours(name: str) -> bool:
        """A stage that declares one of these names has its own meaning for it."""
        return name in rest and not declarer(role, name)

    if is_ours("speaker"):
        _read_speaker(fields, names)
    rest.update(own_voice(fields, roles, role))
    instructions = fields.take("instructions", str, "")
    if instructions.strip() and not _JUST_READ.fullmatch(instructions):
        rest["instructions"] = instructions
    if is_ours("language") and str(rest["language"]).lower() == "auto":
        del rest["language"]
    if is_ours("max_new_tokens"):
        rest["max_tokens"], names["max_tokens"] = rest.pop("max_new_tokens"), "max_new_tokens"
    if rest.get("top_k") == -1:  # Other servers' way to say that there is none.
        rest["top_k"] = 0
    if is_ours("references") and rest.pop("references"):
        raise unsupported("references", "send one recording as ref_audio, with its ref_text")
    if is_ours("task_type"):
        _check_task(fields.take("task_type", str), role)
    # To the mesh, an empty one asks for a registered voice without its words.
    if rest.get("ref_text") == "":
        del rest["ref_text"]
    if is_ours("x_vector_only_mode") and fields.take("x_vector_only_mode", bool):
        if not cloner(role):
            raise unsupported("x_vector_only_mode", "no stage clones a voice")
        rest["ref_text"] = ""
    return stage_params(fields, role, _OPENAI | _OTHERS)


def _read_speaker(fields: BodyFields, names: dict[str, str]) -> None:
    """OpenAI's clients have to send some `voice` beside it."""
    speaker = fields.take("speaker", str)
    voice = fields.rest.get("voice", speaker)
    if voice != speaker and not (isinstance(voice, str) and stock_name(voice)):
        raise ApiError("give either 'speaker' or 'voice', not both", "speaker")
    fields.rest["voice"], names["voice"] = speaker, "speaker"


def _check_task(task: str, role: TaskRole) -> None:
    """The checkpoint decides it, so it can only be confirmed."""
    has_presets = bool(declarer(role, "voice"))
    does = {
        "Base": bool(cloner(role)),
        "CustomVoice": has_presets,
        "VoiceDesign": bool(declarer(role, "instructions")) and not has_presets,
    }
    if not does.get(task):
        able = " or ".join(name for name in does if does[name]) or "none of them"
        raise unsupported("task_type", f"got {task!r:.80}, and this pipeline does {able}")
