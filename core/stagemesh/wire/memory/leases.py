"""Blocks of a link's pool that a stage fills itself, so that sending one takes no copy.

From the moment that it is sent, both stages have the block copy-on-write, and it is free when the
last view has died in both. Wherever that cannot be had, the tensor is copied as any other.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import mmap
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagemesh.limits import MIB
from stagemesh.wire.memory import copy_on_write
from stagemesh.wire.memory.pool import POOL_BYTES, Pool, page_end
from stagemesh.wire.tensors import Bytes

log = logging.getLogger(__name__)

# Below this, a copy is quicker than the system calls.
_WORTH_BYTES = 1 * MIB
# The rest is for copies, however many tensors a stage keeps.
_MOST_BYTES = POOL_BYTES // 2


@dataclass(slots=True)
class _Lease:
    size: int
    # Where the shared mapping waits, while the stage has a private one.
    aside: int | None = None
    is_held: bool = True
    is_sent: bool = False


class Leases:
    """The producer's side."""

    def __init__(self, pool: Pool, is_open: bool) -> None:
        # Whether it gives out any more.
        self.is_open = is_open
        self._pool = pool
        self._by_offset: dict[int, _Lease] = {}
        self._bytes = 0
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    def lease(self, size: int) -> Bytes | None:
        pages = page_end(size)
        if not (self.is_open and size >= _WORTH_BYTES and self._bytes + pages <= _MOST_BYTES):
            return None
        if threading.get_ident() != self._thread or not self._pool.claim():
            return None
        boundary = copy_on_write.TABLE_BYTES if size >= copy_on_write.TABLE_BYTES else mmap.PAGESIZE
        if (offset := self._pool.allocate(size, boundary)) is None:
            return None
        self._by_offset[offset] = _Lease(pages)
        self._bytes += pages
        block = self._pool.view(offset, size)
        weakref.finalize(block, call_soon, self._loop, self._let_go, offset).atexit = False
        return block

    def seal(self, tensor: Any) -> int | None:
        """Its offset, if it can be sent where it lies. Nobody can change the block after this."""
        if not (self._by_offset and self.is_open) or (address := _dense_address(tensor)) is None:
            return None
        lease = self._by_offset.get(offset := address - self._pool.address)
        # The consumer's credit counts only the tensor, so a small part must not keep a large block.
        if lease is None or lease.aside is not None or 2 * tensor.nbytes < lease.size:
            return None
        try:
            lease.aside = copy_on_write.make_private(address, lease.size, self._pool.fd, offset)
        except OSError as error:
            log.info("tensors from request.empty will be copied: %s", error)
            self.is_open = False
            return None
        return offset

    def note_sent(self, offset: int) -> None:
        self._by_offset[offset].is_sent = True

    def release(self, offsets: Iterable[int]) -> None:
        """The consumer has let go of these blocks, which need not be leases."""
        for offset in offsets:
            if (lease := self._by_offset.get(offset)) is not None:
                lease.is_sent = False
            self._free_if_unused(offset)

    def _let_go(self, offset: int) -> None:
        lease = self._by_offset[offset]
        if lease.aside is not None:
            # If this raises, the block stays taken: what was written to it would reach nobody.
            copy_on_write.make_shared(self._pool.address + offset, lease.size, lease.aside)
        lease.is_held = False
        self._free_if_unused(offset)

    def _free_if_unused(self, offset: int) -> None:
        if (lease := self._by_offset.get(offset)) is not None:
            if lease.is_held or lease.is_sent:
                return
            self._bytes -= self._by_offset.pop(offset).size
        self._pool.free([offset])


class PrivateViews:
    """The consumer's side. `want_copies` is called if its stage writes to such a block.

    A write costs a page fault for each page, which is ten times a copy.
    """

    def __init__(self, fd: int, want_copies: Callable[[], None]) -> None:
        self._want_copies = want_copies
        self._loop = asyncio.get_running_loop()
        self._memory: mmap.mmap | None = None
        try:
            memory = mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)
            # It fails where memory is locked, which has made every page private already.
            memory.madvise(mmap.MADV_DONTNEED)
            self._memory = memory
        except OSError:
            want_copies()

    def view(self, shared: Bytes, offset: int) -> Bytes:
        """The same bytes as `shared`, which is kept for as long as they are read in place."""
        if (memory := self._memory) is None:
            return shared.copy()
        block = np.frombuffer(memory, np.uint8, len(shared), offset)
        # On a thread, since looking at the pages takes about half as long as copying them.
        check = self._loop.run_in_executor, None, self._check, memory, offset, shared
        weakref.finalize(block, call_soon, self._loop, *check).atexit = False
        return block

    def _check(self, memory: mmap.mmap, offset: int, shared: Bytes) -> None:
        """A page that was written would hide the next tensor in its place."""
        with contextlib.suppress(OSError, ValueError):
            address = np.frombuffer(memory, np.uint8, 1, offset).ctypes.data
            if not copy_on_write.was_written(address, len(shared)):
                return
            memory.madvise(mmap.MADV_DONTNEED, offset, len(shared))  # Only to free them.
        self._memory = None
        call_soon(self._loop, self._want_copies)


def call_soon(loop: asyncio.AbstractEventLoop, function: Callable[..., Any], *args: Any) -> None:
    """From whichever thread drops a block's last view."""
    with contextlib.suppress(RuntimeError):  # The loop closed before the tensor died.
        loop.call_soon_threadsafe(function, *args)


def _dense_address(tensor: Any) -> int | None:
    """Where its elements begin, if they lie in the host's memory just as they would be sent."""
    if isinstance(tensor, np.ndarray):
        return tensor.ctypes.data if tensor.flags.c_contiguous and tensor.dtype.isnative else None
    is_plain = tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    return tensor.data_ptr() if is_plain and tensor.is_contiguous() else None
