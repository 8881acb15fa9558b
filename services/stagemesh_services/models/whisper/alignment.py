"""From where the decoder looked to when each token was said."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

SAMPLES_A_STATE = 320  # The encoder gives 50 states a second.


class Timing(NamedTuple):
    """Sample numbers. The tokens' spans cover the sound, pauses included."""

    start: int
    peak: int
    stop: int


def places(weights: np.ndarray) -> list[list[int]]:
    """For each token, the state at which it starts and the one at which the heads look hardest.

    `weights` is [heads, tokens, states], and has the end token.
    """
    # As Whisper's authors do: each state's weights are standardised, and then smoothed over time.
    scores = (weights - weights.mean(1, keepdims=True)) / (weights.std(1, keepdims=True) + 1e-9)
    starts, looks = _best_path(_median_of_seven(scores).mean(0)), weights.mean(0)
    spans = zip(starts, [*starts[1:], len(looks[0])], looks, strict=True)
    return [[start, start + int(look[start : stop + 1].argmax())] for start, stop, look in spans]


def timings(found: list[list[int]], states: int) -> list[Timing]:
    stops = [*(start for start, _ in found[1:]), states]
    return [
        Timing(SAMPLES_A_STATE * start, SAMPLES_A_STATE * peak, SAMPLES_A_STATE * stop)
        for (start, peak), stop in zip(found, stops, strict=True)
    ]


def _median_of_seven(scores: np.ndarray) -> np.ndarray:
    """Along the last axis. Sorting each seven would take several times as long."""
    padded, size = np.pad(scores, ((0, 0), (0, 0), (3, 3)), "edge"), scores.shape[2]
    # Neither the least nor the greatest of five can be the median of seven. Both are dropped, the
    # next one joins, and so on until one is left.
    held = [padded[..., at : at + size] for at in range(4)]
    for at in range(4, 7):
        low, high = np.minimum(held[0], held[1]), np.maximum(held[0], held[1])
        rest, held = [*held[2:], padded[..., at : at + size]], []
        for each in rest:
            low, each = np.minimum(low, each), np.maximum(low, each)
            held.append(np.minimum(high, each))
            high = np.maximum(high, each)
    return held[0]


def _best_path(scores: np.ndarray) -> list[int]:
    """The state at which each token starts, on the way through them all that scores the most."""
    sums = np.zeros((len(scores), scores.shape[1] + 1))
    scores.cumsum(1, np.float64, sums[:, 1:])
    # best[s]: the highest score with which the tokens so far can end just before state s.
    best, entries = sums[0], []
    for row in sums[1:]:
        entries.append(best - row)
        best = np.maximum.accumulate(entries[-1]) + row
    starts = [scores.shape[1] - 1]
    for entry in reversed(entries):
        starts.append(int(entry[: starts[-1] + 1].argmax()))
    return [0, *starts[:0:-1]]
