"""Finds the stretches of sound between a window's pauses, by their level alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stagemesh_services.kit import quietest_point

RATE = 16_000
MAX_PHRASE_SECONDS = 5
FRAME = 480  # 30 ms
_PAUSE_FRAMES = 5
# Less than this says little about its language, so it joins a neighbour that is near.
_SHORT, _NEAR = 1.2 * RATE, 0.6 * RATE
_SILENT = 1e-4


class Phrase(NamedTuple):
    """Sample numbers."""

    start: int
    stop: int

    @property
    def seconds(self) -> float:
        return (self.stop - self.start) / RATE


def may_hold_speech(samples: np.ndarray, rate: int) -> bool:
    """False for silence, hiss and hum, whose level is steady, and for less than a syllable."""
    return _varies(_levels(samples, FRAME * rate // RATE))


def loud_frames(samples: np.ndarray) -> np.ndarray:
    return _loud(_levels(samples, FRAME))


def find_phrases(samples: np.ndarray) -> list[Phrase]:
    levels = _levels(samples, FRAME)
    if not _varies(levels) or not (loud := np.flatnonzero(_loud(levels)).tolist()):
        return []
    pauses = [(a, b) for a, b in pairwise(loud) if b - a > _PAUSE_FRAMES]
    firsts, lasts = [loud[0], *(b for _, b in pauses)], [*(a for a, _ in pauses), loud[-1]]
    found = [Phrase(a * FRAME, (b + 1) * FRAME) for a, b in zip(firsts, lasts, strict=True)]
    parts = [part for each in found for part in _short_parts(samples, each)]
    # Every cut is between two frames.
    return _joined([p for p in parts if _varies(levels[p.start // FRAME : p.stop // FRAME])])


def quietest_near(samples: np.ndarray, at: int) -> int:
    """The likeliest gap between two words, within 0.2 s."""
    start = max(0, at - 6 * FRAME)
    return (
        start + int(_levels(samples[start : at + 6 * FRAME], FRAME).argmin()) * FRAME + FRAME // 2
    )


def _levels(samples: np.ndarray, size: int) -> np.ndarray:
    return samples[: len(samples) // size * size].reshape(-1, size).std(axis=1)


def _varies(levels: np.ndarray) -> bool:
    return len(levels) > 2 and bool(levels.max() > max(_SILENT, 1.5 * levels.min()))


def _loud(levels: np.ndarray) -> np.ndarray:
    """Each is compared with the second around it, so that a quiet speaker counts too."""
    around = np.zeros(len(levels) + 50, levels.dtype)
    around[25:-25] = levels
    for reach in (1, 2, 4, 8, 16, 19):  # After these, each is the greatest of 51.
        around = np.maximum(around[:-reach], around[reach:])
    return levels > np.maximum(_SILENT, around / 16)


def _short_parts(samples: np.ndarray, phrase: Phrase) -> Iterator[Phrase]:
    if phrase.seconds <= MAX_PHRASE_SECONDS:
        yield phrase
        return
    margin = int(_SHORT)
    cut = quietest_point(samples, RATE, phrase.start + margin, phrase.stop - margin)
    yield from _short_parts(samples, Phrase(phrase.start, cut))
    yield from _short_parts(samples, Phrase(cut, phrase.stop))


def _joined(phrases: list[Phrase]) -> list[Phrase]:
    """Across the shortest pauses first, and only to the nearer neighbour: the other one may be
    another speaker's, in another language."""
    while True:
        pauses = [math.inf, *(b.start - a.stop for a, b in pairwise(phrases)), math.inf]
        joins = []
        for at, phrase in enumerate(phrases):
            pause, first = min((pauses[at], at - 1), (pauses[at + 1], at))
            if phrase.stop - phrase.start < _SHORT and pause < _NEAR:
                joined = Phrase(phrases[first].start, phrases[first + 1].stop)
                joins += [(pause, first, joined)] * (joined.seconds <= MAX_PHRASE_SECONDS)
        if not joins:
            return phrases
        _, first, joined = min(joins)
        phrases[first : first + 2] = [joined]
