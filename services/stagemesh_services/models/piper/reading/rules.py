"""A table of rewrites, and the patterns that several tables share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

Found = re.Match[str]
Replacement = str | Callable[[Found], str]
Rules = list[tuple[re.Pattern[str], Replacement]]

# Not inside a word or another number.
START = r"(?<![\w.])(?<!\d[,:/])"
END = r"(?!\w|[.,:/]\d)"
NUMBER = r"(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
DASH = r"[-\u2013\u2014~]"
# A full stop that belongs to an abbreviation alone, and does not also end the sentence.
INNER_STOP = r"(?:\.(?=\s*[,;:)?!/]|\s+[a-z\d(]))?"
_NO_NOUN = "(?:and|or|is|was|will|to|for|of|in|on|at|per|an?|the)"


def rules(*pairs: tuple[str, Replacement]) -> Rules:
    return [(re.compile(pattern, re.MULTILINE), replacement) for pattern, replacement in pairs]


def apply(table: Rules, text: str) -> str:
    for pattern, replacement in table:
        text = pattern.sub(replacement, text)
    return text


def any_of(words: Iterable[str]) -> str:
    """A pattern for one of `words`, which tries the longest first."""
    return "(?:" + "|".join(map(re.escape, sorted(words, key=len, reverse=True))) + ")"


def pairs(text: str) -> dict[str, str]:
    """From "km=kilometer; kg kgs=kilogram"."""
    entries = (entry.rpartition("=") for entry in text.split(";"))
    return {key: value.strip() for keys, _, value in entries for key in keys.split()}


def follows(found: Found, pattern: str) -> bool:
    """Whether the words just before `found` match, in either case."""
    before = found.string[max(found.start() - 40, 0) : found.start()]
    return bool(re.search(rf"(?<!\w)(?:{pattern})\s*\Z", before, re.IGNORECASE))


def precedes(found: Found, pattern: str) -> bool:
    return bool(re.compile(pattern).match(found.string, found.end()))


def describes(found: Found) -> bool:
    """Whether an amount stands before its noun, as in "a 5 km run", and so takes no plural."""
    return follows(found, "an?|this|each|every") and precedes(found, rf" (?!{_NO_NOUN}\b)[A-Za-z]")


def ordinal(number: int) -> str:
    suffix = "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"


def quantity(number: str) -> str:
    """With a comma in four digits, so that no later rule takes them for a year."""
    return re.sub(r"(?<![\d.,])([1-9])(\d{3})(?![\d,])", r"\1,\2", number)
