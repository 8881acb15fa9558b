"""The decoder's activation, x + sin(a x)^2 / b, with the bias before it and the silent start."""

from __future__ import annotations

from typing import Any

import torch

from stagemesh_services.kit.kernels import kernels_for


class Snake:
    """`bias` is added first, which saves the layer before it a pass over its output.

    A stream's first `unreal` steps give zero.
    """

    def __init__(self, module: Any, bias: torch.Tensor, unreal: int = 0) -> None:
        gain = 1 / (module.beta.float().exp() + module.no_div_by_zero)
        self._table = torch.stack([bias.float(), module.alpha.float().exp(), gain])
        kernels = kernels_for(f"{__package__}.decoder_kernels", bias.device)
        self._unreal, self._apply = unreal, kernels.fused_snake if kernels else plain_snake

    def __call__(self, x: torch.Tensor, positions: torch.Tensor, out: torch.Tensor) -> None:
        """`x` is `[frames, steps, channels]`, and may be `out`."""
        self._apply(x, self._table, positions, self._unreal, out)


def plain_snake(
    x: torch.Tensor, table: torch.Tensor, positions: torch.Tensor, unreal: int, out: torch.Tensor
) -> None:
    bias, frequency, gain = table
    x = x + bias
    torch.addcmul(x, (x * frequency).sin_().square_(), gain, out=out)
    if count := min(unreal, x.shape[1]):
        steps = positions[:, None] * x.shape[1] + torch.arange(count, device=x.device)
        out[:, :count].masked_fill_((steps < unreal)[:, :, None], 0)
