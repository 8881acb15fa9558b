"""The unit that flows along every edge."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

from stagemesh.media import Audio, Image

# The two ends of every graph. No stage may take these names.
INPUT = "input"
CLIENT = "client"

# The finish_reason with which the mesh closes a turn that the client cut short.
INTERRUPTED = "interrupted"

# The fields that an edge's `only` can select. The others are bookkeeping and always pass.
CONTENT_FIELDS = (
    "text",
    "token_ids",
    "embeds",
    "audio",
    "image",
    "messages",
    "data",
    "finish_reason",
)
_contents = attrgetter(*CONTENT_FIELDS)

# A `role`, a string `content`, any other keys, and `parts` where it has pictures or sound.
Message = dict[str, Any]


@dataclass(slots=True, repr=False)
class Chunk:
    """A piece of a stream. Any of the content fields may be set together.

    `audio` and `image` also take the bytes of a file. The mesh sets `turn` and `source`.
    """

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    embeds: Any = None
    audio: Audio | None = None
    image: Image | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    turn: int = 0
    segment_end: bool = False
    finish_reason: str = ""
    source: str = ""
    to: list[str] | None = None

    def __repr__(self) -> str:
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        return f"Chunk({', '.join(f'{name}={value!r}' for name, value in values if _set(value))})"


def parts_of(message: Message) -> list[str | Image | Audio]:
    """A message's text, pictures and sounds, in their order."""
    parts = message.get("parts")
    # With no media in it, `parts` is one of the sender's own keys.
    if isinstance(parts, list) and any(isinstance(part, Image | Audio) for part in parts):
        return parts
    return [message["content"]] if message["content"] else []


def has_content(chunk: Chunk) -> bool:
    return any(map(_set, _contents(chunk)))


def _set(value: Any) -> bool:
    # A tensor has no truth value.
    return hasattr(value, "shape") or bool(value)
