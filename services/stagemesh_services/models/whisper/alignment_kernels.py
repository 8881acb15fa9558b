"""`plain.look` for a GPU. On the host it would cost more than all else that a window needs."""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 128


def look(past: Tensor, sound: Tensor, heads: Tensor, slot: int, text: range, states: int) -> Tensor:
    _, slots, _, count, positions, size = past.shape
    tokens, blocks, most = len(text), triton.cdiv(states, _BLOCK), sound.shape[4]
    weights = past.new_empty(len(heads), tokens, states, dtype=torch.float32)
    moments, out = weights.new_empty(len(heads), 2, states), weights.new_empty(2, tokens, states)
    _weigh[len(heads), tokens](
        *(past, sound, heads, weights, slot, text.start, tokens, states, slots, count, most),
        *(positions, size, _BLOCK, triton.next_power_of_2(triton.cdiv(most, _BLOCK))),
    )
    _measure[len(heads), blocks](weights, moments, tokens, states, _BLOCK)
    _smooth[tokens, blocks](weights, moments, out, tokens, states, len(heads), _BLOCK)
    return out


# fmt: off
@triton.jit(do_not_specialize=["slot", "start", "tokens", "states"])
def _weigh(
    past, sound, heads, weights, slot, start, tokens, states,
    SLOTS: tl.constexpr, HEADS: tl.constexpr, STATES: tl.constexpr, POSITIONS: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):
    """One head's attention for one token."""
    index, token, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)
    place = tl.load(heads + 2 * index).to(tl.int64) * SLOTS + slot
    head = tl.load(heads + 2 * index + 1)
    past += (((place * 3 + 2) * HEADS + head) * POSITIONS + start + token) * SIZE
    sound += (place * 2 * HEADS + head) * STATES * SIZE
    query, firsts = tl.load(past + lane).to(tl.float32) * SIZE**-0.5, tl.arange(0, BLOCKS) * BLOCK
    scores = tl.zeros([BLOCKS, BLOCK], tl.float32)
    for first in range(0, states, BLOCK):
        at = first + tl.arange(0, BLOCK)
        keys = tl.load(sound + at[:, None] * SIZE + lane[None, :], (at < states)[:, None], 0.0)
        found = tl.sum(keys.to(tl.float32) * query[None, :], 1)
        scores = tl.where(firsts[:, None] == first, found[None, :], scores)
    every = firsts[:, None] + tl.arange(0, BLOCK)[None, :]
    scores = tl.where(every < states, scores, -float("inf"))
    odds = tl.exp(scores - tl.max(scores))
    weights += (index * tokens + token) * states
    tl.store(weights + every, odds / tl.sum(odds), every < states)


@triton.jit(do_not_specialize=["tokens", "states"])
def _measure(weights, moments, tokens, states, BLOCK: tl.constexpr):
    """Each state's mean and standard deviation over the tokens."""
    head, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mean, squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for token in range(tokens):
        weight = tl.load(weights + (head * tokens + token) * states + at, at < states, 0.0)
        away = weight - mean
        mean += away / (token + 1)
        squares += away * (weight - mean)
    tl.store(moments + 2 * head * states + at, mean, at < states)
    tl.store(moments + (2 * head + 1) * states + at, tl.sqrt(squares / tokens), at < states)


@triton.jit(do_not_specialize=["tokens", "states"])
def _smooth(weights, moments, out, tokens, states, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """The heads' mean of the median of seven standardised weights, and of the weight itself."""
    token, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tap = tl.arange(0, 8)[None, :]
    near = tl.minimum(tl.maximum(at[:, None] + tap - 3, 0), states - 1)
    medians, looks = tl.zeros([BLOCK, 8], tl.float32), tl.zeros([BLOCK, 8], tl.float32)
    for head in range(HEADS):
        seen = tl.load(weights + (head * tokens + token) * states + near)
        mean = moments + 2 * head * states + near
        scores = (seen - tl.load(mean)) / (tl.load(mean + states) + 1e-9)
        medians += tl.sort(tl.where(tap < 7, scores, float("inf")), 1)
        looks += seen
    out += token * states + at
    tl.store(out, tl.sum(tl.where(tap == 3, medians, 0.0), 1) / HEADS, at < states)
    tl.store(out + tokens * states, tl.sum(tl.where(tap == 3, looks, 0.0), 1) / HEADS, at < states)
# fmt: on
