"""Draws a token for each row of logits, without sorting them.

A draw is the largest logit after noise, among those that `top_k` and `top_p` keep. Mostly the
largest of all is one of them, which one pass shows. For the other rows the cutoff is found four
bits at a time: each pass weighs the tokens at or over sixteen candidates.

The kernels read all that a step changes from `settings`, the logits' address too. So one CUDA graph
serves any number of rows, and nothing is copied for it.
"""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import struct

import torch
import triton
import triton.language as tl

# A seed, a temperature, top_p and top_k.
ROW = struct.Struct("qffq")
# `settings` are int64: the logits' address, the number of rows, and then each ROW.
HEADER = 2
_COLUMNS = 1024
_PROGRAMS = 3000


def draw(settings: torch.Tensor, width: int, by_count: bool, by_mass: bool) -> torch.Tensor:
    """A token for each row that `settings` has room for, or -1 where the logits are not finite.

    `by_count` says whether any row has a `top_k`, and `by_mass` whether any has a `top_p`.
    """
    most, chunks = (len(settings) - HEADER) // 3, triton.cdiv(width, _COLUMNS)
    sizes = (width, _COLUMNS, chunks, triton.next_power_of_2(chunks))
    grid = chunks, max(1, min(most, _PROGRAMS // chunks))
    sums = settings.new_empty(most, chunks, 16, dtype=torch.float32)
    marks = settings.new_empty(most, chunks, dtype=torch.int32)
    # Each row's peak, whether its logits need more than 16 bits, its two cutoffs, what they must
    # keep, and whether they are needed.
    found = settings.new_empty(most, 8, dtype=torch.int32)
    tokens, rest = settings.new_empty(most), (settings, sums, marks, found)
    _race[grid](*rest, *sizes, False)
    _finish[(most,)](*rest, tokens, *sizes, False, num_warps=1)
    if not (by_count or by_mass):
        return tokens
    _survey[grid](*rest, tokens, *sizes, num_warps=1)
    _judge[(most,)](*rest, tokens, *sizes, num_warps=1)
    for is_mass in [False] * by_count + [True] * by_mass:
        for shift in range(28, -1, -4):
            _weigh[grid](*rest, shift, *sizes, is_mass, num_warps=1)
            _narrow[(most,)](*rest, shift, *sizes, is_mass)
    _race[grid](*rest, *sizes, True)
    _finish[(most,)](*rest, tokens, *sizes, True, num_warps=1)
    return tokens


# fmt: off
@triton.jit
def _start(settings, row, WIDTH: tl.constexpr):
    logits = tl.multiple_of(tl.load(settings).to(tl.pointer_type(tl.float32)), 16)
    return logits + tl.cast(row, tl.int64) * WIDTH


@triton.jit
def _logits(settings, row, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    return tl.load(_start(settings, row, WIDTH) + at, at < WIDTH, float("-inf"))


@triton.jit
def _row(settings, row):
    """Its seed, temperature, top_p and top_k."""
    own = settings + 2 + 3 * row
    floats = (own + 1).to(tl.pointer_type(tl.float32))
    return tl.load(own), tl.load(floats), tl.load(floats + 1), tl.load(own + 2)


@triton.jit
def _key(scores):
    """Integers in the order of the scores, whose low bits are clear where theirs are."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _survey(
    settings, sums, marks, found, tokens,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr, PADDED: tl.constexpr,
):
    """A chunk's peak, the count and the mass over the token drawn, that with it, and all."""
    for row in range(tl.program_id(1), tl.load(settings + 1).to(tl.int32), tl.num_programs(1)):
        scores = _logits(settings, row, WIDTH, COLUMNS)
        _, temperature, _, _ = _row(settings, row)
        drawn = tl.load(_start(settings, row, WIDTH) + tl.maximum(tl.load(tokens + row), 0))
        weights = tl.exp((scores - drawn) * (1 / tl.maximum(temperature, 1e-9)))
        place = row * CHUNKS + tl.program_id(0)
        tl.store(marks + place, tl.max(scores.to(tl.int32, bitcast=True) & 0xFFFF, 0))
        tl.store(sums + 16 * place, tl.max(scores, 0))
        tl.store(sums + 16 * place + 1, tl.sum(tl.where(scores > drawn, 1.0, 0.0), 0))
        tl.store(sums + 16 * place + 2, tl.sum(tl.where(scores > drawn, weights, 0.0), 0))
        tl.store(sums + 16 * place + 3, tl.sum(tl.where(scores >= drawn, weights, 0.0), 0))
        tl.store(sums + 16 * place + 4, tl.sum(weights, 0))


@triton.jit
def _judge(
    settings, sums, marks, found, tokens,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr, PADDED: tl.constexpr,
):
    row, chunk = tl.program_id(0), tl.arange(0, PADDED)
    if row < tl.load(settings + 1):
        _, _, top_p, top_k = _row(settings, row)
        own, inside = sums + 16 * (row * CHUNKS + chunk), chunk < CHUNKS
        rank, over = tl.sum(tl.load(own + 1, inside, 0), 0), tl.sum(tl.load(own + 2, inside, 0), 0)
        # What `top_k` leaves is not known yet, but it has at least the mass down to this token.
        whole = tl.sum(tl.load(own + tl.where(top_k > 0, 3, 4), inside, 0), 0)
        is_unsure = ((top_k > 0) & (rank >= top_k)) | ((top_p < 1) & (over >= top_p * whole))
        peak = tl.max(tl.load(own, inside, float("-inf")), 0)
        tl.store(found + 8 * row, peak.to(tl.int32, bitcast=True))
        tl.store(found + 8 * row + 1, tl.max(tl.load(marks + row * CHUNKS + chunk, inside, 0), 0))
        tl.store(found + 8 * row + 2 + tl.arange(0, 2), -0x80000000)
        tl.store(found + 8 * row + 5, (is_unsure & (tl.load(tokens + row) >= 0)).to(tl.int32))


@triton.jit
def _searches(settings, found, row, shift, BY_MASS: tl.constexpr):
    _, _, top_p, top_k = _row(settings, row)
    is_limited = top_p < 1 if BY_MASS else top_k > 0
    has_bits = (shift >= 16) | (tl.load(found + 8 * row + 1) > 0)
    return is_limited & has_bits & (tl.load(found + 8 * row + 5) > 0)


@triton.jit(do_not_specialize=["shift"])
def _weigh(
    settings, sums, marks, found, shift,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr, PADDED: tl.constexpr,
    BY_MASS: tl.constexpr,
):
    for row in range(tl.program_id(1), tl.load(settings + 1).to(tl.int32), tl.num_programs(1)):
        if _searches(settings, found, row, shift, BY_MASS):
            scores = _logits(settings, row, WIDTH, COLUMNS)
            keys, own = _key(scores), found + 8 * row
            if BY_MASS:
                _, temperature, _, _ = _row(settings, row)
                peak = tl.load(own).to(tl.float32, bitcast=True)
                weights = tl.exp((scores - peak) * (1 / temperature))
                weights, cutoff = tl.where(keys >= tl.load(own + 2), weights, 0.0), tl.load(own + 3)
            else:
                weights, cutoff = tl.full([COLUMNS], 1.0, tl.float32), tl.load(own + 2)
            target = sums + (row * CHUNKS + tl.program_id(0)) * 16
            for digit in tl.static_range(16):
                is_over = keys >= _candidate(cutoff, digit, shift)
                tl.store(target + digit, tl.sum(tl.where(is_over, weights, 0.0), 0))


@triton.jit
def _candidate(cutoff, digit, shift):
    return (cutoff.to(tl.int64) + (tl.cast(digit, tl.int64) << shift)).to(tl.int32)


@triton.jit(do_not_specialize=["shift"])
def _narrow(
    settings, sums, marks, found, shift,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr, PADDED: tl.constexpr,
    BY_MASS: tl.constexpr,
):
    """Raises the cutoff to the highest candidate that still keeps enough."""
    row, chunk, digit = tl.program_id(0), tl.arange(0, PADDED)[:, None], tl.arange(0, 16)
    if row < tl.load(settings + 1):  # noqa: SIM102 - Triton would evaluate both sides of an `and`.
        if _searches(settings, found, row, shift, BY_MASS):
            kept = tl.sum(tl.load(sums + (row * CHUNKS + chunk) * 16 + digit, chunk < CHUNKS, 0), 0)
            _, _, top_p, top_k = _row(settings, row)
            own, enough = found + 8 * row, top_k.to(tl.float32)
            if BY_MASS:
                earlier = tl.load(own + 4).to(tl.float32, bitcast=True)
                enough = tl.where(shift == 28, top_p * tl.max(kept, 0), earlier)
            place = own + 3 if BY_MASS else own + 2
            best = _candidate(tl.load(place), tl.max(tl.where(kept >= enough, digit, 0), 0), shift)
            tl.debug_barrier()  # Every thread has read what one now writes.
            tl.store(place, best)
            tl.store(own + 4, enough.to(tl.int32, bitcast=True))


@triton.jit
def _race(
    settings, sums, marks, found,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr, PADDED: tl.constexpr,
    AGAIN: tl.constexpr,
):
    """Each chunk's winner, with a score that is infinite if the chunk has a NaN."""
    for row in range(tl.program_id(1), tl.load(settings + 1).to(tl.int32), tl.num_programs(1)):
        own = found + 8 * row
        if tl.load(own + 5) > 0 if AGAIN else True:
            scores = _logits(settings, row, WIDTH, COLUMNS)
            seed, temperature, _, _ = _row(settings, row)
            scores = tl.where(scores == scores, scores, float("inf"))
            if AGAIN:
                peak = _key(tl.load(own).to(tl.float32, bitcast=True))
                cutoff = tl.minimum(tl.maximum(tl.load(own + 2), tl.load(own + 3)), peak)
                scores = tl.where(_key(scores) >= cutoff, scores, float("-inf"))
            if temperature > 0:
                # Gumbel noise from a counter: it depends on the seed and the token alone.
                quarter = tl.program_id(0) * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)
                a, b, c, d = tl.rand4x(seed, quarter)
                uniform = tl.reshape(tl.join(tl.join(a, b), tl.join(c, d)), [COLUMNS])
                scores -= temperature * tl.log(-tl.log(tl.maximum(uniform, 1e-10)))
            best, winner = tl.max(scores, 0, return_indices=True)
            place = row * CHUNKS + tl.program_id(0)
            tl.store(sums + place, best)
            tl.store(marks + place, tl.program_id(0) * COLUMNS + winner)


@triton.jit
def _finish(
    settings, sums, marks, found, tokens,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr, PADDED: tl.constexpr,
    AGAIN: tl.constexpr,
):
    row, chunk = tl.program_id(0), tl.arange(0, PADDED)
    is_due = row < tl.load(settings + 1)
    if is_due & (tl.load(found + 8 * row + 5) > 0) if AGAIN else is_due:
        scores = tl.load(sums + row * CHUNKS + chunk, chunk < CHUNKS, float("-inf"))
        winners, best = tl.load(marks + row * CHUNKS + chunk, chunk < CHUNKS, 0), tl.max(scores, 0)
        token = tl.min(tl.where(scores == best, winners, WIDTH), 0)
        tl.store(tokens + row, tl.where(tl.abs(best) < float("inf"), token, -1))
# fmt: on
