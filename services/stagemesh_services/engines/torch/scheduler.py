"""Decides who runs in each step, and who must give up blocks of the KV cache."""

from __future__ import annotations

from collections import deque

from stagemesh_services.engines.interface import shared_start
from stagemesh_services.engines.torch.job import Job, Sequence
from stagemesh_services.engines.torch.kv_cache import blocks_for
from stagemesh_services.engines.torch.prefix_cache import PrefixCache

# How many tokens a job may be ahead of its reader before it pauses.
MAX_UNREAD = 16


class Scheduler:
    """The jobs that run, wait for room, or pause for a reader or input. Engine thread only."""

    def __init__(self, cache: PrefixCache, max_batch_size: int, prefill_tokens: int) -> None:
        self.running: list[Job] = []
        self.waiting: deque[Job] = deque()
        self.paused: list[Job] = []
        self._max_batch_size = max_batch_size
        self._prefill_tokens = prefill_tokens
        self._cache = cache
        # Sequences that hold blocks without running, oldest first. Anyone may take theirs.
        self._idle: dict[Sequence, None] = {}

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
        """Notes that `count` more of its tokens have run."""
        sequence.cached += count
        sequence.given = max(sequence.given, sequence.cached)
        self._cache.file(sequence)

    def jobs(self) -> list[Job]:
        return [*self.running, *self.waiting, *self.paused]

    def schedule(self) -> list[tuple[Job, int]]:
        """The jobs of the next step, each with the number of its tokens to run."""
        self._pause_and_resume()
        self._grow_running()
        while self.waiting and len(self.running) < self._max_batch_size:
            sequence = self.waiting[0].sequence
            # First, so that it asks for no room that it does not need.
            self._cache.catch_up(sequence)
            if not self._reserve(sequence):
                self._idle[sequence] = None
                break
            self.running.append(self.waiting.popleft())
            self.running[-1].meter.leave_queue()
        # At every step, since a request that came with it may be reading the same start.
        for job in self.running:
            self._cache.catch_up(job.sequence)

        forced = [job for job in self.running if job.has_forced_tokens]
        step, budget = dict.fromkeys(forced, 1), self._prefill_tokens
        for job in self.running:
            if job in step:
                continue
            # Where a prompt is cut, and so how it rounds, does not depend on the rest of the step.
            count = min(job.sequence.uncached, self._prefill_tokens)
            if count > 1:
                budget -= count
            if count == 1 or budget >= 0:
                step[job] = count
        # They hold up no prompt, and make no step too large for its CUDA graph.
        spare = self._prefill_tokens + self._max_batch_size - sum(step.values())
        for job in forced:
            step[job] += (more := min(job.sequence.uncached - 1, spare))
            spare -= more
        return list(step.items())

    def _pause_and_resume(self) -> None:
        for job in [*self.running, *self.waiting]:
            if not job.ready or job.written - job.read >= MAX_UNREAD:
                self.remove(job)
                self.paused.append(job)
        for job in list(self.paused):
            if job.ready and job.written - job.read <= MAX_UNREAD // 2:
                self.paused.remove(job)
                job.meter.enter_queue()
                self.waiting.append(job)

    def _grow_running(self) -> None:
        """Finds a cell for each job's next token. In a full cache the newest job steps back."""
        index = 0
        while index < len(self.running):
            if self._reserve(self.running[index].sequence):
                index += 1
            else:
                newest = self.running[-1]
                self._stop_running(newest)
                newest.meter.enter_queue()
                self.waiting.appendleft(newest)

    def _reserve(self, sequence: Sequence) -> bool:
        """Gives a sequence blocks for all its tokens, or changes nothing."""
        needed = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        if needed > self._cache.available:
            busy = set(sequence.blocks).union(*(job.sequence.blocks for job in self.running))
            if needed > self._cache.blocks - len(busy):
                return False
            victims = deque(each for each in self._idle if each is not sequence)
            while needed > self._cache.available:
                self._evict(victims.popleft())
        sequence.blocks += [self._cache.take() for _ in range(needed)]
        self._idle.pop(sequence, None)
        return True

    def _stop_running(self, job: Job) -> None:
        self.running.remove(job)
        self._idle[job.sequence] = None

    def _evict(self, sequence: Sequence) -> None:
        """Its tokens remain. If it runs again, those that the cache has lost are computed again."""
        self._cache.cut(sequence, 0)
        self._idle.pop(sequence, None)
