"""A passage as timed words, and as segments that fit a subtitle."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagemesh_services.models.whisper.hearing import Passage
from stagemesh_services.models.whisper.languages import UNSPACED
from stagemesh_services.models.whisper.phrases import FRAME, RATE, loud_frames

# A token is said within this much of where the model looked hardest.
_REACH = RATE // 2
_PAUSE_SECONDS = 1.0
# A segment over the first length ends at its next clause, and one over the second at once.
_LONG_SECONDS, _MAX_SECONDS = 4, 8
_SENTENCE_END = re.compile(r"[.?!\u3002\uff1f\uff01\u061f\u0964]\W*$")
_CLAUSE_END = re.compile(r"[,;:\u3001\uff0c\u060c]$")
_TITLE = re.compile(r" ?(Mrs?|Ms|Dr|St|Prof|[A-Z])\.")


@dataclass
class Word:
    """`text` has its space and its punctuation. `said` numbers the tokens that have a sound."""

    text: str
    tokens: list[int]
    said: list[int]
    start: float = 0.0
    end: float = 0.0


def timed_words(passage: Passage) -> list[Word]:
    words, timings = list(_words(passage)), passage.reading.timings
    loud, previous = np.flatnonzero(loud_frames(passage.samples)) * FRAME, 0
    for before, word in zip([None, *words], words, strict=False):
        first, last = (timings[(word.said or word.tokens)[at]] for at in (0, -1))
        # A token's span takes in any pause or music beside it.
        start, stop = max(first.start, first.peak - _REACH), min(last.stop, last.peak + _REACH)
        # The model may look for a sentence's last word in the noise that follows it.
        goes_on = before and before.text[-1].isalnum() and _SENTENCE_END.search(word.text)
        runs_into = np.count_nonzero((loud >= previous) & (loud < previous + _REACH)) * FRAME
        if goes_on and start > previous + 2 * _REACH and runs_into > _REACH * 0.8:
            start, stop = previous, previous + _REACH
        if len(inside := loud[(loud + FRAME > start) & (loud < stop)]):
            start, stop = max(start, int(inside[0])), min(stop, int(inside[-1]) + FRAME)
        start = max(start, previous)
        previous = stop = min(max(stop, start + FRAME), len(passage.samples))
        word.start, word.end = ((passage.start + at) * 100 // RATE / 100 for at in (start, stop))
    return words


def segments(passage: Passage, words: list[Word]) -> Iterator[dict[str, Any]]:
    reading, run = passage.reading, []
    for word, following in zip(words, [*words[1:], None], strict=True):
        run.append(word)
        if following is None or _ends_segment(run, following):
            numbers = [number for each in run for number in each.tokens]
            yield {
                "start": run[0].start,
                "end": word.end,
                "text": "".join(each.text for each in run),
                "tokens": [reading.tokens[at] for at in numbers],
                "seek": passage.start * 100 // RATE,
                "temperature": reading.temperature,
                "avg_logprob": sum(reading.logprobs[at] for at in numbers) / len(numbers),
                "compression_ratio": reading.compression_ratio,
                "no_speech_prob": min(guess.no_speech for guess in reading.guesses),
            }
            run = []


def _ends_segment(run: list[Word], following: Word) -> bool:
    last = run[-1]
    return bool(
        (_SENTENCE_END.search(last.text) and not _TITLE.fullmatch(last.text))
        or following.start - last.end > _PAUSE_SECONDS
        or following.end - run[0].start > _MAX_SECONDS
        or (_CLAUSE_END.search(last.text) and last.end - run[0].start > _LONG_SECONDS)
    )


def _words(passage: Passage) -> Iterator[Word]:
    """A letter may take several tokens. In a script without spaces, each token starts a word."""
    letters, word = codecs.getincrementaldecoder("utf-8")("ignore"), Word("", [], [])
    is_unspaced, waiting = passage.reading.language in UNSPACED, []
    for at, spelling in enumerate(passage.reading.spellings):
        waiting.append(at)
        if not (text := letters.decode(spelling)):
            continue
        is_said = any(letter.isalnum() for letter in text)
        if word.said and (text[0] == " " or (is_unspaced and is_said and not text.isascii())):
            yield word
            word = Word("", [], [])
        word.text += text
        word.tokens += waiting
        word.said += waiting if is_said else []
        waiting = []
    if word.text.strip():
        yield word
