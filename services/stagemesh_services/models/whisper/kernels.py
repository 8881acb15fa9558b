"""The operations of `plain.py` for a GPU. None waits for it, so graphs can hold them."""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from stagemesh_services.models.whisper import plain
from stagemesh_services.models.whisper.alignment_kernels import look as look

# cuDNN's compiles a plan for each shape, but the encoder has few, and meets them all as it loads.
_ATTENTION = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def add_norm(x: Tensor, delta: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    out, width = torch.empty_like(x), x.shape[-1]
    _add_norm[(x.numel() // width,)](
        *(x, delta, norm.weight, norm.bias, out, norm.eps, width),
        0 if delta.dim() == 1 else width,
        *(triton.next_power_of_2(width), x.dtype == torch.float16),
    )
    return x, out


def add_product(
    x: Tensor, given: Tensor, linear: nn.Linear, norm: nn.LayerNorm
) -> tuple[Tensor, Tensor]:
    # The product adds itself to `x` at no cost, which leaves the norm less to read.
    return add_norm(x.addmm_(given, linear.weight.T), linear.bias, norm)


def expand(x: Tensor, linear: nn.Linear) -> Tensor:
    if x.dtype != torch.bfloat16:
        return plain.expand(x, linear)
    # cuBLAS applies GELU within the product, by an approximation that bfloat16's rounding hides.
    return torch._addmm_activation(linear.bias, x, linear.weight.T, use_gelu=True)


def copy(target: Tensor, source: Tensor) -> None:
    # torch transposes an element at a time, so these are as wide as they can be.
    target.view(torch.complex128).copy_(source.view(torch.complex128))


def attend_all(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(_ATTENTION, set_priority=True):
        return functional.scaled_dot_product_attention(q, k, v)


def attend_text(qkv: Tensor, past: Tensor, rows: Tensor) -> Tensor:
    _, _, heads, positions, size = past.shape
    out = qkv.new_empty(len(rows), heads * size)
    _attend_text[len(rows), heads](qkv, past, rows, out, heads, positions, size, 32)
    return out


def attend_sound(q: Tensor, sound: Tensor, past: Tensor, rows: Tensor) -> Tensor:
    slots, _, heads, states, size = sound.shape
    out = torch.empty_like(q)
    _attend_sound[len(rows), heads](
        *(q, sound, past, rows, out, slots - 1, heads, states, past.shape[3], size),
        *(64, 8 // q.itemsize),
    )
    return out


def choose(logits: Tensor, asks: Tensor, bars: Tensor, noise: Tensor, telling: Tensor) -> Tensor:
    out, languages = bars.new_empty(len(asks), 2 + len(telling)), len(telling) - 1
    _choose[(len(asks),)](
        *(logits, asks, bars, noise, telling, out, logits.stride(0), bars.shape[1]),
        *(languages, triton.next_power_of_2(languages), 8192),
        num_warps=16,
    )
    return out


# fmt: off
@triton.jit
def _add_norm(
    x, delta, weight, bias, out, eps,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, CLAMP: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * WIDTH + column, column < WIDTH
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    value += tl.load(delta + row * STRIDE + column, inside, 0.0).to(tl.float32)
    if CLAMP:
        # Not `minimum` and `maximum`, which would hide a NaN.
        value = tl.where(value > 64504.0, 64504.0, tl.where(value < -64504.0, -64504.0, value))
    tl.store(x + at, value, inside)
    value = tl.where(inside, value - tl.sum(value) / WIDTH, 0.0)
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps)
    value *= tl.load(weight + column, inside).to(tl.float32)
    tl.store(out + at, value + tl.load(bias + column, inside).to(tl.float32), inside)


@triton.jit
def _absorb(query, keys, values, live, top, mass, result):
    """Adds a block of keys and values, given by their addresses, to running softmaxes.

    Each place in the block has its own, so that no warp waits for another until the end.
    """
    k, v = tl.load(keys, live[:, None], 0.0), tl.load(values, live[:, None], 0.0)
    scores = tl.where(live, tl.sum(k.to(tl.float32) * query[None, :], 1), -float("inf"))
    higher = tl.maximum(top, scores)
    odds, fade = tl.exp(scores - higher), tl.exp(top - higher)
    return higher, mass * fade + odds, result * fade[:, None] + odds[:, None] * v.to(tl.float32)


@triton.jit
def _merge(top, mass, result):
    share = tl.exp(top - tl.max(top))
    return tl.sum(result * share[:, None], 0) / tl.sum(mass * share)


@triton.jit
def _attend_text(
    qkv, past, rows, out,
    HEADS: tl.constexpr, POSITIONS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):
    WIDTH: tl.constexpr = HEADS * SIZE
    PLANE: tl.constexpr = WIDTH * POSITIONS
    row, head, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)
    line = rows + row * 7
    slot, position, above = tl.load(line + 1).to(tl.int64), tl.load(line + 2), tl.load(line + 3)
    own = qkv + row * 3 * WIDTH + head * SIZE
    kept = past + slot * 3 * PLANE + head * POSITIONS * SIZE
    query = tl.load(own + lane).to(tl.float32) * SIZE**-0.5
    tl.store(kept + position * SIZE + lane, tl.load(own + WIDTH + lane))
    tl.store(kept + PLANE + position * SIZE + lane, tl.load(own + 2 * WIDTH + lane))
    top, mass = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    result = tl.zeros([BLOCK, SIZE], tl.float32)
    for start in range(0, position - above, BLOCK):
        at = start + tl.arange(0, BLOCK)
        keys = kept + at[:, None] * SIZE + lane[None, :]
        live = at < position - above
        top, mass, result = _absorb(query, keys, keys + PLANE, live, top, mass, result)
    # This step's own tokens may not have reached the cache yet.
    for start in range(0, above + 1, BLOCK):
        at = start + tl.arange(0, BLOCK)
        keys = own + WIDTH - at[:, None] * 3 * WIDTH + lane[None, :]
        top, mass, result = _absorb(query, keys, keys + WIDTH, at <= above, top, mass, result)
    tl.store(out + row * WIDTH + head * SIZE + lane, _merge(top, mass, result))


@triton.jit(do_not_specialize=["silence"])
def _attend_sound(
    q, sound, past, rows, out, silence, HEADS: tl.constexpr, STATES: tl.constexpr,
    POSITIONS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):
    row, head, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)
    line, own = rows + row * 7, (row * HEADS + head) * SIZE + lane
    slot, position = tl.load(line + 1).to(tl.int64), tl.load(line + 2)
    first, count, total = tl.load(line + 4), tl.load(line + 5), tl.load(line + 6)
    given = tl.load(q + own)
    tl.store(past + (((slot * 3 + 2) * HEADS + head) * POSITIONS + position) * SIZE + lane, given)
    query = given.to(tl.float32) * SIZE**-0.5
    heard = (slot * 2 * HEADS + head) * STATES + first
    silent = (silence.to(tl.int64) * 2 * HEADS + head + 1) * STATES - total
    top, mass = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    result = tl.zeros([BLOCK, SIZE], tl.float32)
    for start in tl.range(0, total, BLOCK, num_stages=STAGES):
        at = start + tl.arange(0, BLOCK)
        keys = sound + (tl.where(at < count, heard, silent) + at)[:, None] * SIZE + lane[None, :]
        values = keys + HEADS * STATES * SIZE
        top, mass, result = _absorb(query, keys, values, at < total, top, mass, result)
    tl.store(out + own, _merge(top, mass, result))


@triton.jit
def _gather(values, top, mass):
    """Adds a block to a running sum of exponentials."""
    higher = tl.maximum(top, tl.max(values))
    return higher, mass * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))


