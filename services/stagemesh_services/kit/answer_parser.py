"""Splits what a model writes into reasoning, text and tool calls, as it comes."""

from __future__ import annotations

import re
import uuid
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Literal

from stagemesh_services.kit.call_formats import CallFormat, Tools, begins_bare_call

THINK, END_THINK = "<think>", "</think>"
# Whether the prompt has opened the reasoning, the model may, or there is none.
Reasoning = Literal["open", "possible", "none"]


@dataclass
class Parsed:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    # What was meant as a call, and is malformed, cut short or to an unknown tool.
    broken: str = ""
    # Whether any of the input was reasoning, a call or their markup.
    has_aside: bool = False


class AnswerParser:
    """Parses one answer. With `calls_first`, one that starts as text is text to its end.

    Line breaks around the reasoning and white space around calls are dropped, unless `verbatim`.
    """

    def __init__(
        self,
        reasoning: Reasoning,
        format: CallFormat | None = None,
        tools: Tools | None = None,
        *,
        calls_first: bool = False,
        verbatim: bool = False,
    ) -> None:
        self._format, self._tools = format, tools or {}
        self._calls_first, self._verbatim = calls_first, verbatim
        states = {"open": self._reasoning, "possible": self._before_reasoning, "none": self._start}
        # Each state takes what it can of `held`, and says whether another should go on.
        self._state = states[reasoning]
        self.held = ""
        self._dropped = "\n" if reasoning == "open" else ""  # from the start of what comes next
        self._opening = ""  # that of the call which is being read

    @property
    def is_settled(self) -> bool:
        """Whether nothing so far is, or may become, part of an unfinished call."""
        return self._state != self._call and not self.held.strip()

    def push(self, text: str, last: bool) -> Parsed:
        parsed = Parsed()
        self.held += text
        while True:
            if self._dropped and not self._verbatim:
                self.held = self.held.lstrip(self._dropped)
                parsed.has_aside |= bool(text) and not self.held
                self._dropped = "" if self.held else self._dropped
            if not self._state(parsed, last):
                return parsed

    def cut(self, text: str) -> Parsed:
        """The last piece of an answer that was cut short. What may have begun a tag is no text."""
        parsed = self.push(text, last=self._verbatim)
        if self._state in (self._call, self._reasoning) or not self.held.strip():
            rest = self.push("", last=True)
        else:
            rest = Parsed(broken=self.held, has_aside=True)
        return Parsed(
            parsed.text + rest.text,
            parsed.reasoning + rest.reasoning,
            parsed.calls + rest.calls,
            parsed.broken + rest.broken,
            parsed.has_aside or rest.has_aside,
        )

    def _before_reasoning(self, parsed: Parsed, last: bool) -> bool:
        start = self.held.lstrip()
        if start.startswith(THINK):
            self.held, self._state, self._dropped = start[len(THINK) :], self._reasoning, "\n"
        elif last or not THINK.startswith(start):
            self._state = self._start
        return self._state != self._before_reasoning

    def _reasoning(self, parsed: Parsed, last: bool) -> bool:
        before, is_found = self._take_until(END_THINK, "\n", last)
        parsed.reasoning += before
        parsed.has_aside = True
        if is_found:
            self._state, self._dropped = self._start, "\n"
        return is_found

    def _start(self, parsed: Parsed, last: bool) -> bool:
        if (format := self._format) is None:
            self._state = self._only_text
            return True
        is_bare = not format.closing and begins_bare_call(self.held)
        start = self.held.lstrip()
        is_open = start.startswith(format.opening)
        may_open = self._calls_first and not is_open and format.opening.startswith(start)
        if not last and (is_bare is None or may_open):
            return False
        if is_bare:
            self._state = self._call
        else:
            self._state = self._only_text if self._calls_first and not is_open else self._text
        return True

    def _only_text(self, parsed: Parsed, last: bool) -> bool:
        parsed.text, self.held = parsed.text + self.held, ""
        return False

    def _text(self, parsed: Parsed, last: bool) -> bool:
        assert self._format
        before, is_found = self._take_until(self._format.opening, " \n", last)
        parsed.text += before
        if is_found:
            self._state, self._opening = self._call, self._format.opening
        return is_found

    def _call(self, parsed: Parsed, last: bool) -> bool:
        assert self._format
        parsed.has_aside = True
        closing, end = self._format.closing, self._end_of_call()
        if end is None and not last:
            return False
        body, written = self.held[:end], self.held[: None if end is None else end + len(closing)]
        try:
            # JSON shows by itself that it is whole, and models do leave out the last tag.
            is_whole = end is not None or body.rstrip().endswith("}")
            calls = self._format.read(body, self._tools) if is_whole else []
        except (ValueError, RecursionError):
            calls = []
        if calls and all(name in self._tools for name, _ in calls):
            parsed.calls += [_call(name, arguments) for name, arguments in calls]
        else:
            parsed.broken += self._opening + written
        self.held, self._state, self._dropped = self.held[len(written) :], self._text, " \n"
        return True

    def _end_of_call(self) -> int | None:
        assert self._format
        if not (closing := self._format.closing) or closing not in self.held:
            return None
        pieces = re.finditer(f"{self._format.quoted}|{re.escape(closing)}", self.held, re.DOTALL)
        return next((piece.start() for piece in pieces if piece[0] == closing), None)

    def _take_until(self, tag: str, spaces: str, last: bool) -> tuple[str, bool]:
        """What surely comes before the tag and the `spaces` before it, and whether it has come."""
        spaces = "" if self._verbatim else spaces
        before, found, after = self.held.partition(tag)
        if found:
            self.held = after
            return before.rstrip(spaces), True
        if not last:
            sizes = (size for size in range(len(tag) - 1, 0, -1) if before.endswith(tag[:size]))
            before = before[: len(before) - next(sizes, 0)].rstrip(spaces)
        self.held = self.held[len(before) :]
        return before, False


def _call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "name": name,
        "arguments": OrderedDict(arguments),
    }
