"""What a session needs of a pipeline."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from stagemesh.media import Audio
from stagemesh_coordinator.live.events import Usage
from stagemesh_coordinator.live.items import Item
from stagemesh_coordinator.live.settings import Detection, Reply, Settings
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.message import Message


@dataclass
class Said:
    """A piece of an answer."""

    text: str = ""
    calls: list[Item] = field(default_factory=list)
    audio: Audio | None = None
    # The text that `audio` speaks, if the voice says so.
    audio_text: str = ""


@dataclass(frozen=True)
class Outcome:
    usage: Usage = field(default_factory=Usage)
    # Its text was stopped by a limit on its length.
    is_cut: bool = False
    # The model's context, or 0 if that is not known.
    context_tokens: int = 0
    # Its speech was, so the end of the text was never spoken.
    is_speech_cut: bool = False


def is_passing(error: ApiError) -> bool:
    """The mesh is full or a replica is away, so the same request may yet succeed."""
    return error.status in (429, 503)


def copy_of(error: ApiError) -> ApiError:
    """One to keep. The traceback of the first holds the sound that its request had."""
    return ApiError(error.message, error.param, error.status, error.code)


class Stages(Protocol):
    """Each coroutine is one request, which cancelling ends in every stage. They raise ApiError."""

    # The model that answers takes recordings, so it need not wait for their words.
    hears: bool
    # It also takes those of the turns before the question.
    hears_earlier_turns: bool

    def check(self, settings: Settings) -> None: ...

    async def check_voice(self, reply: Reply) -> None:
        """What `check` cannot tell without waiting: whether a registered voice is there."""

    def check_item(self, item: Item) -> None: ...

    async def detect(
        self, detection: Detection, sound: AsyncIterator[Audio], report: Callable[[str, int], None]
    ) -> None: ...

    async def transcribe(self, audio: Audio, fields: Mapping[str, Any]) -> str: ...

    async def answer(
        self,
        messages: list[Message],
        reply: Reply,
        receive: Callable[[Said], Awaitable[None]],
        take_text: Callable[[str], bool],
    ) -> Outcome:
        """A piece that is only text may be offered to `take_text` first, which does not wait."""
