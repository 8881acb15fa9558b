"""The unit that flows along every edge."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

from stagemesh.media import KINDS, Audio, Image, Medium, Video

# The two ends of every graph. No stage may take these names.
INPUT = "input"
CLIENT = "client"

# The finish_reason with which the mesh closes a turn that the client cut short.
INTERRUPTED = "interrupted"

# What `only` can select, besides one key as `data.NAME`. The rest is bookkeeping and always passes.
CONTENT_FIELDS = (
    "text",
    "token_ids",
    "embeds",
    "audio",
    "image",
    "video",
    "messages",
    "data",
    "finish_reason",
)
_contents = attrgetter(*CONTENT_FIELDS)

# A `role`, a string `content`, any other keys, and `parts` where it has media.
Message = dict[str, Any]
Part = str | Medium
MEDIA = tuple(KINDS)


@dataclass(slots=True, repr=False)
class Chunk:
    """A piece of a stream. Any of the content fields may be set together.

    `audio`, `image` and `video` also take the bytes of a file. The mesh sets `turn` and `source`.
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
    video: Video | None = None

    def __repr__(self) -> str:
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        return f"Chunk({', '.join(f'{name}={value!r}' for name, value in values if _set(value))})"


class MovedMessages(list[Message]):
    """A chunk's `messages` that came in an earlier `turn`, which was interrupted unread."""

    turn: int


def parts_of(message: Message) -> list[Part]:
    """A message's text, pictures, sounds and clips, in their order."""
    if has_media(message.get("parts")):
        return message["parts"]
    return [message["content"]] if message["content"] else []


def has_media(parts: Any) -> bool:
    """Whether these are a message's parts. With no media in it, `parts` is the sender's own key."""
    return isinstance(parts, list) and any(isinstance(part, Medium) for part in parts)


def is_field(name: Any) -> bool:
    """Whether `only` can name it."""
    return isinstance(name, str) and (name in CONTENT_FIELDS or name[:-1].startswith("data."))


def narrowed(chunk: Chunk, only: Collection[str] | None, without: Collection[str] = ()) -> Chunk:
    """A chunk with just the content that `only` names, less that of `without` that it does not."""
    if only is None:
        only = [name for name in CONTENT_FIELDS if name not in without]
    kept = {name: getattr(chunk, name) for name in only if name in CONTENT_FIELDS}
    if isinstance(chunk.data, Mapping):  # The codec refuses anything else.
        kept["data"] = {
            key: value
            for key, value in chunk.data.items()
            if f"data.{key}" in only or ("data" in only and f"data.{key}" not in without)
        }
    return Chunk(segment_end=chunk.segment_end, **kept)


def has_content(chunk: Chunk) -> bool:
    return any(map(_set, _contents(chunk)))


def _set(value: Any) -> bool:
    # A tensor has no truth value.
    return hasattr(value, "shape") or bool(value)
