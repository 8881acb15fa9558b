"""The scheduler and the cache with no model: whatever requests do, every block is accounted for."""

import asyncio
import random
from collections import Counter

import numpy as np
import pytest

from stagemesh_services.engines.interface import Sampling
from stagemesh_services.engines.torch.job import Job, Sequence
from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS
from stagemesh_services.engines.torch.prefix_cache import PrefixCache
from stagemesh_services.engines.torch.scheduler import Scheduler
from stagemesh_services.engines.torch.windows import Reach

PIECE, STAND_IN, OVERFLOW = 24, 0, "overflow"


class Simulation:
    """A cell holds its group, and the whole start that its position ends."""

    def __init__(self, seed, blocks, reach, runs_ahead):
        self.random, self.blocks, self.reach = random.Random(seed), blocks, reach
        self.cells = [None] * (blocks * BLOCK_TOKENS)
        self.pages = np.arange(blocks)[:, None].repeat(1 + reach.parts, axis=1)
        self.cache = PrefixCache(blocks, self.copy, (self.pages, reach) if reach.parts else None)
        self.scheduler = Scheduler(self.cache, max_batch_size=4, prefill_tokens=PIECE)
        self.sequences, self.said, self.skipped = [], [[]], 0
        self.runs_ahead, self.flight = runs_ahead, []

    def copy(self, source, target):
        for read, written in (BLOCK_TOKENS * self.pages[[source, target]].T).tolist():
            self.cells[written : written + BLOCK_TOKENS] = self.cells[read : read + BLOCK_TOKENS]

    def cell(self, sequence, group, at):
        block, offset = divmod(at, BLOCK_TOKENS)
        return self.pages[sequence.blocks[block], group] * BLOCK_TOKENS + offset

    def held_by(self, sequence, group, at):
        return group, None if at < sequence.shareable else id(sequence), sequence.tokens[: at + 1]

    def act(self):
        rng, scheduler = self.random, self.scheduler
        jobs = scheduler.jobs()
        busy = [job.sequence for job in jobs + [e[0] for e in self.flight] if not job.is_over]
        if (draw := rng.random()) < 0.15 and len(self.sequences) < 8:
            self.sequences.append(Sequence(shareable=rng.choice([0, 20, 999, 999, 999])))
        elif draw < 0.22 and self.sequences:
            scheduler.release(self.sequences.pop(rng.randrange(len(self.sequences))))
        elif draw < 0.27 and jobs:
            scheduler.remove(rng.choice(jobs))
        elif draw < 0.35 and jobs:
            rng.choice(jobs).ready = rng.random() < 0.5
        elif draw < 0.6 and (idle := [each for each in self.sequences if each not in busy]):
            prompt = rng.choice(self.said[-9:])[: rng.randrange(140)]
            prompt = prompt + rng.choices([1, 2], k=rng.randint(1, 20))
            self.said.append(prompt)
            scheduler.add(Job(rng.choice(idle), prompt, Sampling(rng.randint(1, 30)), None))

    def step(self):
        step = self.scheduler.schedule()
        self.check_nobody_waits_for_nothing()
        # The pages are settled when the layers are launched, before the last step has landed.
        groups = range(1 + self.reach.parts)
        written = {
            job: [
                (self.cell(job.sequence, group, at), group, at)
                for at in range(job.sequence.cached, job.sequence.cached + count)
                for group in groups
            ]
            for job, count in step
        }
        self.land()
        for job, count in step:
            sequence, overflows = job.sequence, self.random.random() < 0.02
            if job.is_over:
                continue
            self.check_reads(sequence)
            self.skipped += max(0, sequence.cached - sequence.given)
            for cell, group, at in written[job]:
                self.cells[cell] = OVERFLOW if overflows else self.held_by(sequence, group, at)
            self.scheduler.advance(sequence, count)
            self.flight.append((job, not sequence.uncached, overflows))
            if not sequence.uncached:
                sequence.append(STAND_IN)
                if job.written + 1 == job.sampling.max_tokens:
                    self.scheduler.withdraw(job)
        if not self.runs_ahead:
            self.land()

    def land(self):
        for job, is_due, overflows in self.flight:
            sequence = job.sequence
            if job.is_over:
                continue
            if overflows:
                self.scheduler.remove(job)
                self.scheduler.release(sequence)
                continue
            self.scheduler.confirm(sequence)
            if is_due:
                sequence.tokens[-1] = sequence.names[-1] = self.random.choice([1, 1, 1, 2])
                job.read = job.written = job.written + 1
                if job.written == job.sampling.max_tokens:
                    self.said.append(list(sequence.tokens))
                    self.scheduler.remove(job)
        self.flight = []

    def check_reads(self, sequence):
        for group in range(1 + self.reach.parts):
            first = max(0, sequence.cached + 1 - self.reach.window) if group else 0
            for at in range(first, sequence.cached):
                found = self.cells[self.cell(sequence, group, at)]
                assert found == self.held_by(sequence, group, at)

    def check_accounts(self):
        holders = Counter(block for each in self.sequences for block in each.blocks)
        near = {block for each in self.sequences for block in each.near}
        held = [*holders, *self.pages[list(near), 1:].flat]
        assert len(set(held)) == len(held) == self.blocks - self.cache.available
        for each in self.sequences:
            assert all(holders[block] == 1 for block in each.blocks[each.filed :])
            needed = self.reach.blocks_for(len(each.tokens))
            assert len(each.blocks) + self.reach.parts * len(each.near) <= needed

    def check_nobody_waits_for_nothing(self):
        """As if nothing were shared or kept."""
        running, waiting = self.scheduler.running, self.scheduler.waiting
        if waiting and len(running) < 4:
            lengths = [len(job.sequence.tokens) for job in (*running, waiting[0])]
            assert sum(map(self.reach.blocks_for, lengths)) > self.blocks


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(
    ("blocks", "window", "parts"),
    [(12, 0, 0), (20, 0, 0), (60, 0, 0), (17, 20, 1), (30, 20, 3), (45, 40, 2), (150, 9, 3)],
)
def test_blocks_are_accounted_for_whatever_requests_do(blocks, window, parts, runs_ahead):
    async def main():
        for _ in range(1200):
            simulation.act()
            simulation.step()
            simulation.check_accounts()

    simulation = Simulation(blocks + runs_ahead, blocks, Reach(window, PIECE, parts), runs_ahead)
    asyncio.run(main())
    assert simulation.skipped > 300
    for sequence in simulation.sequences:
        simulation.scheduler.release(sequence)
    assert sorted(simulation.cache.take() for _ in range(blocks)) == list(range(blocks))
    assert not any(simulation.cache._tree.names) and not any(simulation.cache._tree._children)