@triton.jit
def _choose(
    logits, asks, bars, noise, telling, out, STRIDE: tl.constexpr, TOKENS: tl.constexpr,
    LANGUAGES: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):
    ask = tl.program_id(0)
    logits += ask * STRIDE
    bars += tl.load(asks + ask * 3 + 1) * TOKENS
    noise += tl.load(asks + ask * 3 + 2) * TOKENS
    # Finite, since a whole block may be barred.
    top, mass = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32)
    free_top, free_mass = top, mass
    best, pick = tl.full([], -float("inf"), tl.float32), tl.zeros([], tl.int32)
    for start in range(0, TOKENS, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(logits + at, at < TOKENS, -float("inf")).to(tl.float32)
        free = values + tl.load(bars + at, at < TOKENS, 0.0)
        drawn = free + tl.load(noise + at, at < TOKENS, 0.0)
        top, mass = _gather(values, top, mass)
        free_top, free_mass = _gather(free, free_top, free_mass)
        most, where = tl.max(drawn, 0, return_indices=True)
        pick = tl.where(most > best, start + where, pick)
        best = tl.maximum(best, most)
    out += ask * (3 + LANGUAGES)
    tl.store(out, pick.to(tl.float32))
    tl.store(out + 1, tl.load(logits + pick).to(tl.float32) - free_top - tl.log(free_mass))
    tl.store(out + 2, tl.exp(tl.load(logits + tl.load(telling)).to(tl.float32) - top) / mass)
    lane = tl.arange(0, LANES)
    tokens = tl.load(telling + 1 + lane, lane < LANGUAGES, 0)
    scores = tl.load(logits + tokens, lane < LANGUAGES, -float("inf")).to(tl.float32)
    odds = tl.exp(scores - tl.max(scores))
    tl.store(out + 3 + lane, odds / tl.sum(odds), lane < LANGUAGES)
# fmt: on
