"""Writes grammars in llguidance's Lark. What a client sent goes in only as data."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

ANY = "/(?s:.*)/"
# As templates write JSON. With a choice of white space, a model may write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Each method gives an expression. `tags` has the id of each tag that is one token."""

    def __init__(self, tags: Mapping[str, int]) -> None:
        self._tags = tags
        self._rules: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules, ""])

    def markup(self, text: str) -> str:
        """A format's own text, whose tags are their tokens."""
        pieces = filter(None, re.split(r"(<[^<>]+>)", text))
        return " ".join(
            f"<[{self._tags[each]}]>" if each in self._tags else literal(each) for each in pieces
        )

    def until(self, tag: str) -> str:
        """Any text up to the first `tag`, and the tag, which a model may also spell out."""
        spelled = self._rule(f"{ANY} {literal(tag)}", "[lazy]")
        return either([spelled, f"{ANY} {self.markup(tag)}"]) if tag in self._tags else spelled

    def json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self._rule("%json " + json.dumps(schema | {"x-guidance": _SPACING}))

    def lexeme(self, body: str) -> str:
        """As one lexeme, which may have any number of alternatives."""
        return self._rules.setdefault(("", body), f"LEXEME{len(self._rules)}")

    def _rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault((options, body), f"rule{len(self._rules)}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    # Digits are those that a program can read.
    return f"/{regex_to_lark(pattern, 'd') or '(?:)'}/"


def without(text: str) -> str:
    """A whole grammar for any answer that lacks `text`."""
    return f"start: TEXT\nTEXT: {ANY} & ~({ANY} {literal(text)} {ANY})\n"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
