"""Regroups streamed text into pieces that a voice can speak."""

from __future__ import annotations

import math
import re
from collections.abc import AsyncIterator, Iterator
from time import monotonic

from stagemesh import Chunk, Param, Request
from stagemesh_services.media import cuts

# Text without punctuation is cut here, so that no piece holds a voice for long.
MAX_PIECE_CHARS = 400
# A brisk voice's pace, so that what is left to play is not overestimated.
_CHARS_PER_SECOND = 18
# The share of that for which text may be awaited. The rest is for the voice to make its sound.
_PATIENCE = 0.7
_MIN_WAIT_SECONDS = 0.25
_MIN_WORDS = 3

_CLOSERS = "\"')\\]*_`\u2019\u201d\u00bb\u300d\u300f\uff09"
_WIDE_STOPS = "\u3002\uff01\uff1f\u0964\u061f"  # CJK, Devanagari, Arabic: no space need follow
_WIDE_PAUSES = "\u3001\uff0c\uff1b\uff1a\u060c"
# Each looks only as far ahead as it must, since the next character costs a step of the model.
_BREAK = re.compile(
    rf"""(?<![.!?\u2026])(?P<stop>[.!?\u2026]++)[{_CLOSERS}]*(?=\s)
       | (?<![{_WIDE_STOPS}])[{_WIDE_STOPS}]++[{_CLOSERS}]*(?=[^{_WIDE_STOPS}{_CLOSERS}])
       | \n
       | (?P<pause>(?<!\d)[,{_WIDE_PAUSES}] | [,;:{_WIDE_PAUSES}][{_CLOSERS}]*(?=\s)
                  | (?<=\d)[{_WIDE_PAUSES}](?=\D) | (?<!\d)\u2014)
       | (?P<word>(?<=\w)(?=[^\S\n]))""",
    re.VERBOSE,
)
_SPEAKABLE = re.compile(r"[^\W_]")


class Splitter:
    """Cuts one turn's text. The pieces join up to the input, however that was chunked.

    With `first_words`, the first piece ends at the first clause, or at the first space after that
    many words which is between two plain ones.
    """

    def __init__(self, first_words: int = 0) -> None:
        self._first_words = first_words
        self._text = ""
        self._start = 0

    def feed(self, text: str) -> Iterator[str]:
        """The pieces that `text` completes."""
        self._text, self._start = self._text[self._start :] + text, 0
        while length := self._piece_length(self._text[self._start : self._start + MAX_PIECE_CHARS]):
            self._first_words = 0
            self._start += length
            yield self._text[self._start - length : self._start]

    def cut_short(self) -> str:
        """The unfinished sentence up to its last clause, or else its last word. May be empty."""
        text = self._text[self._start :]
        breaks = list(_breaks(text))
        words = [found for found in breaks if found["word"] is not None][_MIN_WORDS - 1 :]
        length = _last_cut([found for found in breaks if found["pause"]]) or _last_cut(words)
        self._start += length
        return text[:length]

    def flush(self) -> str:
        """Whatever is left."""
        rest, self._text, self._start = self._text[self._start :], "", 0
        return rest

    def _piece_length(self, text: str) -> int:
        """The length of the piece that `text` begins with, or 0 if that is not complete."""
        for found in _breaks(text):
            if not self._wants(found):
                continue
            if may_cut := _may_cut(found):
                return found.end()
            if may_cut is None:
                break
        return forced_cut(text) if len(text) == MAX_PIECE_CHARS else 0

    def _wants(self, found: re.Match[str]) -> bool:
        if found["word"] is not None:
            return 0 < self._first_words <= len(found.string[: found.start()].split())
        return self._first_words > 0 or not found["pause"]


def _may_cut(found: re.Match[str]) -> bool | None:
    """None if that depends on text which has not come yet."""
    text, end = found.string, found.end()
    before, after = text[max(end - MAX_PIECE_CHARS, 0) : end], text[end : end + MAX_PIECE_CHARS]
    if found[0] == "\n":
        return True
    if found["word"] is not None:
        may_cut = cuts.may_cut_at_space(before, after)
    elif found["pause"]:
        may_cut = cuts.may_cut_at_pause(before, after)
    else:
        may_cut = found["stop"] != "." or cuts.may_cut_at_stop(before[: -len(found[0])], after)
    return False if may_cut is False or cuts.in_markup(before) else may_cut


def _last_cut(places: list[re.Match[str]]) -> int:
    return next((found.end() for found in reversed(places) if _may_cut(found)), 0)


def _breaks(text: str) -> Iterator[re.Match[str]]:
    """Where a piece could end and have something to speak."""
    if speakable := _SPEAKABLE.search(text):
        yield from _BREAK.finditer(text, speakable.end())


def forced_cut(text: str) -> int:
    """Where to cut text that is too long: its last pause, else its last space, else its end.

    It passes over those inside an amount, a date or a link, if there are others.
    """
    half = len(text) // 2
    for start in (half, 1):
        breaks = list(_BREAK.finditer(text, start))
        pauses = [found for found in breaks if found["pause"]]
        words = [found for found in breaks if found["word"] is not None]
        if end := _last_cut(pauses) or _last_cut(words):
            return end
    # After a word, which may be a unit, rather than after its number.
    for pattern in (r"[^\W\d](?=\s)", r"\S(?=\s)"):
        start = 0 if cuts.in_link(text) else half
        if ends := [found.end() for found in re.compile(pattern).finditer(text, start)]:
            return ends[-1]
    return max(len(text.rstrip("0123456789.,$")), half) or len(text)


class PacedSplitter(Splitter):
    """Also cuts a sentence that is written so slowly that a listener would be left in silence."""

    def __init__(self, first_words: int) -> None:
        super().__init__(first_words)
        self._playing_until = 0.0
        self._due = math.inf

    def feed(self, text: str) -> Iterator[str]:
        now = monotonic()
        for piece in super().feed(text):
            yield self._played(piece, now)
        if now > self._due and (piece := self.cut_short()):
            yield self._played(piece, now)

    def _played(self, piece: str, now: float) -> str:
        self._playing_until = max(self._playing_until, now) + len(piece) / _CHARS_PER_SECOND
        self._due = now + max((self._playing_until - now) * _PATIENCE, _MIN_WAIT_SECONDS)
        return piece


async def sentences(request: Request) -> AsyncIterator[Chunk]:
    """Passes on each turn's first clause as soon as it is written, then whole sentences."""
    first_words = request.params["first_words"]
    make_splitter = PacedSplitter if first_words else Splitter
    splitter = make_splitter(first_words)
    async for chunk in request.inputs:
        for piece in splitter.feed(chunk.text):
            yield Chunk(text=piece)
        if chunk.segment_end:
            yield Chunk(text=splitter.flush(), segment_end=True)
            splitter = make_splitter(first_words)
    if rest := splitter.flush():
        yield Chunk(text=rest, segment_end=True)


sentences.params = {  # type: ignore[attr-defined]
    "first_words": Param(
        int, 8, "After so many words a turn's first piece ends; 0 waits for sentences.", minimum=0
    ),
}
