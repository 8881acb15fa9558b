"""What a session tells its caller. An item in an event is a copy, as it was at that moment."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from stagemesh.media import Audio
from stagemesh_coordinator.live.items import Item
from stagemesh_coordinator.live.settings import Reply
from stagemesh_coordinator.tasks.errors import ApiError

Status = Literal["completed", "cancelled", "incomplete", "failed"]


@dataclass(frozen=True)
class SpeechStarted:
    item_id: str
    # In all the sound that was appended, and with the padding before the speech.
    ms: int


@dataclass(frozen=True)
class SpeechStopped:
    item_id: str
    # With the silence after the speech.
    ms: int


@dataclass(frozen=True)
class TimedOut:
    """Nobody spoke for `idle_timeout_ms`. An empty turn is committed next."""

    item_id: str
    start_ms: int
    end_ms: int


@dataclass(frozen=True)
class Committed:
    item_id: str
    after: str | None


@dataclass(frozen=True)
class ItemAdded:
    item: Item
    # The item before it. None at the start, and for an answer that stays out of the history.
    after: str | None
    # Set if an answer made it. Then it is empty and in progress.
    answer_id: str = ""


@dataclass(frozen=True)
class ItemDone:
    """Follows every ItemAdded. An answer's message has all the text that was sent of it."""

    item: Item
    after: str | None
    answer_id: str = ""


@dataclass(frozen=True)
class Deleted:
    item_id: str


@dataclass(frozen=True)
class Truncated:
    item_id: str
    ms: int
    # What the history keeps.
    text: str
    # False if the session cut it by its own clock.
    asked: bool


@dataclass(frozen=True)
class Transcribed:
    """The words of one recording, or why there are none."""

    item_id: str
    index: int
    text: str
    seconds: float
    error: ApiError | None = None


@dataclass(frozen=True)
class AnswerStarted:
    """Its items follow one after another: at most one message, and then its calls."""

    answer_id: str
    reply: Reply
    # It stays out of the history, and may run beside other answers.
    aside: bool = False
    # What the door gave to `respond`. None if the session started the answer.
    tag: Any = None


@dataclass(frozen=True)
class Text:
    answer_id: str
    item_id: str
    text: str


@dataclass(frozen=True)
class Speech:
    answer_id: str
    item_id: str
    # Mono PCM, at the stage's rate.
    audio: Audio


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0


@dataclass(frozen=True)
class AnswerEnded:
    """Follows every AnswerStarted."""

    answer_id: str
    status: Status
    # "turn_detected" or "client_cancelled" if cancelled, and "max_output_tokens" if incomplete.
    reason: str
    items: list[Item]
    usage: Usage
    error: ApiError | None = None


@dataclass(frozen=True)
class Problem:
    """Something went wrong, and the call goes on."""

    error: ApiError
    # The door's name for what the caller sent, if that was the cause.
    tag: Any = None


@dataclass(frozen=True)
class Note:
    """A door's own message, in its place among the session's."""

    message: Any
    size: int = 0


Event = (
    SpeechStarted
    | SpeechStopped
    | TimedOut
    | Committed
    | ItemAdded
    | ItemDone
    | Deleted
    | Truncated
    | Transcribed
    | AnswerStarted
    | Text
    | Speech
    | AnswerEnded
    | Problem
    | Note
)
