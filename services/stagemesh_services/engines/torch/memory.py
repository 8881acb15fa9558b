"""How much memory a stage's KV cache may take."""

from __future__ import annotations

from collections.abc import Callable

import torch

from stagemesh.errors import invalid
from stagemesh.limits import MIB

_CPU_CACHE_BYTES = 2048 * MIB
# What a process holds on a GPU outside torch's allocator: the context, kernels and graphs.
_CONTEXT_BYTES = 1024 * MIB


def cache_bytes(device: torch.device, fraction: float | None, step: Callable[[], None]) -> int:
    """`fraction` is the stage's share of the GPU. `step` runs the largest step that there is."""
    if device.type != "cuda":
        return _CPU_CACHE_BYTES
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if fraction is None:
        return free // 4
    loaded = torch.cuda.memory_reserved(device)
    torch.cuda.reset_peak_memory_stats(device)
    step()
    # Twice, since graphs keep memory of their own for a step.
    needed = loaded + 2 * (torch.cuda.max_memory_reserved(device) - loaded) + _CONTEXT_BYTES
    torch.cuda.empty_cache()
    share, available = int(fraction * total), free + loaded
    if min(share, available) <= needed:
        raise invalid(
            f"the model needs {needed // MIB} MiB before its KV cache, but gpu_memory_utilization "
            f"gives it {share // MIB} MiB, and the GPU has {available // MIB} MiB for it"
        )
    return min(share, available) - needed
