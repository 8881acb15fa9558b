"""Typed reading of one map of a Document, with errors that point at the line."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

from stagemesh.errors import unknown_name
from stagemesh.limits import MAX_NESTING
from stagemesh.pipeline.document import Document, Keys
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.yaml_reader import unquoted

FLAGS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


def shown(value: Any) -> str:
    """A value in the words of someone who writes YAML."""
    if isinstance(value, dict | list):
        return ("a " if value else "an empty ") + ("map" if isinstance(value, dict) else "list")
    if isinstance(value, bool):
        return str(value).lower()
    return "nothing" if value is None else f"{value!r:.80}"


def as_number(value: Any) -> Any:
    """Templates tend to put numbers in quotes."""
    number = unquoted(value.strip()) if isinstance(value, str) else value
    return number if type(number) in (int, float) else value


class Fields:
    """One map of a document. A key that is null counts as absent."""

    def __init__(self, document: Document, keys: Keys, what: str, known: Sequence[str]) -> None:
        self.document, self.keys, self.what = document, keys, what
        data = document.data
        for key in keys:
            data = data[key]
        if not isinstance(data, dict):
            raise document.error(
                keys, f"{what} must be a map with keys such as `{known[0]}`, not {shown(data)}"
            )
        self.data: dict[str, Any] = data
        for key in data:
            if key not in known and (keys or not str(key).startswith("x-")):
                raise self.error(key, unknown_name("key", str(key), known) + _key_hint(str(key)))

    def error(self, key: str, message: str, *below: str | int) -> PipelineError:
        where = f"{self.what}: " if self.keys else ""
        return self.document.error((*self.keys, key, *below), where + message)

    def wrong(self, key: str, expected: str) -> PipelineError:
        return self.error(key, f"`{key}` must be {expected}, not {shown(self.get(key))}")

    def get(self, key: str) -> Any:
        return self.data.get(key)

    def text(self, key: str) -> str | None:
        value = self.get(key)
        if isinstance(value, int | float):
            raise self.wrong(key, "text (put it in quotes)")
        if value is not None and not (isinstance(value, str) and value.strip()):
            raise self.wrong(key, "text")
        if value is not None and any(character < " " for character in value.strip()):
            raise self.wrong(key, "one line of visible characters")
        return value and value.strip()

    def required_text(self, key: str) -> str:
        if (value := self.text(key)) is None:
            raise self.error(key, f"`{key}` is missing")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        """One text, or a list of distinct ones."""
        value = self.get(key)
        if value is None:
            return ()
        items = value if isinstance(value, list) else [value]
        if not items or not all(isinstance(item, str) for item in items):
            raise self.wrong(key, "text or a list of texts")
        seen = set()
        for index, item in enumerate(items):
            if item in seen:
                raise self.error(key, f"`{key}` lists '{item}' twice", index)
            seen.add(item)
        return tuple(items)

    def choice(self, key: str, choices: Sequence[str]) -> str | None:
        value = self.get(key)
        if value is not None and not isinstance(value, str):
            raise self.wrong(key, f"one of {', '.join(choices)}")
        if value is not None and value.lower() not in choices:
            raise self.error(key, unknown_name(key, value, choices))
        return value and value.lower()

    def count(self, key: str, default: int, most: int = 2**31 - 1) -> int:
        value = as_number(self.get(key))
        if value is None:
            return default
        if type(value) is not int or not 1 <= value <= most:
            raise self.wrong(key, f"a whole number from 1 to {most}")
        return value

    def seconds(self, key: str, default: float) -> float:
        value = as_number(self.get(key))
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 < value < 2**31:
            raise self.wrong(key, "a number of seconds above 0 and below 2147483648")
        return float(value)

    def optional_wait(self, key: str) -> float | None:
        value = as_number(self.get(key))
        if value is None:
            return None
        if type(value) not in (int, float) or not 0 <= value < 2**31:
            raise self.wrong(key, "a number of seconds, 0 or more and below 2147483648")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key)
        if value is None:
            return default
        if str(value).lower() not in FLAGS:
            raise self.wrong(key, "true or false")
        return FLAGS[str(value).lower()]

    def values(self, key: str) -> dict[str, Any]:
        """A map of anything that the wire can carry."""
        value = self.get(key)
        if value is None:
            return {}
        if not isinstance(value, dict):
            raise self.wrong(key, "a map of names to values")
        self._check_plain(key, value, ())
        return copy.deepcopy(value)

    def _check_plain(self, key: str, value: Any, below: Keys) -> None:
        problem = None
        if len(below) > MAX_NESTING:
            problem = f"is nested more than {MAX_NESTING} levels deep"
        elif isinstance(value, dict):
            for name, each in value.items():
                if not isinstance(name, str):
                    problem = f"has a key that is not text: {shown(name)}"
                elif each is None and ":" in name:
                    problem = f"has the key '{name}' with no value; put a space after the colon"
                self._check_plain(key, each, (*below, name))
        elif isinstance(value, list):
            for index, each in enumerate(value):
                self._check_plain(key, each, (*below, index))
        elif isinstance(value, int) and not -(2**63) <= value < 2**63:
            problem = "does not fit in 64 bits"
        elif isinstance(value, float) and math.isnan(value):
            problem = "is not a number"
        elif not isinstance(value, str | int | float | None):
            problem = f"is a {type(value).__name__}, which cannot be sent to a stage"
        if problem:
            raise self.error(key, f"`{'.'.join(map(str, (key, *below)))}` {problem}", *below)


def _key_hint(key: str) -> str:
    if key.isdigit():
        return ' (inside { }, quote a value that holds a comma: "0,1")'
    if not key.isprintable():
        return f" (it holds an invisible character: {key!a})"
    return " (put a space after the colon)" if ":" in key else ""
