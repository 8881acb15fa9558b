"""Attention over padded items, as the audio and the vision encoder share it."""

from __future__ import annotations

import torch
from torch.nn.functional import scaled_dot_product_attention


def avoid_cudnn_attention() -> None:
    """cuDNN plans anew for each length. Torch's switch is the process's, so it is set only once."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def key_mask(lengths: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """What to add to the scores of `[batch, rows, width]`, so that no row reads the padding."""
    is_padding = torch.arange(hidden.shape[1], device=hidden.device) >= lengths[:, None]
    return hidden.new_zeros(is_padding.shape).masked_fill_(is_padding, -torch.inf)[:, None, None]


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    """From `[batch, rows, heads, size]` to `[batch, rows, width]`."""
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
