"""Reads and shows `turn_detection`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from stagemesh_coordinator.http.openai.realtime.unknown import refuse_unknown
from stagemesh_coordinator.live.settings import Detection
from stagemesh_coordinator.tasks.errors import in_clients_words, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields

# Each field's name in a Detection, and its type.
_OF_BOTH = {"create_response": ("answers", bool), "interrupt_response": ("interrupts", bool)}
_OF_SILENCE = {
    "threshold": ("threshold", float),
    "prefix_padding_ms": ("prefix_padding_ms", int),
    "silence_duration_ms": ("silence_ms", int),
    "idle_timeout_ms": ("idle_timeout_ms", int),
}
_LONGEST_WAIT_MS = {"low": 8000, "medium": 4000, "high": 2000, "auto": 4000}
_TYPES = ("server_vad", "semantic_vad")


def read_detection(old: Detection | None, given: Any, path: str) -> Detection | None:
    """A new type starts from its defaults, and a null puts back a field's default."""
    if given is None:
        return None
    fields, usual = BodyFields(given, path), Detection()
    semantic = fields.choice("type", _TYPES, _type(old or usual)) == "semantic_vad"
    if old is None or old.semantic != semantic:
        old = Detection(semantic=semantic)
    known = _OF_BOTH if semantic else _OF_BOTH | _OF_SILENCE
    changes = {
        ours: fields.take(name, kind, getattr(usual, ours))
        for name, (ours, kind) in known.items()
        if name in given
    }
    if semantic and "eagerness" in given:
        eagerness = fields.choice("eagerness", _LONGEST_WAIT_MS, "auto")
        changes["max_silence_ms"] = _LONGEST_WAIT_MS[eagerness]
    for name in fields.rest:
        if name in (*_OF_SILENCE, "eagerness"):
            raise unsupported(fields.path(name), f"it is no field of {_type(old)}")
    refuse_unknown(fields, "type", *(("eagerness",) if semantic else ()), *known)
    with in_clients_words({ours: fields.path(name) for name, (ours, _) in known.items()}, path):
        return replace(old, **changes)


def shown_detection(detection: Detection | None) -> dict[str, Any] | None:
    if detection is None:
        return None
    known = _OF_BOTH if detection.semantic else _OF_BOTH | _OF_SILENCE
    shown = {name: getattr(detection, ours) for name, (ours, _) in known.items()}
    if detection.semantic:
        waits = _LONGEST_WAIT_MS.items()
        shown["eagerness"] = next(name for name, ms in waits if ms == detection.max_silence_ms)
    return {"type": _type(detection), **shown}


def _type(detection: Detection) -> str:
    return "semantic_vad" if detection.semantic else "server_vad"
