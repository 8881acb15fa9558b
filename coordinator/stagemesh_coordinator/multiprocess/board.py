"""The counts and the request ids of all the processes, which each reads without asking another."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import mmap
import os
from array import array
from collections.abc import Sequence

from stagemesh_coordinator.mesh.commons import Commons, Count

_KINDS = ("requests", "low", "waiting", "sessions", "uploads")
# Far more than one coordinator can keep links to.
REPLICA_SLOTS = 16384
# Python's hash of a text differs between processes. This many bytes make a valid offset in a file.
_ID_BYTES = 7


class Board(Commons):
    """A file in memory. Each count has a cell for each seat, which only that seat's process writes.

    So what a dead process had is known. Its locks are on bytes of the same file, and the kernel
    drops those: the first byte is the turn to take a place, and each of the others a request's id.
    """

    def __init__(self, file: int, pipelines: Sequence[str], seats: int, seat: int) -> None:
        names = itertools.product(_KINDS, ("", *pipelines))
        self._rows = {name: row for row, name in enumerate(names, REPLICA_SLOTS)}
        os.ftruncate(file, size := 8 * seats * (REPLICA_SLOTS + len(self._rows)))
        self._cells = memoryview(mmap.mmap(file, size)).cast("q")
        self.file, self.seats, self._seat = file, seats, seat

    def count(self, what: str, pipeline: str = "") -> SharedCount:
        return self.row(self._rows[what, pipeline])

    def row(self, row: int) -> SharedCount:
        """The first `REPLICA_SLOTS` rows are for the requests of each replica."""
        cells = self._cells[row * self.seats : (row + 1) * self.seats]
        return SharedCount(cells, self._seat, self.file)

    def clear(self, seat: int) -> None:
        """Call it once that seat's process is dead."""
        self._cells[seat :: self.seats] = array("q", [0]) * (len(self._cells) // self.seats)

    def claim_id(self, request_id: str) -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.lockf(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _offset(request_id))
            return True
        return False

    def release_id(self, request_id: str) -> None:
        fcntl.lockf(self.file, fcntl.LOCK_UN, 1, _offset(request_id))


class SharedCount(Count):
    def __init__(self, cells: memoryview, seat: int, file: int) -> None:
        self.cells, self._seat, self._file = cells, seat, file

    def total(self) -> int:
        return sum(self.cells)

    def add(self, amount: int) -> None:
        self.cells[self._seat] += amount

    def take(self, most: int) -> bool:
        # Far from the limit it needs no turn: there is room for what any other is adding just now.
        self.add(1)
        if self.total() + len(self.cells) <= most:
            return True
        self.add(-1)
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1)
        try:
            if has_room := self.total() < most:
                self.add(1)
            return has_room
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1)


def _offset(request_id: str) -> int:
    return 1 + int.from_bytes(hashlib.blake2b(request_id.encode(), digest_size=_ID_BYTES).digest())
