"""Keeps the host memory that a GPU stage frees, for its next request.

glibc gives large pieces back to the kernel at once, and has a heap for each thread. A question's
samples and rows then cost several times more in page faults than in work.
"""

from __future__ import annotations

import ctypes

from stagemesh.limits import MIB

# From malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8
_PIECE_BYTES, _KEPT_BYTES = 16 * MIB, 192 * MIB


def keep_freed_memory() -> None:
    """Before other threads start. A C library without these settings is left as it is."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_ARENA_MAX, 1)
        mallopt(_MMAP_THRESHOLD, 2 * _PIECE_BYTES)
        mallopt(_TRIM_THRESHOLD, 2 * _KEPT_BYTES)
        mallopt(_TOP_PAD, _KEPT_BYTES)


def touch_spare_memory() -> None:
    """So that the first callers find their pages in place too."""
    pieces = [b"x" * _PIECE_BYTES for _ in range(_KEPT_BYTES // _PIECE_BYTES)]
    pieces.clear()
