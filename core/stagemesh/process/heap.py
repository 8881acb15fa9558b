"""Keeps some of the memory that a process frees, for its next request.

glibc gives large pieces back to the kernel at once. A question's samples and rows then cost several
times more in page faults than in work.
"""

from __future__ import annotations

import ctypes

from stagemesh.limits import MIB

# From malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8
# As far as glibc would raise it by itself, once it had seen such pieces.
_LARGEST_PIECE = 32 * MIB


def keep_freed_memory(spare: int = _LARGEST_PIECE, one_heap: bool = False) -> None:
    """At most twice `spare` bytes at the end of a heap. Other C libraries are left as they are.

    Each thread has a heap of its own, unless `one_heap` is set before it starts.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, _LARGEST_PIECE)
        mallopt(_TRIM_THRESHOLD, 2 * spare)
        mallopt(_TOP_PAD, spare)
        if one_heap:
            mallopt(_ARENA_MAX, 1)


def touch_memory(size: int) -> None:
    """So that the first callers find their pages in place too."""
    pieces = [b"x" * MIB for _ in range(size // MIB)]
    pieces.clear()
