"""Decides who runs in each step, and who holds the blocks of the KV cache."""

from __future__ import annotations

import asyncio
import random
from collections import deque
from dataclasses import dataclass, field

import torch

from stagemesh.telemetry.meter import Meter, current_meter
from stagemesh_services.engines.grammar import Matcher
from stagemesh_services.engines.interface import Sampling, Token, shared_start
from stagemesh_services.engines.torch.kv_cache import blocks_for

# How many tokens a job may be ahead of its reader before it pauses.
MAX_UNREAD = 16
# How many tokens that its grammar forces may join the one that a job has sampled.
MAX_FORCED = 7


@dataclass(eq=False)
class Sequence:
    """A session's tokens. The first `cached` have their keys and values in `blocks`."""

    tokens: list[int] = field(default_factory=list)
    cached: int = 0
    blocks: list[int] = field(default_factory=list)
    embeds: torch.Tensor | None = None
    slot: int = 0
    # Whether more of this turn's input is on its way to the plugin.
    input_open: bool = False
    error: Exception | None = None

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached


class Job:
    """One answer. It is made on its reader's event loop, which writes only `read`."""

    def __init__(
        self, sequence: Sequence, prompt: list[int], sampling: Sampling, embeds: torch.Tensor | None
    ) -> None:
        self.sequence = sequence
        self.prompt = prompt
        self.embeds = embeds
        self.sampling = sampling
        self.seed = random.getrandbits(63) if sampling.seed is None else sampling.seed
        self.matcher: Matcher | None = None
        self.meter: Meter = current_meter()
        self.loop = asyncio.get_running_loop()
        self.results: asyncio.Queue[Token | Exception] = asyncio.Queue()
        self.written = 0
        self.read = 0
        # False while the plugin waits for input.
        self.ready = True

    @property
    def has_forced_tokens(self) -> bool:
        """Whether a few tokens of its answer have yet to run. More would be a replay."""
        return bool(self.matcher) and 1 < self.sequence.uncached <= min(
            self.written, 1 + MAX_FORCED
        )


class Scheduler:
    """The jobs that run, wait for room, or pause for a reader or input. Engine thread only."""

    def __init__(self, blocks: int, max_batch_size: int, prefill_tokens: int) -> None:
        self.running: list[Job] = []
        self.waiting: deque[Job] = deque()
        self.paused: list[Job] = []
        self._max_batch_size = max_batch_size
        self._prefill_tokens = prefill_tokens
        # A stack, so that a quiet server keeps touching the same few pages.
        self._free = list(reversed(range(blocks)))
        # Sequences that hold blocks without running, oldest first. Anyone may take theirs.
        self._idle: dict[Sequence, None] = {}

    def add(self, job: Job) -> None:
        sequence = job.sequence
        # The last token always runs, for its logits.
        sequence.cached = min(sequence.cached, shared_start(sequence.tokens, job.prompt[:-1]))
        sequence.tokens, sequence.embeds = list(job.prompt), job.embeds
        self._keep_blocks(sequence, blocks_for(sequence.cached))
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

    def jobs(self) -> list[Job]:
        return [*self.running, *self.waiting, *self.paused]

    def schedule(self) -> list[tuple[Job, int]]:
        """The jobs of the next step, each with the number of its tokens to run."""
        self._pause_and_resume()
        self._grow_running()
        while self.waiting and len(self.running) < self._max_batch_size:
            if not self._reserve(self.waiting[0].sequence):
                break
            self.running.append(self.waiting.popleft())
            self.running[-1].meter.leave_queue()

        forced = [job for job in self.running if job.has_forced_tokens]
        step, budget = dict.fromkeys(forced, 1), self._prefill_tokens
        for job in self.running:
            if job in step:
                continue
            # A prompt is cut at the same places whatever else runs, so it rounds the same way.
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
        if needed > len(self._free):
            victims = deque(each for each in self._idle if each is not sequence)
            if needed > len(self._free) + sum(len(each.blocks) for each in victims):
                return False
            while needed > len(self._free):
                self._evict(victims.popleft())
        sequence.blocks += [self._free.pop() for _ in range(needed)]
        self._idle.pop(sequence, None)
        return True

    def _stop_running(self, job: Job) -> None:
        self.running.remove(job)
        self._idle[job.sequence] = None

    def _evict(self, sequence: Sequence) -> None:
        """Its tokens remain, and are computed again if it runs again."""
        self._keep_blocks(sequence, 0)
        sequence.cached = 0
        self._idle.pop(sequence, None)

    def _keep_blocks(self, sequence: Sequence, count: int) -> None:
        self._free += reversed(sequence.blocks[count:])
        del sequence.blocks[count:]
