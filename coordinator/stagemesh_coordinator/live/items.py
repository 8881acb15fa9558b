"""A conversation as an editable list of items, and the messages that a model gets of it."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from stagemesh.chunk import Part
from stagemesh.limits import MIB
from stagemesh.media import Audio, Image
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.message import Message

MAX_ITEMS = 1024
MAX_HISTORY_MIB = 64
MAX_ITEM_MIB = 32
MAX_ITEM_PARTS = 64
MAX_ID_LENGTH = 128
# Names the place before the first item.
START = "root"

Kind = Literal["system", "user", "assistant", "call", "result"]


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def seconds_of(audio: Audio) -> float:
    """0 for a file, which only a stage decodes."""
    return len(audio.pcm) / (2 * audio.channels * audio.sample_rate) if audio.pcm else 0.0


@dataclass(eq=False)
class Item:
    """A message, a call of a tool, or its result. A call's text is its arguments, as JSON."""

    kind: Kind
    # Only a user's has media. They lose their bytes once no answer will read them again.
    parts: list[Part] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id("item"))
    status: Literal["in_progress", "completed", "incomplete"] = "completed"
    # The words of each recording, by its place among the parts.
    words: dict[int, str] = field(default_factory=dict)
    # Whether an assistant's text is the transcript of its speech.
    spoken: bool = False
    call_id: str = ""
    name: str = ""
    # The model no longer gets it, but the caller may still refer to it.
    dropped: bool = False
    # The answer to it failed, so it may be what fails the next one too.
    suspect: bool = False

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def size(self) -> int:
        labels = len(self.name) + len(self.call_id) + sum(map(len, self.words.values()))
        return labels + sum(map(_size, self.parts))

    def unheard(self) -> list[int]:
        """The places of the recordings that have no words yet."""
        return [
            at
            for at, part in enumerate(self.parts)
            if isinstance(part, Audio) and _size(part) and at not in self.words
        ]

    def copy(self) -> Item:
        return replace(self, parts=list(self.parts), words=dict(self.words))

    def drop(self) -> None:
        self.dropped = True
        self.forget(Audio, Image)

    def forget(self, *kinds: type) -> None:
        """Frees the bytes of these kinds of media."""
        for at, part in enumerate(self.parts):
            if isinstance(part, kinds):
                self.parts[at] = Image(b"") if isinstance(part, Image) else Audio()


class History:
    def __init__(self) -> None:
        self.items: list[Item] = []

    def find(self, item_id: str) -> Item | None:
        return next((each for each in self.items if each.id == item_id), None)

    def get(self, item_id: str, action: str, param: str = "item_id") -> Item:
        if (item := self.find(item_id)) is None:
            message = f"'{param}': the conversation has no item {item_id!r:.80}"
            raise ApiError(message, param, code=f"item_{action}_invalid_{param}")
        return item

    def before(self, item: Item) -> str | None:
        at = self.items.index(item)
        return self.items[at - 1].id if at else None

    def check(self, item: Item, after: str | None, may_drop: bool) -> None:
        """Refuses what `insert` should not be given."""
        if not 0 < len(item.id) <= MAX_ID_LENGTH or item.id == START:
            message = f"'item.id' must have 1 to {MAX_ID_LENGTH} characters, and not be '{START}'"
            raise ApiError(message, "item.id")
        if self.find(item.id):
            message = f"'item.id': the conversation already has an item {item.id!r}"
            raise ApiError(message, "item.id", code="item_create_duplicate_item_id")
        if item.size > MAX_ITEM_MIB * MIB or len(item.parts) > MAX_ITEM_PARTS:
            limits = f"{MAX_ITEM_MIB} MiB and {MAX_ITEM_PARTS} parts"
            raise ApiError(f"'item.content' is over the limit of {limits}", "item.content")
        calls = (each.call_id for each in self.items if each.kind == "call")
        if item.kind == "result" and item.call_id not in calls:
            message = f"'item.call_id': the conversation has no call {item.call_id!r:.80}"
            raise ApiError(message, "item.call_id", code="invalid_tool_call_id")
        if after not in (None, START):
            self.get(str(after), "create", "previous_item_id")
        if not may_drop and self._is_over(item):
            message = f"the conversation is at its limit of {MAX_ITEMS} items or {MAX_HISTORY_MIB}"
            raise ApiError(f"{message} MiB, and may drop none; delete some", "item", 429)

    def insert(self, item: Item, after: str | None = None) -> None:
        """At the end, if there is no such item as `after`. Past a limit, the oldest make room."""
        places = {START: 0} | {each.id: at + 1 for at, each in enumerate(self.items)}
        self.items.insert(places.get(after or "", len(self.items)), item)
        while self._is_over():
            others = [each for each in self.items if each is not item]
            # Media go first, since they are nearly all of the bytes and may have words to stay.
            heavy = (each for each in others if any(map(_is_media, each.parts)))
            if len(self.items) <= MAX_ITEMS and (first := next(heavy, None)):
                first.forget(Audio, Image)
            else:
                self.items.remove(min(others, key=lambda each: each.kind == "system"))

    def _is_over(self, *more: Item) -> bool:
        items = [*self.items, *more]
        return len(items) > MAX_ITEMS or sum(each.size for each in items) > MAX_HISTORY_MIB * MIB


def oldest(items: list[Item], kept_share: float) -> list[Item]:
    """The whole turns to drop so that about that share is left: one at least, but not the last.

    System messages stay.
    """
    kept = [each for each in items if not each.dropped and each.kind != "system"]
    # A turn may have several items of the user's, such as a picture and a question about it.
    starts = [at for at in range(1, len(kept)) if kept[at].kind == "user" != kept[at - 1].kind]
    starts = starts or [at for at in range(1, len(kept)) if kept[at].kind == "user"] or [0]
    return kept[: next((at for at in starts if at >= len(kept) * (1 - kept_share)), starts[-1])]


def as_messages(items: Iterable[Item], with_sound: bool) -> list[Message]:
    """Without `with_sound`, each recording is its words."""
    messages: list[Message] = []
    for item in items:
        if item.dropped:
            continue
        if item.kind == "call":
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant", [], {}))
            function = {"name": item.name, "arguments": item.text}
            call = {"id": item.call_id, "type": "function", "function": function}
            messages[-1].extra.setdefault("tool_calls", []).append(call)
        elif item.kind == "result":
            messages.append(Message("tool", [item.text], {"tool_call_id": item.call_id}))
        elif parts := _readable(item, with_sound):
            messages.append(Message(item.kind, parts, {}))
    return messages


def _readable(item: Item, with_sound: bool) -> list[Part]:
    parts = (
        item.words.get(at, "")
        if isinstance(part, Audio) and not (with_sound and _size(part))
        else part
        for at, part in enumerate(item.parts)
    )
    return [part for part in parts if _size(part)]


def _is_media(part: Part) -> bool:
    return not isinstance(part, str) and bool(_size(part))


def _size(part: Part) -> int:
    if isinstance(part, Audio):
        return len(part.file or part.pcm)
    return len(part.data if isinstance(part, Image) else part)
