"""A gRPC caller's settings, as the session takes them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stagemesh.errors import MeshError
from stagemesh.limits import MAX_PARAMS_BYTES
from stagemesh.v1.chunk_pb2 import Value
from stagemesh.v1.live_pb2 import AnswerSettings, CallSettings
from stagemesh.wire.values import Decoder, tensors_in
from stagemesh_coordinator.live.settings import Detection, Reply, Settings
from stagemesh_coordinator.tasks.errors import ApiError, unsupported


def merged(old: CallSettings, change: CallSettings) -> CallSettings:
    _check_size(change)
    new = CallSettings()
    new.CopyFrom(old)
    new.MergeFrom(change)
    # Protobuf has replaced the whole of each stage's parameters.
    for stage in change.answer.params:
        fields = new.answer.params[stage].fields
        for name in old.answer.params[stage].fields if stage in old.answer.params else ():
            if name not in fields:
                fields[name].CopyFrom(old.answer.params[stage].fields[name])
    _check_size(new)
    return new


def settings_of(chosen: CallSettings, defaults: Settings) -> Settings:
    retention = chosen.retention if chosen.HasField("retention") else defaults.retention
    if retention is not None and not 0 <= retention <= 1:
        raise ApiError(f"'retention' must be from 0 to 1, got {retention}", "retention")
    reply = _reply(chosen.answer, defaults.reply)
    return Settings(
        reply,
        _detection(chosen.turn_detection),
        _transcription(chosen.transcription, defaults),
        None if retention == 1 else retention,
        reply.options["params"] if reply else None,
    )


def _check_size(settings: CallSettings) -> None:
    if settings.ByteSize() > MAX_PARAMS_BYTES:
        message = f"the settings are over the limit of {MAX_PARAMS_BYTES} bytes"
        raise ApiError(message, "settings", 429)


def _reply(chosen: AnswerSettings, default: Reply | None) -> Reply | None:
    if default is None:
        if chosen.ListFields():
            raise ApiError("a call that only transcribes has no settings for answers", "answer")
        return None
    speed = chosen.speed if chosen.HasField("speed") else default.speed
    if not 0 < speed < math.inf:
        raise ApiError(f"'speed' must be above 0, got {speed}", "speed")
    options = _values(chosen.options)
    if "params" in options:
        raise unsupported("options.params", "give them in the field 'params'")
    params = {stage: _values(each.fields) for stage, each in chosen.params.items()}
    return replace(
        default,
        instructions=chosen.instructions,
        spoken=chosen.spoken if chosen.HasField("spoken") else default.spoken,
        voice=chosen.voice or None,
        speed=speed,
        options=options | {"params": {stage: each for stage, each in params.items() if each}},
    )


def _detection(chosen: CallSettings.TurnDetection) -> Detection | None:
    given = {field.name: value for field, value in chosen.ListFields()}
    is_enabled = given.pop("enabled", True)
    given["idle_timeout_ms"] = chosen.idle_timeout_ms or None
    detection = Detection(**given)
    return detection if is_enabled else None


def _transcription(chosen: CallSettings.Transcription, defaults: Settings) -> dict[str, Any] | None:
    options = _values(chosen.options)
    by_default = defaults.transcription is not None
    return options if (chosen.enabled if chosen.HasField("enabled") else by_default) else None


def _values(fields: Mapping[str, Value]) -> dict[str, Any]:
    """Less the nulls, which stand for what has been removed."""
    for name, value in fields.items():
        try:
            if any(True for _ in tensors_in([value])):
                raise unsupported(name, "a call's settings hold no tensors")
        except MeshError as error:
            raise ApiError(f"'{name:.200}': {error.message}", name) from None
    return {name: each for name, each in Decoder().fields(fields).items() if each is not None}
