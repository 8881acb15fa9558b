"""The messages that a model gets of a conversation's items."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import pairwise

from stagemesh.chunk import Part
from stagemesh.media import Audio
from stagemesh_coordinator.live.items import Item, size_of
from stagemesh_coordinator.live.stages import Stages
from stagemesh_coordinator.tasks.message import Message


def as_messages(items: list[Item], kept: Collection[Item], stages: Stages) -> list[Message]:
    """Of those that are `kept`. A recording that the model would not hear is its words."""
    items = list(_paired(items, kept))
    first_heard = 0 if stages.hears_earlier_turns else _start_of_question(items)
    messages: list[Message] = []
    for at, item in enumerate(items):
        if item.kind == "call":
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant", [], {}))
            function = {"name": item.name, "arguments": item.text}
            call = {"id": item.call_id, "type": "function", "function": function}
            messages[-1].extra.setdefault("tool_calls", []).append(call)
        elif item.kind == "result":
            messages.append(Message("tool", [item.text], {"tool_call_id": item.call_id}))
        elif parts := _readable(item, with_sound=stages.hears and at >= first_heard):
            messages.append(Message(item.kind, parts, {}))
    return messages


def _paired(items: list[Item], kept: Collection[Item]) -> Iterator[Item]:
    """A result brings back a call that was dropped, and is left out if its call is gone."""
    # By their ids, the calls so far. None once the model has got it.
    calls: dict[str, Item | None] = {}
    for item in items:
        if item.kind == "call":
            calls[item.call_id] = None if item in kept else item
        if item not in kept or (item.kind == "result" and item.call_id not in calls):
            continue
        if item.kind == "result" and (call := calls[item.call_id]):
            calls[item.call_id] = None
            yield call
        yield item


def _start_of_question(items: list[Item]) -> int:
    """The place after the last answer. One that calls a tool has yet to answer."""
    pairs = enumerate(pairwise([*items, Item("user")]), 1)
    ends = (at for at, (a, b) in pairs if a.kind == "assistant" and a.text and b.kind != "call")
    return max(ends, default=0)


def _readable(item: Item, with_sound: bool) -> list[Part]:
    parts = (
        item.words.get(at, "")
        if isinstance(part, Audio) and not (with_sound and size_of(part))
        else part
        for at, part in enumerate(item.parts)
    )
    return [part for part in parts if size_of(part)]
