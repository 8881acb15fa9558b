"""Finds out whether this family's Triton kernels can run."""

from __future__ import annotations

import logging
from functools import cache
from importlib import import_module
from typing import Any

import torch

logger = logging.getLogger(__name__)


@cache
def kernels_for(part: str, device: torch.device) -> Any:
    """The module with that part's kernels, or None."""
    if device.type != "cuda":
        return None
    try:
        module = import_module(f"{__package__}.{part}_kernels")
        module.try_out(device)
    except Exception as error:  # Triton needs a C compiler, and a GPU that it knows.
        reason = str(error).strip().rpartition("\n")[2]
        logger.warning("Qwen3-Omni's %s runs without Triton kernels: %s", part, reason)
        return None
    return module
