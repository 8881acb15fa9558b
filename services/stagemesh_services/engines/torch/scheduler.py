"""Decides who runs in each step, and who must give up blocks of the KV cache."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable

from stagemesh.urgency import LOW
from stagemesh_services.engines.interface import shared_start
from stagemesh_services.engines.torch.job import Job, Sequence
from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS
from stagemesh_services.engines.torch.pace import Pace
from stagemesh_services.engines.torch.prefix_cache import PrefixCache

# How many tokens a job may be ahead of its reader before it pauses.
MAX_UNREAD = 16
# An answer that has lost its cache takes another's only with less sound left than this, and only
# from one with this much more. Or answers that take turns would be computed again at every turn.
_SWAP_SECONDS = 2.0


class Scheduler:
    """The jobs that run, wait for room, or pause for a reader or input. Engine thread only."""

    def __init__(
        self,
        cache: PrefixCache,
        max_batch_size: int,
        prefill_tokens: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        # After `schedule`, these two have the most urgent first.
        self.running: list[Job] = []
        self.waiting: list[Job] = []
        self.paused: list[Job] = []
        self._max_batch_size = max_batch_size
        self._prefill_tokens = prefill_tokens
        self._cache = cache
        # Sequences that hold blocks without running, oldest first. Others may take theirs.
        self._idle: dict[Sequence, None] = {}
        self._clock, self.pace = clock, Pace()
        # When the last step was chosen, and how many tokens of prompts it has.
        self._began, self.prompt_tokens = 0.0, 0

    def add(self, job: Job) -> None:
        sequence = job.sequence
        # The last token always runs, for its logits.
        kept = min(sequence.cached, shared_start(sequence.names, job.names[:-1]))
        self._cache.cut(sequence, kept)
        sequence.given = min(sequence.given, kept)
        sequence.tokens, sequence.names, sequence.embeds = list(job.prompt), job.names, job.embeds
        job.meter.enter_queue()
        self.waiting.append(job)

    def remove(self, job: Job) -> None:
        """Ends a job, if it has not ended. Its sequence stays cached for the next turn."""
        job.is_over = True
        self.withdraw(job)

    def withdraw(self, job: Job) -> None:
        """It is in no further step."""
        if job in self.running:
            self._stop_running(job)
        elif job in self.paused:
            self.paused.remove(job)
        elif job in self.waiting:
            self.waiting.remove(job)
            job.meter.leave_queue()

    def release(self, sequence: Sequence) -> None:
        for job in self.jobs():
            if job.sequence is sequence:
                self.remove(job)
        self._evict(sequence)

    def advance(self, sequence: Sequence, count: int) -> None:
        """Notes that `count` more of its tokens are running, so the next step can follow them."""
        sequence.unchecked_from = sequence.cached
        sequence.cached += count

    def confirm(self, sequence: Sequence) -> None:
        """They have run and gave finite logits, so others may have them."""
        sequence.unchecked_from = None
        if sequence.given < sequence.cached:
            sequence.given = sequence.cached
        if sequence.cached >= (sequence.filed + 1) * BLOCK_TOKENS:
            self._cache.file(sequence)

    def jobs(self) -> list[Job]:
        return [*self.running, *self.waiting, *self.paused]

    def schedule(self) -> list[tuple[Job, int]]:
        """The jobs of the next step, each with the number of its tokens to run."""
        self._began = now = self._clock()
        self._pause_and_resume()
        if not self.waiting and all(map(self._goes_on, self.running)):
            self.prompt_tokens = 0
            return [(job, 1) for job in self.running]
        ranks = {job: job.urgency.rank(now) for job in (*self.running, *self.waiting)}
        self.running.sort(key=ranks.__getitem__)
        # At every step, since a request that came with it may be reading the same start.
        for job in self.running:
            self._cache.catch_up(job.sequence)
        self._grow_running()
        if self.waiting:
            self._admit(sorted(ranks, key=ranks.__getitem__))
        return self._fill_step(now)

    def _goes_on(self, job: Job) -> bool:
        """Whether it has only its next token to run, and no listener. Then its rank is the same."""
        sequence, urgency = job.sequence, job.urgency
        if sequence.uncached > 1 or urgency.is_heard or urgency.runs_out_at < math.inf:
            return False
        return not self._cache.lacks(sequence) or self._reserve(job)

    def _admit(self, ranked: list[Job]) -> None:
        """Gives the batch's places to the most urgent jobs that the cache has room for."""
        chosen: list[Job] = []
        was_running, is_full = set(self.running), False
        for job in ranked:
            if len(chosen) == self._max_batch_size:
                break
            # Once one has found no room, only answers that are still in the cache may pass it.
            may_start = not is_full or (job.has_begun and job.sequence.blocks)
            if job in was_running or (may_start and self._start_running(job)):
                chosen.append(job)
            else:
                is_full = True
        places = set(chosen)
        for job in was_running - places:
            self._set_back(job)
        self.running, self.waiting = chosen, [job for job in ranked if job not in places]

    def _start_running(self, job: Job) -> bool:
        sequence = job.sequence
        # First, so that it asks for no room that it does not need.
        self._cache.catch_up(sequence)
        while self._reserve(job):
            # With blocks of its own it can copy part of another, which moves its window on.
            if not self._cache.catch_up(sequence):
                self.running.append(job)
                job.meter.leave_queue()
                return True
        self._idle[sequence] = None
        return False

    def _fill_step(self, now: float) -> list[tuple[Job, int]]:
        forced = [job for job in self.running if job.has_forced_tokens]
        step, taken = dict.fromkeys(forced, 1), 0
        # Of the listeners that haste can still save.
        least = math.inf
        for job in self.running:
            # Where a prompt is cut, and so how it rounds, does not depend on the rest of the step.
            count = min(job.sequence.uncached, self._prefill_tokens)
            if count == 1 or job in step:
                step[job] = 1
            elif taken + count <= self._prefill_tokens and self.pace.allows(
                taken + count, least, now
            ):
                step[job], taken = count, taken + count
            if job in step and 0 < (slack := job.urgency.slack(now)) < least:
                least = slack
        self.prompt_tokens = taken
        # They hold up no prompt, and make no step too large for its CUDA graph.
        spare = self._prefill_tokens + self._max_batch_size - sum(step.values())
        for job in forced:
            step[job] += (more := min(job.sequence.uncached - 1, spare))
            spare -= more
        return list(step.items())

    def _pause_and_resume(self) -> None:
        for job in [*self.running, *self.waiting]:
            if not job.ready or job.written - job.read >= MAX_UNREAD:
                self.withdraw(job)
                self.paused.append(job)
        for job in list(self.paused):
            if job.ready and job.written - job.read <= MAX_UNREAD // 2:
                self.paused.remove(job)
                job.meter.enter_queue()
                self.waiting.append(job)

    def _grow_running(self) -> None:
        """Finds a cell for each job's next token. In a full cache the least urgent steps back."""
        index = 0
        while index < len(self.running):
            if self._reserve(self.running[index]):
                index += 1
            else:
                self.waiting.append(last := self.running[-1])
                self._set_back(last)

    def _reserve(self, job: Job) -> bool:
        """Gives a job blocks for all its tokens, or changes nothing."""
        sequence = job.sequence
        needed = self._cache.lacks(sequence)
        if needed and needed > self._cache.available:
            kept = {each.sequence for each in (job, *self.running, *self._shielded_from(job))}
            if needed > self._cache.blocks - self._cache.held_by(kept):
                return False
            # Listeners go last, the furthest ahead first: the oldest would be the next to run.
            slacks = {each.sequence: each.urgency.slack(self._began) for each in self.jobs()}
            idle = (each for each in self._idle if each not in kept)
            victims = deque(sorted(idle, key=lambda each: -slacks.get(each, math.inf)))
            while needed > self._cache.available:
                self._evict(victims.popleft())
        if needed:
            self._cache.grant(sequence)
        self._idle.pop(sequence, None)
        return True

    def _shielded_from(self, job: Job) -> list[Job]:
        """The answers under way whose blocks it leaves, since they would soon take them back."""
        if job.has_begun:
            slack = job.urgency.slack(self._began)
            if job.sequence.uncached == 1 or slack == math.inf:
                return []
            ahead = slack + _SWAP_SECONDS if slack < _SWAP_SECONDS else math.inf
            cached = (each for each in self.waiting if each.sequence.uncached == 1)
            return [e for e in cached if e.has_begun and e.urgency.slack(self._began) < ahead]
        playing = [e for e in self.paused if not e.ready and e.urgency.runs_out_at < math.inf]
        yields = () if job.urgency.priority == LOW else (LOW,)
        others = (*self.waiting, *playing)
        return [each for each in others if each.has_begun and each.urgency.priority not in yields]

    def _set_back(self, job: Job) -> None:
        self._stop_running(job)
        job.meter.enter_queue()

    def _stop_running(self, job: Job) -> None:
        self.running.remove(job)
        self._idle[job.sequence] = None

    def _evict(self, sequence: Sequence) -> None:
        """Its tokens remain. If it runs again, those that the cache has lost are computed again."""
        self._cache.cut(sequence, 0)
        self._idle.pop(sequence, None)
