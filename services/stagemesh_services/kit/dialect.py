"""What a checkpoint's template knows of tools and reasoning, and what we add where it does not."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from stagemesh_services.kit.answer_parser import END_THINK, THINK, Reasoning
from stagemesh_services.kit.call_formats import FORMATS, format_in
from stagemesh_services.kit.tools import Tool

_FUNCTION: dict[str, Any] = {
    "name": "probe_tool",
    "description": "A",
    "parameters": {"properties": {}},
}
_TOOL = {"type": "function", "function": _FUNCTION}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
_QUESTION = {"role": "user", "content": "Hi"}
# Enough for a tag that is spelled in bytes, and the line breaks after it.
_TAIL = 16


class Dialect:
    """`call_format` names a format, for a family that knows its own."""

    def __init__(self, tokenizer: Any, call_format: str | None = None) -> None:
        self._tokenizer = tokenizer
        self.has_template = bool(tokenizer.chat_template)
        format = FORMATS[call_format] if call_format else self._own_format()
        # Whether the template describes tools, in a format that we can read.
        self.knows_tools = format is not None
        self.format = format or FORMATS["hermes"]
        added = {token.content: at for at, token in tokenizer.added_tokens_decoder.items()}
        self.tags = {t: added[t] for t in (THINK, END_THINK, *self.format.tags) if t in added}
        is_tagged = END_THINK in self.tags or "think>" in str(tokenizer.chat_template)
        self.reasons = self.has_template and is_tagged

    def reasoning_after(self, prompt: Sequence[Any]) -> Reasoning:
        """From the end of a prompt that the template wrote."""
        if not self.reasons:
            return "none"
        ids = [token for token in prompt[-_TAIL:] if isinstance(token, int) and token >= 0]
        tail = self._tokenizer.decode(ids).rstrip()
        return (
            "open" if tail.endswith(THINK) else "none" if tail.endswith(END_THINK) else "possible"
        )

    def end_of_reasoning(self) -> list[int]:
        return self._tokenizer.encode(f"\n{END_THINK}\n\n", add_special_tokens=False)

    def _own_format(self) -> Any:
        if not self.has_template or _FUNCTION["name"] not in self._written([_QUESTION]):
            return None
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        written = self._written([_QUESTION, call]).replace(json.dumps(_FUNCTION), "")
        return format_in(written + self._tokenizer.get_chat_template(tools=[_TOOL]))

    def _written(self, messages: list[Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tools=[_TOOL], tokenize=False)
        except Exception:  # a template may raise anything
            return ""


def described(tools: Iterable[Tool]) -> str:
    """The system text for a model whose template has no tools. It asks for Hermes' format."""
    lines = (json.dumps(tool.described["function"], ensure_ascii=False) for tool in tools)
    return (
        "You have access to the following tools:\n<tools>\n" + "\n".join(lines) + "\n</tools>\n\n"
        "If the question needs a tool, the output must be one call in the following format, "
        "and no other text:\n"
        '<tool_call>\n{"name": "function_name", "arguments": {"argument": "value"}}\n</tool_call>'
    )
