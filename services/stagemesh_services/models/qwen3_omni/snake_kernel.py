"""code2wav's activation as one Triton kernel. In torch it is five passes over the samples."""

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
