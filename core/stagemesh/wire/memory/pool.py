"""Shared memory for one link. The producer fills blocks; the consumer says when it has let go.

The pool is a memfd that the consumer opens through /proc. It has no name, so it cannot outlive
its processes, and it does not count against the size of /dev/shm. Only Linux has such files.
"""

from __future__ import annotations

import bisect
import contextlib
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from stagemesh.limits import MIB
from stagemesh.v1.stage_pb2 import PoolOffer
from stagemesh.wire.tensors import Bytes, to_bytes

# Address space only: a page costs memory once it is written, and low offsets are reused first.
POOL_BYTES = 512 * MIB
_NAME = "stagemesh-pool"
_NONCE_BYTES = 16
# The kernel frees this much in about half a millisecond.
_SLICE_BYTES = 2 * MIB


class Blocks:
    """Which parts of a pool are taken. The first page is never given out."""

    transport: str

    def __init__(self) -> None:
        self._used: list[tuple[int, int]] = []
        # The end of the highest block that was given out since this was last set to 0.
        self.reach = 0

    @property
    def is_empty(self) -> bool:
        return not self._used

    def allocate(self, size: int, boundary: int = mmap.PAGESIZE) -> int | None:
        """The lowest multiple of `boundary` with room, or None."""
        start = boundary
        for used_start, used_end in self._used:
            if used_start - start >= size:
                break
            start = used_end + -used_end % boundary
        if start + size > POOL_BYTES:
            return None
        end = page_end(start + size)
        bisect.insort(self._used, (start, end))
        self.reach = max(self.reach, end)
        return start

    def free(self, offsets: Iterable[int]) -> None:
        freed = set(offsets)
        self._used = [block for block in self._used if block[0] not in freed]

    def write(self, offset: int, tensor: Any) -> None:
        raise NotImplementedError


def page_end(offset: int) -> int:
    return offset + -offset % mmap.PAGESIZE


def _drop_pages(memory: mmap.mmap, start: int, end: int, spared: list[tuple[int, int]]) -> None:
    """Frees them in every process that maps them, but for the `spared` spans, which are sorted."""
    start = max(start, mmap.PAGESIZE)
    for spared_start, spared_end in spared[max(bisect.bisect(spared, (start, 0)) - 1, 0) :]:
        if spared_start >= end:
            break
        if start < spared_start:
            memory.madvise(mmap.MADV_REMOVE, start, spared_start - start)
        start = max(start, spared_end)
    if start < end:
        memory.madvise(mmap.MADV_REMOVE, start, end - start)


def _lock(fd: int) -> bool:
    """Whether this end has the pool's lock now. The kernel takes it from a process that dies."""
    import fcntl

    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def check_bounds(offset: int, size: int, pool_size: int) -> None:
    if offset < mmap.PAGESIZE or not size or offset + size > pool_size:
        raise ValueError(f"a block of {size} bytes at {offset} lies outside the pool")


class Pool(Blocks):
    """The producer's side. Raises OSError where the system has no such memory."""

    transport = "shm"

    def __init__(self) -> None:
        super().__init__()
        if not hasattr(os, "memfd_create"):
            raise OSError("this system has no memfd")
        import fcntl

        self.fd = os.memfd_create(_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, POOL_BYTES)
        # A file that could shrink would let one side crash the other with SIGBUS.
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        self._map = mmap.mmap(self.fd, POOL_BYTES)
        self._memory = np.frombuffer(self._map, np.uint8)
        self.address = self._memory.ctypes.data
        self.is_claimed = False
        # No page above this and `reach` is in memory.
        self.filled = 0
        nonce = os.urandom(_NONCE_BYTES)
        os.pwrite(self.fd, nonce, 0)
        self.offer = PoolOffer(pid=os.getpid(), fd=self.fd, nonce=nonce)

    def write(self, offset: int, tensor: Any) -> None:
        self._memory[offset : offset + tensor.nbytes] = to_bytes(tensor)

    def view(self, offset: int, size: int) -> Bytes:
        return np.frombuffer(self._map, np.uint8, size, offset)

    def claim(self) -> bool:
        """Keeps a consumer that leaves from dropping any pages, for as long as we have the pool."""
        self.is_claimed = self.is_claimed or _lock(self.fd)
        return self.is_claimed

    def close(self) -> None:
        """For when no more blocks can go. Of a pool that is claimed, only we can drop pages."""
        if self.is_claimed:
            with contextlib.suppress(OSError):  # Some sandboxes do not let pages go.
                _drop_pages(self._map, 0, POOL_BYTES, self._used)

    def give_back(self) -> Iterator[None]:
        """Frees the free pages above all that was given out since the last call, a slice a step.

        Blocks may be taken and freed between the steps.
        """
        needed, filled = self.reach, self.filled
        self.reach, self.filled = 0, max(needed, self._used[-1][1] if self._used else 0)
        for start in range(needed, filled, _SLICE_BYTES):
            end = min(start + _SLICE_BYTES, filled)
            _drop_pages(self._map, max(start, self.reach), end, self._used)
            yield


class PeerPool:
    """The consumer's side. `on_release` is called, on any thread, when a block's last view dies."""

    def __init__(self, fd: int, on_release: Callable[[int], None]) -> None:
        self._memory = mmap.mmap(fd, 0)
        self.fd = os.dup(fd)
        weakref.finalize(self, os.close, self.fd)
        self._on_release = on_release
        # The end of each block that has a view, by its offset.
        self._viewed: dict[int, int] = {}

    @classmethod
    def open(cls, offer: PoolOffer, on_release: Callable[[int], None]) -> PeerPool | None:
        """None unless the offer leads to a pool on this host."""
        path = f"/proc/{offer.pid}/fd/{offer.fd}"
        try:
            import fcntl

            # From another host the path leads anywhere, and merely opening some files does harm.
            if os.readlink(path) != f"/memfd:{_NAME} (deleted)":
                return None
            with open(path, "r+b", buffering=0) as file:
                sealed = fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
                if not sealed or file.read(_NONCE_BYTES) != offer.nonce:
                    return None
                return cls(file.fileno(), on_release)
        except (ImportError, AttributeError, OSError, ValueError):
            return None

    def view(self, offset: int, size: int) -> Bytes:
        check_bounds(offset, size, len(self._memory))
        block = np.frombuffer(self._memory, np.uint8, size, offset)
        self._viewed[offset] = page_end(offset + size)
        weakref.finalize(block, self._release, offset).atexit = False
        return block

    def _release(self, offset: int) -> None:
        self._viewed.pop(offset, None)
        self._on_release(offset)

    def close(self) -> None:
        """For when no more blocks can come. A view that lives on then keeps only its own pages."""
        if viewed := sorted(self._viewed.copy().items()):
            with contextlib.suppress(OSError):  # Some sandboxes do not let pages go.
                if _lock(self.fd):  # Otherwise the producer's stage may have tensors in it.
                    _drop_pages(self._memory, 0, len(self._memory), viewed)
