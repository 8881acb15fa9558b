"""Lets two processes hold the same pages, while neither sees what the other writes to them.

Mapping 16 MiB anew takes as long as copying it, so nothing here drops a page table that is in use.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from functools import cache
from typing import Any

import numpy as np

# What one page table covers. From such a boundary, the kernel moves whole tables and not entries.
TABLE_BYTES = mmap.PAGESIZE**2 // 8
# From sys/mman.h.
_MAP_FIXED = 0x10
_MREMAP_MAYMOVE, _MREMAP_FIXED, _MREMAP_DONTUNMAP = 1, 2, 4
_FAILED = ctypes.c_void_p(-1).value
# The top three bits of an entry in /proc/self/pagemap. The lowest marks a page of the file.
_PRESENT, _SWAPPED = 0b100, 0b010


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size, number, number, number, ctypes.c_long
    libc.mremap.argtypes = pointer, size, size, number, pointer
    libc.mmap.restype = libc.mremap.restype = pointer
    return libc


def _call(function: Any, *args: int) -> int:
    if (address := function(*args)) == _FAILED:
        raise OSError(number := ctypes.get_errno(), f"{function.__name__}: {os.strerror(number)}")
    return address


def make_private(address: int, size: int, fd: int, offset: int) -> int:
    """From now on, writes to this part of a shared mapping stay in this process.

    Returns where its page tables were put aside, for `make_shared`. It needs Linux 5.13.
    """
    aside = _call(_libc().mremap, address, size, size, _MREMAP_MAYMOVE | _MREMAP_DONTUNMAP, 0)
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    try:
        _call(_libc().mmap, address, size, protection, flags, fd, offset)
    except OSError:
        make_shared(address, size, aside)
        raise
    return aside


def make_shared(address: int, size: int, aside: int) -> None:
    """Undoes `make_private`, and drops what was written since."""
    _call(_libc().mremap, aside, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, address)


def was_written(address: int, size: int) -> bool:
    """Whether a page of this part of a private mapping has stopped following its file."""
    pages = -(-size // mmap.PAGESIZE)
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        entries = os.pread(file.fileno(), 8 * pages, 8 * (address // mmap.PAGESIZE))
    flags = np.frombuffer(entries, np.uint64, pages) >> 61
    return bool(((flags == _PRESENT) | (flags == _SWAPPED)).any())
