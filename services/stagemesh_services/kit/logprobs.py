"""Gives log-probabilities their tokens' text, and keeps them in step with the answer's."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

Entry = dict[str, Any]

# A byte-level vocabulary spells printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {chr(b): b for b in _PRINTABLE} | {chr(256 + at): b for at, b in enumerate(_OTHERS)}


class Logprobs:
    """Holds each entry until the text of its token has begun to leave. Some never does."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Each with the place in the answer where its text starts.
        self._waiting: list[tuple[int, Entry]] = []

    def add(self, entry: Entry, start: int) -> None:
        others = [self._spelled(each) for each in entry["top_logprobs"]]
        self._waiting.append((start, self._spelled(entry) | {"top_logprobs": others}))

    def take(self, sent: float) -> list[Entry]:
        """Those that start within the first `sent` characters."""
        if not self._waiting:
            return []
        due = [entry for start, entry in self._waiting if start < sent]
        del self._waiting[: len(due)]
        return due

    def _spelled(self, entry: Entry) -> Entry:
        data = _token_bytes(self._tokenizer, entry["id"])
        return entry | {"token": data.decode(errors="backslashreplace"), "bytes": data}


@lru_cache(1 << 16)
def _token_bytes(tokenizer: Any, token: int) -> bytes:
    # Twice, since a decoder may trim the space of a text's first token.
    once, twice = (
        tokenizer.decode([token] * count, clean_up_tokenization_spaces=False) for count in (1, 2)
    )
    if "\ufffd" in once:
        piece = tokenizer.convert_ids_to_tokens(token)
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        if all(letter in _BYTES for letter in piece):
            return bytes(_BYTES[letter] for letter in piece)
    return twice[len(once) :].encode()
