"""How much memory a stage's KV cache may take, and how large its steps are by default."""

from __future__ import annotations

from collections.abc import Callable

import torch

from stagemesh.errors import invalid
from stagemesh.limits import MIB

_CPU_CACHE_BYTES = 2048 * MIB
# What a process holds on a GPU outside torch's allocator: the context, kernels and graphs.
_CONTEXT_BYTES = 1024 * MIB
# About the most that steps take, before one has been measured.
_STEP_BYTES = 4096 * MIB
# The batch is as large as lets each request keep this many tokens in the cache.
_TOKENS_EACH = 256
_LEAST_BATCH, _MOST_BATCH = 32, 256


def default_sizes(
    device: torch.device, mib: int | None, fraction: float | None, token_bytes: int
) -> tuple[int, int]:
    """The most requests in a step, and the most tokens of prompts."""
    if device.type != "cuda":
        return _LEAST_BATCH, 256
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if fraction is None:
        room = free // 4
    else:  # The steps and their graphs come out of the share too.
        room = int(fraction * total) - torch.cuda.memory_reserved(device) - _CONTEXT_BYTES
        room -= min(room // 2, _STEP_BYTES)
    requests = max((mib * MIB if mib else room) // (_TOKENS_EACH * token_bytes), _LEAST_BATCH)
    batch = min(1 << requests.bit_length() - 1, _MOST_BATCH)
    return batch, 1536 if batch == _MOST_BATCH else 512


def warm_pinned_memory() -> None:
    """torch keeps what it has pinned, in powers of two. Pinning more holds up a step."""
    sizes = [1 << power for power in range(3, 24) for _ in range(8 if power < 22 else 2)]
    held = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes]
    held.clear()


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
