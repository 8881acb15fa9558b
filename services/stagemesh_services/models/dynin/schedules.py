"""The share of an image that is still masked, as sampling goes from 0 to 1."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import torch

from stagemesh.errors import invalid


def mask_schedule(name: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """On float32 tensors like the authors', since the result is rounded down to whole slots."""
    if name == "cosine":
        return lambda done: torch.cos(done * math.pi * 0.5)
    if name == "sigmoid":
        low, high = torch.tensor([-3.0, 3.0]).sigmoid()
        return lambda done: (high - torch.sigmoid(6 * done - 3)) / (high - low)
    if name == "linear":
        return lambda done: 1 - done
    if re.fullmatch(r"pow\d{1,2}(\.\d+)?", name):
        return lambda done: 1 - done ** float(name[3:])
    raise invalid(f"parameter 'schedule' must be cosine, linear, sigmoid or powX; got {name!r:.80}")
