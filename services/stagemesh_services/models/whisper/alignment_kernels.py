"""`plain.look` for a GPU. On the host it would cost more than all else that a window needs."""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 128


def look(past: Tensor, sound: Tensor, heads: Tensor, span: Tensor) -> Tensor:
    """Has a line for every position, so that one graph serves all texts. Most programs are idle."""
    _, slots, _, count, positions, size = past.shape
    states = sound.shape[4]
    blocks, row = triton.cdiv(states, _BLOCK), triton.next_power_of_2(max(states, _BLOCK))
    weights = past.new_empty(len(heads), positions, row, dtype=torch.float32)
    moments, gaze = weights.new_empty(len(heads), 2, row), weights.new_empty(2, positions, row)
    entries = weights.new_empty(positions, row, dtype=torch.float64)
    out = span.new_empty(positions, 2)
    _weigh[len(heads), positions](
        past, sound, heads, span, weights, slots, count, states, size, positions, row, _BLOCK
    )
    _measure[len(heads), blocks](weights, span, moments, positions, row, _BLOCK)
    _smooth[positions, blocks](weights, moments, span, gaze, len(heads), positions, row, _BLOCK)
    _trace[(1,)](gaze, span, entries, out, positions, row, num_warps=8)
    return out


# fmt: off
@triton.jit
def _weigh(
    past, sound, heads, span, weights, SLOTS: tl.constexpr, HEADS: tl.constexpr,
    STATES: tl.constexpr, SIZE: tl.constexpr, POSITIONS: tl.constexpr, ROW: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One head's attention for one token."""
    index, token, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)
    if token >= tl.load(span + 2):
        return
    start, states = tl.load(span + 1), tl.load(span + 3)
    place = tl.load(heads + 2 * index).to(tl.int64) * SLOTS + tl.load(span)
    head = tl.load(heads + 2 * index + 1)
    past += (((place * 3 + 2) * HEADS + head) * POSITIONS + start + token) * SIZE
    sound += (place * 2 * HEADS + head) * STATES * SIZE
    query = tl.load(past + lane).to(tl.float32) * SIZE**-0.5
    firsts, scores = tl.arange(0, ROW // BLOCK) * BLOCK, tl.zeros([ROW // BLOCK, BLOCK], tl.float32)
    for first in range(0, states, BLOCK):
        at = first + tl.arange(0, BLOCK)
        keys = tl.load(sound + at[:, None] * SIZE + lane[None, :], (at < states)[:, None], 0.0)
        found = tl.sum(keys.to(tl.float32) * query[None, :], 1)
        scores = tl.where(firsts[:, None] == first, found[None, :], scores)
    every = firsts[:, None] + tl.arange(0, BLOCK)[None, :]
    scores = tl.where(every < states, scores, -float("inf"))
    odds = tl.exp(scores - tl.max(scores))
    tl.store(weights + (index * POSITIONS + token) * ROW + every, odds / tl.sum(odds))


@triton.jit
def _measure(
    weights, span, moments, POSITIONS: tl.constexpr, ROW: tl.constexpr, BLOCK: tl.constexpr
):
    """Each state's mean and standard deviation over the tokens."""
    head, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(span + 2)
    mean, squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for token in range(tokens):
        weight = tl.load(weights + (head * POSITIONS + token) * ROW + at)
        away = weight - mean
        mean += away / (token + 1)
        squares += away * (weight - mean)
    tl.store(moments + 2 * head * ROW + at, mean)
    tl.store(moments + (2 * head + 1) * ROW + at, tl.sqrt(squares / tokens))


@triton.jit
def _smooth(
    weights, moments, span, gaze,
    HEADS: tl.constexpr, POSITIONS: tl.constexpr, ROW: tl.constexpr, BLOCK: tl.constexpr,
):
    """The heads' mean of the median of seven standardised weights, and of the weight itself."""
    token, first, states = tl.program_id(0), tl.program_id(1) * BLOCK, tl.load(span + 3)
    if (token >= tl.load(span + 2)) | (first >= states):
        return
    at, tap = first + tl.arange(0, BLOCK), tl.arange(0, 8)[None, :]
    near = tl.minimum(tl.maximum(at[:, None] + tap - 3, 0), states - 1)
    medians, looks = tl.zeros([BLOCK, 8], tl.float32), tl.zeros([BLOCK, 8], tl.float32)
    for head in range(HEADS):
        seen = tl.load(weights + (head * POSITIONS + token) * ROW + near)
        mean = moments + 2 * head * ROW + near
        scores = (seen - tl.load(mean)) / (tl.load(mean + ROW) + 1e-9)
        medians += tl.sort(tl.where(tap < 7, scores, float("inf")), 1)
        looks += seen
    gaze += token * ROW + at
    tl.store(gaze, tl.sum(tl.where(tap == 3, medians, 0.0), 1) / HEADS)
    tl.store(gaze + POSITIONS * ROW, tl.sum(tl.where(tap == 3, looks, 0.0), 1) / HEADS)


@triton.jit
def _greater(one, other):
    return tl.maximum(one, other)


@triton.jit
def _trace(gaze, span, entries, out, POSITIONS: tl.constexpr, ROW: tl.constexpr):
    """The best path, as `alignment.py` finds it, and each token's peak."""
    tokens, states, at = tl.load(span + 2), tl.load(span + 3), tl.arange(0, ROW)
    best = tl.zeros([ROW], tl.float64)
    for token in range(tokens):
        before = tl.load(gaze + token * ROW + at - 1, (at > 0) & (at < states), 0.0)
        sums = tl.cumsum(before.to(tl.float64), 0)
        # The first token can start only at the first state.
        entry = tl.where((token > 0) | (at == 0), best - sums, -float("inf"))
        tl.store(entries + token * ROW + at, entry)
        best = tl.associative_scan(entry, 0, _greater) + sums
    tl.debug_barrier()
    stop = states - 1
    for back in range(tokens):
        line = tokens - 1 - back
        start = tl.argmax(tl.load(entries + line * ROW + at, at <= stop, -float("inf")), 0)
        looks = tl.load(gaze + (POSITIONS + line) * ROW + at, (at >= start) & (at <= stop), -1.0)
        tl.store(out + 2 * line, start)
        tl.store(out + 2 * line + 1, tl.argmax(looks, 0))
        stop = start
# fmt: on
