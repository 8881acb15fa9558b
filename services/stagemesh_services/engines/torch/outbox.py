"""How a step's results reach their readers."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from stagemesh.urgency import FIRST_SOUND_SECONDS
from stagemesh_services.engines.interface import Token
from stagemesh_services.engines.torch.job import Job

Result = tuple[Job, Token | Exception]

# Waking a reader costs the host several times what one more token for it does. So where more than
# this many wait in the middle of a text, they take turns, within so many steps and seconds.
_READERS_A_STEP, _MOST_TURNS, _MOST_SECONDS = 32, 8, 0.08


class Outbox:
    """With `may_hold`, the results of speech that is well ahead wait for the next `send`.

    Their readers take the GIL. Woken after a step, they hold up the next one's launch. Woken after
    that launch, they work while the GPU does. With `holds_text`, the tokens in the middle of an
    answer that nobody hears wait too.
    """

    def __init__(self, may_hold: bool, holds_text: bool = False) -> None:
        self._may_hold, self._holds_text = may_hold, holds_text
        # The longest held first.
        self._held: dict[Job, list[Token | Exception]] = {}

    def send(self, results: Iterable[Result] = ()) -> None:
        """After all that were held."""
        for job, result in results:
            self._held.setdefault(job, []).append(result)
        self._deliver(list(self._held))

    def send_next(self, step_seconds: float) -> None:
        """Those whose turn it is, once a step has been launched."""
        turns = max(1, int(_MOST_SECONDS / max(step_seconds, _MOST_SECONDS / _MOST_TURNS)))
        texts = [job for job in self._held if not job.urgency.is_heard]
        count = max(_READERS_A_STEP, -(-len(texts) // turns))
        later = {job for job in texts[count:] if len(self._held[job]) < turns}
        self._deliver([job for job in self._held if job not in later])

    def send_or_hold(self, results: list[Result]) -> None:
        now, due = time.monotonic(), {}
        for job, result in results:
            self._held.setdefault(job, []).append(result)
            if not self._can_wait(job, result, now):
                due[job] = True
        self._deliver(due)

    def _can_wait(self, job: Job, result: Token | Exception, now: float) -> bool:
        if not self._may_hold or isinstance(result, Exception) or result.finish_reason:
            return False
        if job.urgency.is_heard:
            return job.urgency.rank(now)[0] > FIRST_SOUND_SECONDS
        return self._holds_text and job.read > 0

    def _deliver(self, jobs: Iterable[Job]) -> None:
        """It wakes an event loop once for them all."""
        by_loop: dict[asyncio.AbstractEventLoop, list[Any]] = defaultdict(list)
        for job in jobs:
            by_loop[job.loop].append((job, self._held.pop(job)))
        for loop, each in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_put_all, each)


def _put_all(given: list[tuple[Job, list[Token | Exception]]]) -> None:
    for job, results in given:
        for result in results:
            job.results.put_nowait(result)
