"""Who may send a large body: only as many as could be admitted.

A body names its pipeline only once it is read, so the places are those of all the pipelines. A
small body needs none, and an upload that has stalled gives its place to the next that comes.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from stagemesh.budget import Hold
from stagemesh.errors import MeshError, exhausted
from stagemesh.limits import KIB
from stagemesh_coordinator.mesh.commons import Count
from stagemesh_coordinator.mesh.served import ServedPipeline
from stagemesh_coordinator.recording import Recorder
from stagemesh_coordinator.tasks.account import ACCOUNT
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.json_limits import one_document

SMALL_BODY_BYTES = 256 * KIB
# To be sure of its place, an upload may fall this far behind this pace.
_LAG_SECONDS, _BYTES_PER_SECOND = 2, 32 * KIB


class Uploads:
    def __init__(self, served: Sequence[ServedPipeline], taken: Count) -> None:
        self._served, self._taken = served, taken
        self._places = sum(each.pipeline.limits.max_requests for each in served)
        self._recorder = Recorder("")
        # Those that have a place in this process, each with the time from which it may lose it.
        self._safe_until: dict[Hold, float] = {}

    async def hold(self, handler: Any, request: web.Request) -> web.StreamResponse:
        """Counts a body, and what comes of it, until its handler returns."""
        hold = request[ACCOUNT].hold = Hold()
        try:
            with hold, one_document():
                return await handler(request)
        except MeshError as error:
            raise ApiError.of(error) from None
        finally:
            request[ACCOUNT].hold = None
            if self._safe_until.pop(hold, None) is not None:
                self._taken.add(-1)

    def make_place(self, hold: Hold, size: int) -> None:
        """For a body that has reached this size, or says that it will."""
        if size <= SMALL_BODY_BYTES or hold in self._safe_until:
            return
        if self._is_full():
            raise self._refusal(f"{self._places} requests are in flight")
        if not (self._taken.take(self._places) or self._evict_slowest()):
            raise self._refusal(f"{self._places} requests with large bodies are in flight")
        self._safe_until[hold] = time.monotonic() + _LAG_SECONDS

    def evict_stalled(self) -> None:
        """Frees a place if all are taken. An upload that comes to another process cannot."""
        if self._taken.total() >= self._places and self._evict_slowest():
            self._taken.add(-1)

    def _evict_slowest(self) -> bool:
        slowest = min(self._safe_until, key=self._safe_until.__getitem__, default=None)
        if slowest is None or self._safe_until[slowest] > time.monotonic():
            return False
        del self._safe_until[slowest]
        slowest.evict(self._refusal("the upload stalled, and another needed its place"))
        return True

    def moved(self, hold: Hold, size: int) -> None:
        if hold in self._safe_until:
            now = time.monotonic()
            earned = max(self._safe_until[hold], now - _LAG_SECONDS) + size / _BYTES_PER_SECOND
            self._safe_until[hold] = min(earned, now + _LAG_SECONDS)

    def finished(self, hold: Hold) -> None:
        if hold in self._safe_until:
            self._safe_until[hold] = math.inf

    def _is_full(self) -> bool:
        if sum(each.in_flight.total() for each in self._served) < self._places:
            return False
        # One that waits at the gate may have to make way, which only admission can say.
        return not any(each.keeper.has_waiters for each in self._served)

    def _refusal(self, why: str) -> MeshError:
        error = exhausted(f"{why} (limits.max_requests)")
        self._recorder.refusal("max_requests")
        self._recorder.status(error)
        return error


UPLOADS = web.AppKey("uploads", Uploads)
