"""What one request makes a worker hold, as a part of the process's budget."""

from __future__ import annotations

from stagemesh.budget import Hold
from stagemesh.errors import MeshError

# A queue is counted in whole units of 32 KiB, so that most tokens cost the budget nothing.
UNIT_BITS = 15


class Account(Hold):
    """Its parts add what they take and give back. Too much ends the request, by `evict`."""

    __slots__ = ()

    def add(self, size: int) -> None:
        try:
            self.resize(self.size + size)
        except MeshError as error:
            self.evict(error.with_traceback(None))
