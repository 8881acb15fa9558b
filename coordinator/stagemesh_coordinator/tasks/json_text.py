"""Reads and writes JSON, in pieces if it has many values: `json` keeps the GIL for a whole call."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from stagemesh_coordinator.tasks.bulk import is_small
from stagemesh_coordinator.tasks.json_limits import Count, Window, check_json

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_HALF = re.compile(r"[\ud800-\udfff]")
_SPACE = re.compile(r"[ \t\n\r]*")
_ENDS = {"[": "]", "{": "}"}
_FEW_VALUES = 4096
# Twice what the largest body needs. Only deep nesting around every long value takes more.
_MOST_WINDOWS = 8192
_BATCH = 256
_LONG_TEXT = 1 << 17
_decode_one = json.JSONDecoder().raw_decode


def parse_json(text: str, count: Count | None = None) -> Any:
    """Give `count` if `check_json` has been called already.

    Half of a surrogate pair, as in a string that JavaScript has cut short, becomes U+FFFD.
    """
    count = count or check_json(text, "the JSON in a string")
    if count.values + count.objects <= _FEW_VALUES:
        return _mended(json.loads(text), text)
    reader = _Reader(text)
    value = reader.value()
    if reader.next():
        raise reader.fault()
    return value


def widest(text: str) -> int:
    """The most bytes that a character can take in the strings that are parsed from it."""
    if "\\" in text and "\\u" in text:
        return 4 if _SURROGATE.search(text) or not text.isascii() else 2
    return 1 if text.isascii() else 4


def _mended(value: Any, text: str) -> Any:
    return _without_halves(value) if "\\" in text and _SURROGATE.search(text) else value


def _without_halves(value: Any) -> Any:
    if isinstance(value, str):
        return value if value.isascii() else _HALF.sub("\ufffd", value)
    if isinstance(value, dict):
        return {_without_halves(name): _without_halves(each) for name, each in value.items()}
    return list(map(_without_halves, value)) if isinstance(value, list) else value


class _Reader:
    """Goes into what is longer than a window, and gives `json` the runs of items that fit one."""

    def __init__(self, text: str) -> None:
        self._text, self._at, self._windows = text, 0, 0

    def next(self) -> str:
        self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
        return self._text[self._at : self._at + 1]

    def fault(self) -> json.JSONDecodeError:
        return json.JSONDecodeError("unexpected", self._text, self._at)

    def value(self) -> Any:
        opening, start = self.next(), self._at
        if opening not in _ENDS or self._windows > _MOST_WINDOWS:
            value, self._at = _decode_one(self._text, start)
            return _mended(value, self._text[start : self._at])
        self._at += 1
        whole: Any = [] if opening == "[" else {}
        if self._takes(_ENDS[opening]):
            return whole
        while True:
            items = self._run(opening) or ([self.value()] if opening == "[" else self._member())
            (whole.extend if opening == "[" else whole.update)(items)
            if self._takes(_ENDS[opening]):
                return whole
            if not self._takes(","):
                raise self.fault()

    def _takes(self, mark: str) -> bool:
        is_next = self.next() == mark
        self._at += is_next
        return is_next

    def _member(self) -> dict[str, Any]:
        if self.next() != '"':
            raise self.fault()
        name = self.value()
        if not self._takes(":"):
            raise self.fault()
        return {name: self.value()}

    def _run(self, opening: str) -> Any:
        """The next items, as far as they are whole in one window."""
        if not self.next():
            raise self.fault()
        self._windows += 1
        window = Window(self._text, self._at)
        ends = np.flatnonzero(window.depths < 0)[:1]
        if not len(ends):
            ends = np.flatnonzero(window.commas & (window.depths == 0))
        if not len(ends) or not (run := self._text[self._at : self._at + int(ends[-1])]):
            return None
        try:
            items = json.loads(opening + run + _ENDS[opening])
        except json.JSONDecodeError as error:
            self._at += error.pos - 1
            raise self.fault() from None
        self._at += len(run)
        return _mended(items, run)


def write_json(value: Any) -> str:
    """The same text as `json.dumps` gives."""
    return "".join(_pieces(value))


def json_bytes(value: Any) -> bytes:
    """Joining bytes lets go of the GIL, which joining and encoding a long text do not."""
    return b"".join([piece.encode() for piece in _pieces(value)])


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, str) and len(value) > _LONG_TEXT:
        yield '"'
        for at in range(0, len(value), _LONG_TEXT):
            yield json.dumps(value[at : at + _LONG_TEXT])[1:-1]
        yield '"'
        return
    if not isinstance(value, dict | list | tuple) or is_small(value):
        yield json.dumps(value)
        return
    is_object = isinstance(value, dict)
    items, comma = iter(value.items() if isinstance(value, dict) else value), ""
    yield "{" if is_object else "["
    while batch := list(islice(items, _BATCH)):
        for group in [batch] if is_small(batch) else ([each] for each in batch):
            yield comma
            comma = ", "
            if len(group) > 1:
                yield json.dumps(dict(group) if is_object else group)[1:-1]
            elif is_object:
                yield json.dumps({group[0][0]: 0})[1:-2]
                yield from _pieces(group[0][1])
            else:
                yield from _pieces(group[0])
    yield "}" if is_object else "]"
