"""What a caller may change during a call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stagemesh_coordinator.tasks.errors import ApiError

_RANGES = {
    "threshold": (0, 1),
    "prefix_padding_ms": (0, 10_000),
    "silence_ms": (0, 60_000),
    "max_silence_ms": (0, 60_000),
    "idle_timeout_ms": (1, 3_600_000),
}


@dataclass(frozen=True)
class Detection:
    """How the server finds turns. A value out of range is refused under its name here."""

    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_ms: int = 500
    # A model judges whether the speaker has finished, and waits up to `max_silence_ms` if not.
    semantic: bool = False
    max_silence_ms: int = 4000
    # After this much quiet that follows an answer, the model is asked to speak again.
    idle_timeout_ms: int | None = None
    # The end of speech starts an answer.
    answers: bool = True
    # The start of speech stops one.
    interrupts: bool = True
    # Work begins at the first short pause.
    early_start: bool = True

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise ApiError(f"'{name}' must be from {least} to {most}, got {value!r:.80}", name)

    @property
    def params(self) -> dict[str, Any]:
        """The detector stage's."""
        names = ("threshold", "silence_ms", "semantic", "max_silence_ms")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class Reply:
    """How an answer is made."""

    instructions: str = ""
    spoken: bool = True
    # One of the pipeline's, a registered one, or one of OpenAI's names.
    voice: str | None = None
    speed: float = 1.0
    # Fields as a chat completion takes them, such as `tools`, `max_tokens`, and `params` by stage.
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    # None in a session that only transcribes.
    reply: Reply | None = Reply()
    # None leaves it to the caller to commit each turn.
    detection: Detection | None = Detection()
    # The transcriber's fields, such as `language`. With None the caller is not told its own words.
    transcription: Mapping[str, Any] | None = field(default_factory=dict)
    # The share of the context that is kept when it fills. With None nothing is ever dropped.
    retention: float | None = 0.5
    # By stage, for the transcriptions, which are requests of their own. A reply has its own.
    params: Mapping[str, Any] | None = None

    @property
    def transcriber_fields(self) -> dict[str, Any]:
        return {**({"params": self.params} if self.params else {}), **(self.transcription or {})}
