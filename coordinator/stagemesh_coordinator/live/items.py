"""A conversation as an editable list of items."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from stagemesh.chunk import Part
from stagemesh.limits import MIB
from stagemesh.media import Audio, Image
from stagemesh_coordinator.tasks.errors import ApiError

MAX_ITEMS = 1024
MAX_HISTORY_MIB = 64
MAX_ITEM_MIB = 32
MAX_ITEM_PARTS = 64
MAX_ID_LENGTH = 128
_ITEM_BYTES = 512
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
    # A model has taken a prompt that had it.
    is_read: bool = False
    # The answer to it failed, so it may be what fails the next one too.
    suspect: bool = False

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def size(self) -> int:
        labels = len(self.name) + len(self.call_id) + sum(map(len, self.words.values()))
        return labels + sum(map(size_of, self.parts))

    @property
    def memory(self) -> int:
        """Unlike `size`, with what Python adds, and with up to four bytes for a character."""
        texts = (self.name, self.call_id, *self.words.values(), *self.parts)
        media = sum(size_of(part) for part in self.parts if not isinstance(part, str))
        return _ITEM_BYTES + media + sum(map(sys.getsizeof, texts))

    @property
    def has_media(self) -> bool:
        return any(size_of(part) for part in self.parts if not isinstance(part, str))

    def unheard(self) -> list[int]:
        """The places of the recordings that have no words yet."""
        return [
            at
            for at, part in enumerate(self.parts)
            if isinstance(part, Audio) and size_of(part) and at not in self.words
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

    def check(self, item: Item, after: str | None) -> None:
        """Refuses what `insert` should not be given."""
        calls = [each.call_id for each in self.items if each.kind == "call"]
        _check(item, [each.id for each in self.items], calls)
        if after not in (None, START):
            self.get(str(after), "create", "previous_item_id")

    def has_room(self, item: Item) -> bool:
        return len(self.items) < MAX_ITEMS and _excess([*self.items, item]) <= 0

    def insert(self, item: Item, after: str | None = None) -> None:
        """At the end, if there is no such item as `after`."""
        places = {START: 0} | {each.id: at + 1 for at, each in enumerate(self.items)}
        self.items.insert(places.get(after or "", len(self.items)), item)

    def make_room(self, newest: Item) -> list[Item]:
        """Comes back within the limits, oldest first. Returns the items that had to go."""
        others, excess = [each for each in self.items if each is not newest], _excess(self.items)
        # Media go first, since they are nearly all of the bytes and may have words to stay.
        for item in others:
            if excess > 0:
                excess -= item.size
                item.forget(Audio, Image)
                excess += item.size
        removed = []
        for item in sorted(others, key=lambda each: each.kind == "system"):
            if excess > 0 or len(self.items) > MAX_ITEMS:
                excess -= item.size
                self.items.remove(item)
                removed.append(item)
        return removed


def no_room() -> ApiError:
    message = f"the conversation is at its limit of {MAX_ITEMS} items or {MAX_HISTORY_MIB} MiB"
    return ApiError(f"{message}, and may drop none; delete some", "item", 429)


def check_input(given: Iterable[Item]) -> list[Item]:
    """Items that take the place of the history for one answer are held to the same rules."""
    items: dict[str, Item] = {}
    calls, size = set[str](), 0
    for item in given:
        _check(item, items, calls)
        items[item.id], size = item, size + item.size
        if len(items) > MAX_ITEMS or size > MAX_HISTORY_MIB * MIB:
            limits = f"{MAX_ITEMS} items or {MAX_HISTORY_MIB} MiB"
            raise ApiError(f"'input' is over the limit of {limits}", "input", 429)
        if item.kind == "call":
            calls.add(item.call_id)
    return list(items.values())


def _check(item: Item, ids: Collection[str], calls: Collection[str]) -> None:
    if not 0 < len(item.id) <= MAX_ID_LENGTH or item.id == START:
        message = f"'item.id' must have 1 to {MAX_ID_LENGTH} characters, and not be '{START}'"
        raise ApiError(message, "item.id")
    if item.id in ids:
        message = f"'item.id': the conversation already has an item {item.id!r}"
        raise ApiError(message, "item.id", code="item_create_duplicate_item_id")
    if item.size > MAX_ITEM_MIB * MIB or len(item.parts) > MAX_ITEM_PARTS:
        limits = f"{MAX_ITEM_MIB} MiB and {MAX_ITEM_PARTS} parts"
        raise ApiError(f"'item.content' is over the limit of {limits}", "item.content")
    if item.kind == "result" and item.call_id not in calls:
        message = f"'item.call_id': the conversation has no call {item.call_id!r:.80}"
        raise ApiError(message, "item.call_id", code="invalid_tool_call_id")


def _excess(items: list[Item]) -> int:
    return sum(each.size for each in items) - MAX_HISTORY_MIB * MIB


def size_of(part: Part) -> int:
    if isinstance(part, Audio):
        return len(part.file or part.pcm)
    return len(part if isinstance(part, str) else part.data)
