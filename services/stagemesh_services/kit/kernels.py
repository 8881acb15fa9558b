"""Finds out whether a module's Triton kernels can run."""

from __future__ import annotations

import logging
from functools import cache
from importlib import import_module
from typing import Any

import torch

logger = logging.getLogger(__name__)


@cache
def kernels_for(module: str, device: torch.device) -> Any:
    """The module of that name if its `try_out(device)` works on this GPU, or else None."""
    if device.type != "cuda":
        return None
    try:
        kernels = import_module(module)
        kernels.try_out(device)
    except Exception as error:  # Triton needs a C compiler, and a GPU that it knows.
        reason = str(error).strip().rpartition("\n")[2]
        logger.warning("running without the Triton kernels of %s: %s", module, reason)
        return None
    return kernels
