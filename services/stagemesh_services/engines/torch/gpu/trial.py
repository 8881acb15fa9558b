"""Tries whether a replacement for a part of a model computes what the part does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def random(like: torch.Tensor, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(like)


def agree(ours: Callable[..., Any], theirs: Callable[..., Any], *probe: torch.Tensor) -> bool:
    """Whether they differ by no more than rounding."""
    try:
        results = [function(*probe) for function in (theirs, ours)]
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False  # it takes, or gives, something else
    wanted, got = (each if isinstance(each, tuple) else (each,) for each in results)
    tolerance = 1e-5 if probe[0].dtype == torch.float32 else 0.015
    return len(wanted) == len(got) and all(
        a.shape == b.shape and (a.float() - b.float()).norm() <= tolerance * a.float().norm()
        for a, b in zip(wanted, got, strict=True)
    )
