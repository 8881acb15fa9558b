"""The decoder's activation and convolutions as Triton kernels.

In torch the activation is five passes over the samples, and cuDNN is slow at these convolutions.
"""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import torch
import triton
import triton.language as tl

_BLOCK = 1024


def fused_snake(
    x: torch.Tensor, table: torch.Tensor, positions: torch.Tensor, unreal: int, out: torch.Tensor
) -> None:
    """As `snake.plain_snake`. `x` is contiguous, and so is each frame of `out`."""
    frames, steps, channels = x.shape
    size = steps * channels
    with torch.cuda.device_of(x):
        _snake[triton.cdiv(size, _BLOCK), frames](
            x, table, positions, out, out.stride(0), size, unreal * channels, channels, _BLOCK
        )


def try_out(device: torch.device) -> None:
    x = torch.zeros(1, 1, 16, device=device)
    fused_snake(x, x.new_zeros(3, 16), x.new_zeros(1, dtype=torch.long), 0, x)


def _tile(rows: int, writes: int, reads: int) -> tuple[int, int, int]:
    """Rows, columns and depth. Few rows take small tiles, so that the whole GPU reads weights."""
    if rows * writes < 128 * 128 * 96:
        return 32, 32, 32 if reads % 128 else 128
    return 128, 64 if writes == 192 or writes < 64 else 128, 32 if reads % 64 else 64


def fused_convolve(padded: torch.Tensor, weight: torch.Tensor, dilation: int) -> torch.Tensor:
    """`padded` is `[frames, steps, channels]`, and `weight` is `[outputs, taps, channels]`."""
    (frames, length, reads), (writes, taps, _) = padded.shape, weight.shape
    steps = length - (taps - 1) * dilation
    out = padded.new_empty(frames, steps, writes)
    lanes, columns, depth = _tile(frames * steps, writes, reads)
    with torch.cuda.device_of(padded):
        _convolve[(triton.cdiv(frames * steps, lanes) * triton.cdiv(writes, columns),)](
            *(padded, weight, out, frames * steps, steps, length, dilation, taps, reads, writes),
            *(lanes, columns, depth if padded.itemsize == 2 else 16),
            num_stages=4 if lanes == 32 else 3,
        )
    return out


@triton.jit(do_not_specialize=["unreal"], do_not_specialize_on_alignment=["positions"])
def _snake(
    x, table, positions, out, out_stride, size, unreal, channels: tl.constexpr, block: tl.constexpr
):
    frame = tl.program_id(1).to(tl.int64)
    at = tl.program_id(0) * block + tl.arange(0, block)
    column = table + at % channels
    value = tl.load(x + frame * size + at, at < size).to(tl.float32) + tl.load(column)
    wave = tl.sin(value * tl.load(column + channels))
    value += wave * wave * tl.load(column + 2 * channels)
    value = tl.where(tl.load(positions + frame) * size + at < unreal, 0.0, value)
    tl.store(out + frame * out_stride + at, value.to(out.dtype.element_ty), at < size)


# fmt: off
@triton.jit(do_not_specialize=["rows", "steps", "length", "dilation"])
def _convolve(
    padded, weight, out, rows, steps, length, dilation,
    TAPS: tl.constexpr, READS: tl.constexpr, WRITES: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):
    ACROSS: tl.constexpr = (WRITES + COLUMNS - 1) // COLUMNS
    PARTS: tl.constexpr = (READS + DEPTH - 1) // DEPTH
    row = tl.program_id(0) // ACROSS * LANES + tl.arange(0, LANES)
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    live, inside = (row < rows)[:, None], (column < WRITES)[None, :]
    source = padded + (row // steps * length + row % steps).to(tl.int64)[:, None] * READS
    matrix = weight + column[None, :] * (TAPS * READS)
    result = tl.zeros([LANES, COLUMNS], tl.float32)
    for index in range(TAPS * PARTS):
        tap, at = index // PARTS, index % PARTS * DEPTH + tl.arange(0, DEPTH)
        wanted = live & (at < READS)[None, :]
        given = tl.load(source + tap * dilation * READS + at[None, :], wanted, 0.0)
        part = tl.load(matrix + tap * READS + at[:, None], inside & (at < READS)[:, None], 0.0)
        result = tl.dot(given, part, result, input_precision="ieee")
    tl.store(out + row.to(tl.int64)[:, None] * WRITES + column[None, :], result, live & inside)
# fmt: on
