"""Keeps some of the memory that a process frees for its next request, until it has gone quiet.

glibc gives large pieces back to the kernel at once. A question's samples and rows then cost several
times more in page faults than in work. But what is freed below a piece in use, it keeps for good.
Other C libraries are left as they are.
"""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import threading
import time
from pathlib import Path

from stagemesh.limits import MIB

# From malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8
# As far as glibc would raise it by itself, once it had seen such pieces.
_LARGEST_PIECE = 32 * MIB
# Quiet is this long with less than this share of one core.
QUIET_SECONDS, _QUIET_SHARE = 5, 0.1
# Less is not worth the page faults of a model's next request.
_WORTH_BYTES = 16 * MIB


class _Info(ctypes.Structure):
    """struct mallinfo2."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("taken", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def keep_freed_memory(spare: int = _LARGEST_PIECE) -> None:
    """At most twice `spare` bytes at the end of the heap. Call it before any thread starts.

    Otherwise each thread has a heap of its own, whose end nothing can make glibc give back.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, _LARGEST_PIECE)
        mallopt(_TRIM_THRESHOLD, 2 * spare)
        mallopt(_TOP_PAD, spare)
        if "MALLOC_ARENA_MAX" not in os.environ:
            mallopt(_ARENA_MAX, 1)


def touch_memory(size: int) -> None:
    """So that the first callers find their pages in place too."""
    pieces = [b"x" * MIB for _ in range(size // MIB)]
    pieces.clear()


def give_back_when_quiet(keep: int = 0, worth: int = _WORTH_BYTES) -> None:
    """Call it once all is loaded. `keep` bytes of free memory are in place now, and stay so.

    It acts once the process has grown by `worth` bytes.
    """
    touch_memory(keep)
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim") and Path("/proc/self/statm").exists():
        arguments = libc, keep, worth, _sizes(libc)
        threading.Thread(target=_watch, args=arguments, name="heap", daemon=True).start()


def _watch(libc: ctypes.CDLL, keep: int, worth: int, least: list[int]) -> None:
    while True:
        worked = time.process_time()
        time.sleep(QUIET_SECONDS)
        if time.process_time() - worked > _QUIET_SHARE * QUIET_SECONDS:
            continue
        try:
            sizes = _sizes(libc)
            least = list(map(min, least, sizes))
            if any(size > floor + worth for size, floor in zip(sizes, least, strict=True)):
                gc.collect()  # A quiet process never does, and an exception's cycle can hold much.
                libc.malloc_trim(ctypes.c_size_t(keep))
                touch_memory(keep)
                least = _sizes(libc)
        except OSError:
            continue  # No file descriptor is free just now.


def _sizes(libc: ctypes.CDLL) -> list[int]:
    """The private memory that is resident, and how much of that is not malloc's to any caller.

    The second grows when what was held through one quiet spell is freed.
    """
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    private = (resident - shared) * mmap.PAGESIZE
    if not hasattr(libc, "mallinfo2"):  # Before glibc 2.33.
        return [private]
    libc.mallinfo2.restype = _Info
    info = libc.mallinfo2()
    return [private, private - info.taken - info.mapped]
