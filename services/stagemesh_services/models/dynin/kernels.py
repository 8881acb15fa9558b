"""The backbone's two elementwise steps for a GPU, each as one pass over memory."""

import torch
import triton
import triton.language as tl

_COLUMNS = 2048


def rotate(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, heads: int) -> None:
    half = cos.shape[1]
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(half)
    _rotate[(len(qkv),)](qkv, cos, sin, qkv.stride(0), heads, half, *blocks, num_warps=8)


def gate(both: torch.Tensor) -> torch.Tensor:
    rows, width = len(both), both.shape[1] // 2
    out = both.new_empty(rows, width)
    _gate[(rows, triton.cdiv(width, _COLUMNS))](both, out, width, _COLUMNS, num_warps=8)
    return out


@triton.jit
def _rotate(  # type: ignore[no-untyped-def]
    qkv,
    cos,
    sin,
    stride,
    heads: tl.constexpr,
    half: tl.constexpr,
    head_block: tl.constexpr,
    half_block: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, head_block)[:, None], tl.arange(0, half_block)[None, :]
    c = tl.load(cos + row * half + pair, pair < half)
    s = tl.load(sin + row * half + pair, pair < half)
    first = qkv + row * stride + head * 2 * half + pair
    inside = (head < heads) & (pair < half)
    a = tl.load(first, inside).to(tl.float32)
    b = tl.load(first + half, inside).to(tl.float32)
    tl.store(first, a * c - b * s, inside)
    tl.store(first + half, b * c + a * s, inside)


@triton.jit
def _gate(both, out, width: tl.constexpr, block: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    inside = column < width
    a = tl.load(both + row * 2 * width + column, inside).to(tl.float32)
    b = tl.load(both + row * 2 * width + width + column, inside).to(tl.float32)
    tl.store(out + row * width + column, a * tl.sigmoid(a) * b, inside)
