"""Puts a conversation into a shape that its template takes whole, changing as little as it can."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from stagemesh import parts_of
from stagemesh.chunk import Message, has_media

Messages = list[Message]

_ROLES = ("system", "user", "assistant", "tool")
# Given Hermes' tags instead, a small model repeats the result or makes the same call again.
_RESULT, _AFTER_RESULTS = "Result of the call:", "Tell me the answer in words."
_MARK = re.compile(r"7305(\d+)x", re.IGNORECASE)


def fitted(messages: Messages, write: Callable[[Messages], str]) -> Messages:
    """The first shape of which `write`, the template, neither refuses nor drops anything.

    Messages that no shape helps are left as they are, for the template to say what is wrong.
    """
    if all(each["role"] in _ROLES and isinstance(each["content"], str) for each in messages):
        for shape in _shapes(messages):
            for form in (dict, _as_parts):
                if _is_written_whole(shape, form, write):
                    return list(map(form, shape))
    return messages


def with_system(messages: Messages, text: str) -> Messages:
    """Adds to the end of the first system message, or puts one first."""
    added = {"role": "system", "content": text}
    if messages and messages[0]["role"] == "system":
        return [_joined([messages[0], added]), *messages[1:]]
    return [added, *messages]


def tools_as_text(messages: Messages) -> Messages:
    """Calls as Hermes writes them, in the assistant's text, and their results in the user's."""
    written: Messages = []
    for is_result, run in groupby(messages, lambda each: each["role"] == "tool"):
        if is_result:
            results = [part for each in run for part in (_said(_RESULT), each)]
            written.append(_joined([*results, _said(_AFTER_RESULTS)], "\n"))
        else:
            written += map(_calls_as_text, run)
    return written


def _calls_as_text(message: Message) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    texts = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return _joined([rest, *(_said(f"<tool_call>\n{text}\n</tool_call>") for text in texts)], "\n")


def _shapes(messages: Messages) -> Iterator[Messages]:
    has_tools = any(each["role"] == "tool" or "tool_calls" in each for each in messages)
    for shape in [messages, tools_as_text(messages)] if has_tools else [messages]:
        yield shape
        for change in (_one_call_each, _alternating, _opened_and_closed, _without_system):
            before, shape = shape, change(shape)
            if shape != before:
                yield shape


def _is_written_whole(
    messages: Messages, form: Callable[[Message], Message], write: Callable[[Messages], str]
) -> bool:
    """Tries the template on the same messages with a numbered mark for each text."""
    marks: list[str] = []

    def mark() -> str:
        marks.append(str(len(marks)))
        return f"7305{marks[-1]}x"

    def marked(message: Message) -> Message:
        kept = {name: message[name] for name in message.keys() & {"role", "tool_call_id", "name"}}
        if not (calls := message.get("tool_calls")):
            return form(kept | {"content": mark()})
        calls = [call | {"function": {"name": mark(), "arguments": {}}} for call in calls]
        return form(kept | {"content": "", "tool_calls": calls})

    probe = list(map(marked, messages))
    try:
        text = write(probe)
    except Exception:  # a template may raise anything
        return False
    return set(marks) <= set(_MARK.findall(text))


def _one_call_each(messages: Messages) -> Messages:
    """Each of several calls in a message of its own, followed by its result."""
    split: Messages = []
    waiting = messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        order = {str(call["id"]): at for at, call in enumerate(calls)}
        results.sort(key=lambda each: order.get(str(each.get("tool_call_id")), len(calls)))
        for at, call in enumerate(calls):
            own = message if not at else {"role": "assistant", "content": ""}
            split += [own | {"tool_calls": [call]}, *results[at : at + 1]]
        split += results[len(calls) :]
    return split


def _alternating(messages: Messages) -> Messages:
    """One system message, at the start. Later ones become the user's, and neighbours join."""
    start = next((at for at, each in enumerate(messages) if each["role"] != "system"), None)
    later = [] if start is None else messages[start:]
    later = [each | {"role": "user"} if each["role"] == "system" else each for each in later]
    runs: list[Messages] = []
    for each in [*messages[:start], *later]:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == each["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(each)
        else:
            runs.append([each])
    return list(map(_joined, runs))


def _opened_and_closed(messages: Messages) -> Messages:
    """The user has the first and the last word, even if that is no word."""
    system = [each for each in messages[:1] if each["role"] == "system"]
    if not (rest := messages[len(system) :]):
        return [each | {"role": "user"} for each in system]
    first = [_said("")] * (rest[0]["role"] != "user")
    return [*system, *first, *rest, *[_said("")] * (rest[-1]["role"] == "assistant")]


def _without_system(messages: Messages) -> Messages:
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    return [_joined(messages[:2]) | {"role": "user"}, *messages[2:]]


def _joined(messages: Sequence[Message], between: str = "\n\n") -> Message:
    """The first message with the parts of all, and the calls of the last."""
    if len(messages) == 1:
        return messages[0]
    parts: list[Any] = []
    for own in filter(None, map(parts_of, messages)):
        parts += [between, *own] if parts else own
    joined = messages[0] | {"content": "".join(part for part in parts if isinstance(part, str))}
    if "tool_calls" in messages[-1]:
        joined["tool_calls"] = messages[-1]["tool_calls"]
    return joined | {"parts": parts} if has_media(parts) else joined


def _as_parts(message: Message) -> Message:
    """For a template that reads no plain strings. A message with media has its parts already."""
    if has_media(message.get("parts")):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _said(text: str) -> Message:
    return {"role": "user", "content": text}
