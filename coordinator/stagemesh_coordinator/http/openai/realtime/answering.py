"""The fields that say how to answer, which a session and a single response have alike."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any

from stagemesh_coordinator.http.openai.realtime.audio import Format
from stagemesh_coordinator.http.openai.realtime.unknown import refuse_unknown
from stagemesh_coordinator.http.openai.responses.reading import read_function, read_tool_choice
from stagemesh_coordinator.live.settings import Reply
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.options import refuse_typo
from stagemesh_coordinator.tasks.spelling import sendable

Json = dict[str, Any]

# What the session's words are called here.
NAMES = {
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "modalities": "output_modalities",
    "voice": "audio.output.voice",
    "speed": "audio.output.speed",
}
# The beta protocol's fields. Dropping one would leave its sender with the wrong sound.
_BETA = {
    "modalities": "output_modalities",
    "voice": "audio.output.voice",
    "speed": "audio.output.speed",
    "output_audio_format": "audio.output.format",
    "input_audio_format": "audio.input.format",
    "input_audio_transcription": "audio.input.transcription",
    "input_audio_noise_reduction": "audio.input.noise_reduction",
    "turn_detection": "audio.input.turn_detection",
    "max_response_output_tokens": "max_output_tokens",
}
# Any other name is taken for a stage's parameter, but these can only be slips.
_MISPLACED = {
    "tool": "tools",
    "transcription": "session.audio.input.transcription",
    "noise_reduction": "session.audio.input.noise_reduction",
    "truncation": "session.truncation",
}
_FIELDS = ("instructions", "output_modalities", "max_output_tokens", "tool_choice", "truncation")
_SPEEDS = (0.25, 1.5)
_MOST_TOKENS = 2**31
_MOST_FIELDS = 256


@dataclass(frozen=True)
class Answering:
    spoken: bool
    instructions: str = ""
    # OpenAI's name for the pipeline's default.
    voice: str = "alloy"
    speed: float = 1.0
    format: Format = field(default_factory=Format)
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json = "auto"
    max_output_tokens: int | str = "inf"
    # Any other field, as a chat completion takes it.
    others: Json = field(default_factory=dict)

    def changed(self, fields: BodyFields, output: BodyFields, given: Json) -> Answering:
        """Takes all the remaining fields. `output` is their `audio.output`; `given` has nulls."""
        for name in _BETA.keys() & given.keys():
            why = f"it is of the beta protocol; use {_BETA[name]}"
            raise unsupported(fields.path(name), why)
        for name in _MISPLACED.keys() & fields.rest.keys():
            raise unsupported(fields.path(name), f"use {_MISPLACED[name]}")
        if fields.rest.pop("prompt", None):
            raise unsupported(fields.path("prompt"), "no prompts are stored; send instructions")
        new = replace(
            self,
            spoken=_is_spoken(fields, self.modalities),
            instructions=fields.take("instructions", str, self.instructions),
            voice=_voice(output, self.voice),
            speed=_speed(output, self.speed),
            format=Format.read(output.child("format", self.format.shown())),
            tools=_tools(fields) if "tools" in fields.rest else self.tools,
            tool_choice=_tool_choice(fields, self.tool_choice),
            max_output_tokens=_most_tokens(fields, self.max_output_tokens),
        )
        refuse_unknown(output, "voice", "speed", "format")
        refuse_unknown(reasoning := fields.child("reasoning", {}), "effort")
        if effort := reasoning.take("effort", str, None):
            fields.rest["reasoning_effort"] = effort
        refuse_typos(fields, *_FIELDS)
        kept = {name: value for name, value in self.others.items() if name not in given}
        others = {name: _finite(value, fields.path(name)) for name, value in fields.rest.items()}
        return replace(new, others=kept | others)

    @property
    def modalities(self) -> list[str]:
        return ["audio" if self.spoken else "text"]

    def reply(self) -> Reply:
        options = dict(self.others)
        if self.tools:
            options["tools"] = [{"type": "function", "function": each} for each in self.tools]
        if self.tool_choice != "auto":
            options["tool_choice"] = read_tool_choice(self.tool_choice)
        if self.max_output_tokens != "inf":
            options["max_tokens"] = self.max_output_tokens
        return Reply(self.instructions, self.spoken, self.voice, self.speed, options)

    def shown(self) -> Json:
        return {
            "output_modalities": self.modalities,
            "instructions": self.instructions,
            "tools": [{"type": "function", **each} for each in self.tools],
            "tool_choice": self.tool_choice,
            "max_output_tokens": self.max_output_tokens,
        }


def refuse_typos(fields: BodyFields, *known: str) -> None:
    if len(fields.rest) > _MOST_FIELDS:
        path = fields.path("").rstrip(".")
        raise ApiError(f"'{path}' has more than {_MOST_FIELDS} fields", path)
    for name in fields.rest:
        refuse_typo(name, known, fields.path(name))


def _is_spoken(fields: BodyFields, old: list[str]) -> bool:
    """Sound comes with its transcript, so asking for both is asking for sound."""
    wanted = fields.take("output_modalities", list, old)
    if not wanted or any(each not in ("audio", "text") for each in wanted):
        raise unsupported(fields.path("output_modalities"), 'use ["audio"] or ["text"]')
    return "audio" in wanted


def _voice(output: BodyFields, old: str) -> str:
    if isinstance(output.rest.get("voice"), dict):
        return output.child("voice").take("id", str)
    return output.take("voice", str, old)


def _speed(output: BodyFields, old: float) -> float:
    speed, path = output.take("speed", float, old), output.path("speed")
    if not _SPEEDS[0] <= speed <= _SPEEDS[1]:
        message = f"'{path}' must be from {_SPEEDS[0]} to {_SPEEDS[1]}, got {speed!r:.80}"
        raise ApiError(message, path)
    return float(speed)


def _tools(fields: BodyFields) -> list[Json]:
    tools = []
    for each in fields.children("tools"):
        tools.append(read_function(each))
        refuse_unknown(each, "type", "name", "description", "parameters", "strict")
    return _finite(tools, fields.path("tools"))


def _tool_choice(fields: BodyFields, old: str | Json) -> str | Json:
    if "tool_choice" not in fields.rest:
        return old
    if isinstance(fields.rest["tool_choice"], dict):
        return {"type": "function", "name": read_function(fields.child("tool_choice"))["name"]}
    return fields.choice("tool_choice", ("auto", "none", "required"))


def _most_tokens(fields: BodyFields, old: int | str) -> int | str:
    most = fields.take("max_output_tokens", (int, str), old)
    if most != "inf" and not (isinstance(most, int) and 0 < most < _MOST_TOKENS):
        path = fields.path("max_output_tokens")
        raise ApiError(f"'{path}' must be a count of tokens or 'inf', got {most!r:.80}", path)
    return most


def _finite(value: Any, path: str) -> Any:
    """Python reads NaN and 1e999, which no client could read when they come back."""
    value = sendable(value, path := path[:200])
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ApiError(f"'{path}' has a number that is not finite", path) from None
    return value
