"""`limits.max_held_mb` for all the processes together."""

from __future__ import annotations

import asyncio
from collections.abc import Collection

from stagemesh.budget import BUDGET
from stagemesh_coordinator.multiprocess.seat import Seat, survey


class HeldInAll:
    """A front reports whenever it has grown by a step, and each report has this `check` the sum."""

    def __init__(self, seats: Collection[Seat]) -> None:
        self._seats = seats
        self._is_over = asyncio.Event()

    def total(self) -> int:
        return BUDGET.held + sum(each.held for each in self._seats)

    def check(self) -> None:
        if self.total() > BUDGET.most:
            self._is_over.set()

    async def keep_within_limit(self) -> None:
        """Never returns. As in one process, the caches go first, and then the largest holder."""
        while True:
            await self._is_over.wait()
            self._is_over.clear()
            await survey(self._seats)  # A front does not report that it has shrunk.
            while self.total() > BUDGET.most and BUDGET.drop_cached():
                pass
            seat = max(self._seats, key=lambda each: each.largest, default=None)
            if seat and seat.largest and self.total() > BUDGET.most:
                await seat.ask_briefly("end_largest", self.total() - seat.held)
                self.check()
