"""Splits what Spark writes into reasoning, text and tool calls, as it comes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stagemesh_services.models.spark.tools import Call, parse_call

_END_OF_REASONING, _CALL, _END_OF_CALL = "</think>", "<tool_call>", "</tool_call>"


@dataclass
class Parsed:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[Call] = field(default_factory=list)

    @property
    def data(self) -> dict[str, Any]:
        data = {"reasoning": self.reasoning, "tool_calls": self.tool_calls}
        return {name: value for name, value in data.items() if value}


class AnswerParser:
    """Parses one answer, which starts in reasoning if `thinking`. A broken call stays text."""

    def __init__(self, thinking: bool, schemas: dict[str, dict[str, Any]]) -> None:
        self._schemas = schemas
        self._awaited = _END_OF_REASONING if thinking else _CALL
        self._held = ""  # what may be the start of the awaited tag
        self._call = ""

    def push(self, text: str, last: bool) -> Parsed:
        parsed, text = Parsed(), self._held + text
        while self._awaited in text:
            before, _, text = text.partition(self._awaited)
            self._add(parsed, before)
            self._cross_tag(parsed)
        safe = len(text) - (0 if last else _overlap(text, self._awaited))
        self._add(parsed, text[:safe])
        self._held = text[safe:]
        if last and self._awaited == _END_OF_CALL:
            parsed.text += _CALL + self._call
        return parsed

    def _add(self, parsed: Parsed, text: str) -> None:
        if self._awaited == _END_OF_REASONING:
            parsed.reasoning += text
        elif self._awaited == _END_OF_CALL:
            self._call += text
        else:
            parsed.text += text

    def _cross_tag(self, parsed: Parsed) -> None:
        if self._awaited == _END_OF_CALL:
            if call := parse_call(self._call, self._schemas):
                parsed.tool_calls.append(call)
            else:
                parsed.text += _CALL + self._call + _END_OF_CALL
            self._call = ""
        self._awaited = _END_OF_CALL if self._awaited == _CALL else _CALL


def _overlap(text: str, tag: str) -> int:
    return next((size for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), 0)
