"""A session's fields as the protocol has them, and the settings that they stand for."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from stagemesh.limits import MIB
from stagemesh_coordinator.http.openai.realtime.answering import NAMES, Answering, Json
from stagemesh_coordinator.http.openai.realtime.audio import Format
from stagemesh_coordinator.http.openai.realtime.detection import read_detection, shown_detection
from stagemesh_coordinator.http.openai.realtime.unknown import refuse_unknown
from stagemesh_coordinator.live.session import Session
from stagemesh_coordinator.live.settings import Detection, Settings
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.options import TRANSCRIPTION_HINTS

MAX_SETUP_MIB = 1
_INPUT = ("format", "turn_detection", "transcription", "noise_reduction")
# What a client sends back of the session that it was shown, and a label.
_HARMLESS = ("id", "object", "expires_at", "tracing")


@dataclass(frozen=True)
class Setup:
    id: str
    model: str
    expires_at: int
    type: str
    # None if the session was opened only to transcribe.
    answering: Answering | None
    detection: Detection | None
    transcription: Json | None
    retention: float | None
    format: Format = field(default_factory=Format)

    @classmethod
    def of(cls, session: Session) -> Setup:
        settings = session.settings
        return cls(
            session.id,
            session.model,
            round(time.time() + min(session.limits.session_timeout, 2**31)),
            "realtime" if settings.reply else "transcription",
            Answering(settings.reply.spoken) if settings.reply else None,
            settings.detection,
            None if settings.transcription is None else dict(settings.transcription),
            settings.retention,
        )

    def changed(self, given: Json, is_other_model: Callable[[str], bool]) -> Setup:
        """What is absent stays. So does what is null, but for that which null turns off."""

        def check_model(of: BodyFields) -> None:
            if is_other_model(of.take("model", str, "")):
                why = f"this session runs on '{self.model}'; choose another with ?model= in the URL"
                raise unsupported(of.path("model"), why)

        fields = BodyFields({k: v for k, v in given.items() if k not in _HARMLESS}, "session")
        kind = fields.choice("type", ("realtime", "transcription"), self.type)
        if kind == "realtime" and self.answering is None:
            why = "this session only transcribes, as its URL asked or since its model cannot chat"
            raise unsupported("session.type", why)
        check_model(fields)
        if fields.take("include", list, []):
            raise unsupported("session.include", "live transcripts have no logprobs")
        audio = fields.child("audio", {})
        refuse_unknown(audio, "input", *(("output",) if self.answering else ()))
        heard, output = audio.take("input", dict, {}), audio.child("output", {})
        refuse_unknown(input := BodyFields(heard, audio.path("input")), *_INPUT)
        new = replace(
            self,
            type=kind,
            format=Format.read(input.child("format", self.format.shown())),
            retention=_retention(fields, self.retention),
        )
        if kind == "transcription" != self.type and self.transcription is None:
            new = replace(new, transcription={})
        if "turn_detection" in heard:
            wanted, path = input.rest.pop("turn_detection", None), input.path("turn_detection")
            new = replace(new, detection=read_detection(self.detection, wanted, path))
        if (hints := input.take("transcription", dict, None)) is not None:
            check_model(transcription := BodyFields(hints, input.path("transcription")))
            kept = {k: v for k, v in (self.transcription or {}).items() if k not in hints}
            new = replace(new, transcription=kept | _hints(transcription))
        elif "transcription" in heard:
            new = replace(new, transcription=None)
        # A hint, and the session shows that it is off.
        input.child("noise_reduction", {}).choice("type", ("near_field", "far_field"), "far_field")
        if self.answering:
            new = replace(new, answering=self.answering.changed(fields, output, given))
        else:
            refuse_unknown(fields, "type", "audio")
        return new.checked("session")

    def checked(self, path: str) -> Setup:
        if self.size > MAX_SETUP_MIB * MIB:
            what = "has instructions, tools and other fields of"
            raise ApiError(f"'{path}' {what} over the limit of {MAX_SETUP_MIB} MiB", path)
        return self

    @cached_property
    def size(self) -> int:
        others = self.answering and self.answering.others
        return len(json.dumps([self.shown(), others], ensure_ascii=False))

    def settings(self) -> Settings:
        reply = self.answering.reply() if self.answering and self.type == "realtime" else None
        params = self.answering.others.get("params") if self.answering else None
        return Settings(reply, self.detection, self.transcription, self.retention, params)

    @contextlib.contextmanager
    def naming(self, root: str) -> Iterator[None]:
        """Gives the session's refusal of a setting that field's path under `root`."""
        try:
            yield
        except ApiError as error:
            others = self.answering.others if self.answering else {}
            name = re.split(r"[.\[]", param := error.param or "")[0]
            if name in (self.transcription or {}) and name not in others:
                path = f"session.audio.input.transcription.{param}"
            elif name == "item":
                path = f"{root}.input"
            elif name in ("", "type"):
                raise
            elif name == "max_tokens" and name in others:
                path = f"{root}.{name}"
            else:
                path = f"{root}.{NAMES.get(name, param)}"
            error.message = error.message.replace(f"'{param}'", f"'{path}'", 1)
            error.param = path
            raise

    def shown(self) -> Json:
        transcription = self.transcription
        input = {
            "format": self.format.shown(),
            "transcription": None
            if transcription is None
            else {"model": self.model} | transcription,
            "noise_reduction": None,
            "turn_detection": shown_detection(self.detection),
        }
        shown = {"type": self.type, "id": self.id, "expires_at": self.expires_at, "include": None}
        if self.type == "transcription" or not (answering := self.answering):
            return shown | {"object": "realtime.transcription_session", "audio": {"input": input}}
        output = {
            "format": answering.format.shown(),
            "voice": answering.voice,
            "speed": answering.speed,
        }
        return shown | {
            "object": "realtime.session",
            "model": self.model,
            "audio": {"input": input, "output": output},
            "truncation": _truncation(self.retention),
            "tracing": None,
            "prompt": None,
            **answering.shown(),
        }


def _hints(fields: BodyFields) -> Json:
    hints = {
        name: fields.take(name, type(neutral))
        for name, neutral in TRANSCRIPTION_HINTS.items()
        if name in fields.rest
    }
    for name, value in hints.items():
        if not all(isinstance(each, str) for each in value):
            raise ApiError(f"'{fields.path(name)}' must be an array of strings", fields.path(name))
    refuse_unknown(fields, "model", "delay", *TRANSCRIPTION_HINTS)
    return hints


def _retention(fields: BodyFields, old: float | None) -> float | None:
    if "truncation" not in fields.rest:
        return old
    if not isinstance(fields.rest["truncation"], dict):
        drops = fields.choice("truncation", ("auto", "disabled")) == "auto"
        return Settings.retention if drops else None
    truncation = fields.child("truncation")
    refuse_unknown(truncation, "type", "retention_ratio", "token_limits")
    truncation.choice("type", ("retention_ratio",))
    if truncation.child("token_limits", {}).rest:
        raise unsupported(truncation.path("token_limits"), "the limit is the model's context")
    ratio, path = truncation.take("retention_ratio", float), truncation.path("retention_ratio")
    if not 0 <= ratio <= 1:
        raise ApiError(f"'{path}' must be from 0 to 1, got {ratio!r:.80}", path)
    return float(ratio)


def _truncation(retention: float | None) -> str | Json:
    if retention in (None, Settings.retention):
        return "auto" if retention else "disabled"
    return {"type": "retention_ratio", "retention_ratio": retention}
