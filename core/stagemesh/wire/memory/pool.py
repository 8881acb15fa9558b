"""Shared memory for one link. The producer fills blocks; the consumer says when it has let go.

The pool is a memfd that the consumer opens through /proc. It has no name, so it cannot outlive
its processes, and it does not count against the size of /dev/shm.
"""

from __future__ import annotations

import bisect
import fcntl
import mmap
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from stagemesh.limits import MIB
from stagemesh.v1.stage_pb2 import PoolOffer
from stagemesh.wire.tensors import Bytes, to_bytes

# Address space only: a page costs memory once it is written, and low offsets are reused first.
POOL_BYTES = 512 * MIB
_NAME = "stagemesh-pool"
_NONCE_BYTES = 16


class Blocks:
    """Which parts of a pool are taken. The first page is never given out."""

    transport: str

    def __init__(self) -> None:
        self._used: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int | None:
        """The lowest offset with room, or None."""
        start = mmap.PAGESIZE
        for used_start, used_end in self._used:
            if used_start - start >= size:
                break
            start = used_end
        if start + size > POOL_BYTES:
            return None
        bisect.insort(self._used, (start, start + size + -size % mmap.PAGESIZE))
        return start

    def free(self, offsets: Iterable[int]) -> None:
        freed = set(offsets)
        self._used = [block for block in self._used if block[0] not in freed]

    def write(self, offset: int, tensor: Any) -> None:
        raise NotImplementedError


def check_bounds(offset: int, size: int, pool_size: int) -> None:
    if offset < mmap.PAGESIZE or not size or offset + size > pool_size:
        raise ValueError(f"a block of {size} bytes at {offset} lies outside the pool")


class Pool(Blocks):
    """The producer's side."""

    transport = "shm"

    def __init__(self) -> None:
        super().__init__()
        self._fd = os.memfd_create(_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self._fd)
        os.ftruncate(self._fd, POOL_BYTES)
        # A file that could shrink would let one side crash the other with SIGBUS.
        fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        self._memory = np.frombuffer(mmap.mmap(self._fd, POOL_BYTES), np.uint8)
        nonce = os.urandom(_NONCE_BYTES)
        os.pwrite(self._fd, nonce, 0)
        self.offer = PoolOffer(pid=os.getpid(), fd=self._fd, nonce=nonce)

    def write(self, offset: int, tensor: Any) -> None:
        self._memory[offset : offset + tensor.nbytes] = to_bytes(tensor)


class PeerPool:
    """The consumer's side. `on_release` is called, on any thread, when a block's last view dies."""

    def __init__(self, memory: mmap.mmap, on_release: Callable[[int], None]) -> None:
        self._memory = memory
        self._on_release = on_release

    @classmethod
    def open(cls, offer: PoolOffer, on_release: Callable[[int], None]) -> PeerPool | None:
        """None unless the offer leads to a pool on this host."""
        path = f"/proc/{offer.pid}/fd/{offer.fd}"
        try:
            # From another host the path leads anywhere, and merely opening some files does harm.
            if os.readlink(path) != f"/memfd:{_NAME} (deleted)":
                return None
            with open(path, "r+b", buffering=0) as file:
                sealed = fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
                if not sealed or file.read(_NONCE_BYTES) != offer.nonce:
                    return None
                return cls(mmap.mmap(file.fileno(), 0), on_release)
        except (OSError, ValueError):
            return None

    def view(self, offset: int, size: int) -> Bytes:
        check_bounds(offset, size, len(self._memory))
        block = np.frombuffer(self._memory, np.uint8, size, offset)
        weakref.finalize(block, self._on_release, offset).atexit = False
        return block
