"""What runs fastest on a device: the dtype, and on a CPU the layout of linear layers."""

from __future__ import annotations

import torch
from torch import nn

_TYPICAL_ROWS = 8


def has_native_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def choose_dtype(name: str, device: str) -> torch.dtype:
    if name == "auto" and torch.device(device).type == "cuda":
        name = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    elif name == "auto":
        # Twice as fast as float32 with these instructions, and many times slower without.
        name = "bfloat16" if has_native_bfloat16() else "float32"
    return getattr(torch, name)


def prepack_linears(model: nn.Module, dtype: torch.dtype) -> None:
    """Lays out the weights of linear layers once, where this CPU has oneDNN kernels for `dtype`.

    With the few rows of a decode step, doing so in every call is most of what a product costs.
    """
    usable = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
    if usable and (dtype == torch.float32 or (dtype == torch.bfloat16 and has_native_bfloat16())):
        _replace_children(model)


def _replace_children(parent: nn.Module) -> None:
    for name, child in parent.named_children():
        if type(child) is nn.Linear:
            setattr(parent, name, _PrepackedLinear(child))
        else:
            _replace_children(child)


class _PrepackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
        self.bias = linear.bias

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if rows.numel() == rows.shape[-1] and rows.dim() > 1:
            # oneDNN adds up a lone row in another order. As one of two it rounds as in any batch,
            # which keeps a request's tokens the same whoever else is running.
            return self._multiply(torch.cat((rows, rows)))[:1]
        return self._multiply(rows)

    def _multiply(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")
