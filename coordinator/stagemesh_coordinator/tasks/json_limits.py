"""The limits on a client's JSON, which are checked before any of it is parsed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagemesh.limits import KIB, MAX_VALUES
from stagemesh_coordinator.tasks.bulk import VALUE_BYTES
from stagemesh_coordinator.tasks.errors import ApiError

# Far more than can be sent to a stage, so that the refusal of a deep schema names its field.
MAX_JSON_DEPTH = 128
# Strings, names, arrays and objects. They cost several times what a number does.
MAX_JSON_OBJECTS = MAX_VALUES // 4
WINDOW = 16 * KIB
_OBJECT_BYTES = 80
_QUOTE, _COMMA = b'",'
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


@dataclass
class Count:
    values: int = 0
    objects: int = 0

    @property
    def size(self) -> int:
        """The memory that they take, but for the characters of the strings."""
        return self.values * VALUE_BYTES + self.objects * _OBJECT_BYTES


# A task that is started inside `one_document` keeps its list, which is empty from its end on.
_earlier: ContextVar[list[Count]] = ContextVar("earlier")


@contextlib.contextmanager
def one_document() -> Iterator[None]:
    """In the block, JSON that comes inside strings shares the limits of the JSON around it."""
    token = _earlier.set(total := [Count()])
    try:
        yield
    finally:
        total.clear()
        _earlier.reset(token)


def check_json(text: str, what: str) -> Count:
    """It need not be valid: a parser gets no further than its first fault."""
    (total,) = _earlier.get(None) or [Count()]
    count = Count()
    for values, objects, depth in _counts(text):
        for each in (count, total):
            each.values += values
            each.objects += objects
        if depth > MAX_JSON_DEPTH:
            raise ApiError(f"{what} is nested too deeply: the limit is {MAX_JSON_DEPTH} levels")
        if total.values > MAX_VALUES or total.objects > MAX_JSON_OBJECTS:
            limits = f"{MAX_VALUES}, and {MAX_JSON_OBJECTS} for strings, arrays and objects"
            raise ApiError(f"{what} has too many values: the limit is {limits}")
    return count


def _counts(text: str) -> Iterator[tuple[int, int, int]]:
    """The values and the objects in each piece of the text, and how deep it goes at most."""
    if len(text) <= WINDOW and (opened := text.count("[") + text.count("{")) <= MAX_JSON_DEPTH:
        yield text.count(",") + 1, opened + text.count('"') // 2, opened
        return
    yield 1, 0, 0
    at, depth, in_string, quote = 0, 0, False, -1
    while at < len(text):
        if in_string and quote < at:
            if (quote := text.find('"', at)) < 0:
                return
            if text[quote - 1] != "\\":  # Base64 is passed over at the speed of memchr.
                at = quote
        window = Window(text, at, in_string)
        deepest = depth + int(window.depths.max())
        yield int(window.commas.sum()), window.objects, deepest
        at, depth, in_string = window.end, depth + int(window.depths[-1]), window.ends_in_string


class Window:
    """The commas of a piece of JSON, and the depth after each character, with strings left out."""

    def __init__(self, text: str, start: int, in_string: bool = False) -> None:
        plain = text[start : start + WINDOW].encode("latin-1", "replace")
        plain = plain.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self.end = start + len(plain) + plain.endswith(b"\\")
        codes = np.frombuffer(plain, np.uint8)
        quotes = codes == _QUOTE
        inside = np.logical_xor.accumulate(quotes) ^ in_string
        steps = _STEPS.take(codes) * ~inside
        self.commas: Any = (codes == _COMMA) & ~inside
        self.depths: Any = steps.cumsum(dtype=np.int32)
        self.objects = int(np.count_nonzero(steps > 0) + np.count_nonzero(quotes & inside))
        self.ends_in_string = bool(inside[-1])
