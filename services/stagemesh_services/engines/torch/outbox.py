"""How a step's results reach their readers."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from stagemesh.urgency import FIRST_SOUND_SECONDS
from stagemesh_services.engines.interface import Token
from stagemesh_services.engines.torch.job import Job

Result = tuple[Job, Token | Exception]


class Outbox:
    """With `may_hold`, the results of speech that is well ahead wait for the next `send`.

    Their readers take the GIL. Woken after a step, they hold up the next one's launch. Woken after
    that launch, they work while the GPU does.
    """

    def __init__(self, may_hold: bool) -> None:
        self._may_hold = may_hold
        self._held: list[Result] = []

    def send(self, results: Iterable[Result] = ()) -> None:
        """After those that were held. It wakes an event loop once for them all."""
        by_loop: dict[asyncio.AbstractEventLoop, list[Result]] = defaultdict(list)
        for result in (*self._held, *results):
            by_loop[result[0].loop].append(result)
        self._held = []
        for loop, each in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_put_all, each)

    def send_or_hold(self, results: list[Result]) -> None:
        now = time.monotonic()
        due = {job for job, got in results if not (self._may_hold and _can_wait(job, got, now))}
        self.send(each for each in results if each[0] in due)
        self._held = [each for each in results if each[0] not in due]


def _can_wait(job: Job, result: Token | Exception, now: float) -> bool:
    if isinstance(result, Exception) or result.finish_reason or not job.urgency.is_heard:
        return False
    return job.urgency.rank(now)[0] > FIRST_SOUND_SECONDS


def _put_all(results: list[Result]) -> None:
    for job, result in results:
        job.results.put_nowait(result)
