"""The torch engine's scheduler on a fake clock, which a step moves by what it takes on an H200."""

import asyncio
import math
import random
from collections import deque
from dataclasses import dataclass, field

import pytest

from stagemesh.urgency import HIGH, LOW, NORMAL, FairLine, Urgency
from stagemesh_services.engines.interface import Sampling
from stagemesh_services.engines.torch.job import Job, Sequence
from stagemesh_services.engines.torch.pace import Pace
from stagemesh_services.engines.torch.prefix_cache import PrefixCache
from stagemesh_services.engines.torch.scheduler import Scheduler

STEP, ROW, PROMPT_TOKEN = 6e-3, 0.04e-3, 0.03e-3
FRAME = 0.08
PIECE = 1024


@dataclass(eq=False)
class Caller:
    """Each token of its answer is a frame of sound, which it plays from the first on."""

    at: float = 0.0
    frames: int = 100
    prompt: int = 100
    priority: int = NORMAL
    client: str = ""
    is_heard: bool = True
    # When each token came, and the sizes of the pieces that were read as a prompt.
    times: list[float] = field(default_factory=list)
    pieces: list[int] = field(default_factory=list)

    @property
    def wait(self):
        return self.times[0] - self.at

    @property
    def ran_dry(self):
        return any(at > self.times[0] + n * FRAME for n, at in enumerate(self.times))


class Engine:
    """Does around the scheduler what the worker and the engine do, with no model."""

    def __init__(self, places, deadlines=True, blocks=20_000):
        self.now, self.deadlines, self.line, self.callers = 0.0, deadlines, FairLine(), {}
        cache = PrefixCache(blocks, lambda source, target: None)
        self.scheduler = Scheduler(cache, places, PIECE, clock=lambda: self.now)

    def add(self, caller):
        prompt = [1] * caller.prompt
        job = Job(Sequence(), prompt, Sampling(caller.frames), None)
        place = self.line.join(caller.client)
        job.urgency = Urgency(caller.priority, caller.is_heard, place, caller.at)
        self.callers[job] = caller
        self.scheduler.add(job)
        return job

    def step(self):
        """Gives the jobs that it ran."""
        step = self.scheduler.schedule()
        assert step, "nobody can run"
        seconds = STEP + sum(ROW if count == 1 else count * PROMPT_TOKEN for _, count in step)
        self.now += seconds
        for job, count in step:
            self.callers[job].pieces += [count] * (count > 1)
            self.scheduler.advance(job.sequence, count)
            self.scheduler.confirm(job.sequence)
            if not job.sequence.uncached:
                self._write(job, self.callers[job])
        self.scheduler.pace.note(self.scheduler.prompt_tokens, seconds)
        return [job for job, _ in step]

    def _write(self, job, caller):
        job.sequence.tokens.append(1)
        job.sequence.names.append(1)
        job.read = job.written = job.written + 1
        caller.times.append(self.now)
        if caller.is_heard and self.deadlines:
            until = self.now if job.written == 1 else max(job.urgency.runs_out_at, self.now)
            job.urgency.runs_out_at = until + FRAME
        if job.written == caller.frames:
            self.scheduler.release(job.sequence)
            self.line.leave(caller.client, job.urgency.place, was_served=True)
            del self.callers[job]

    def serve(self, *callers):
        """Runs until all are answered."""
        coming = deque(sorted(callers, key=lambda each: each.at))
        while coming or self.callers:
            if not self.callers:
                self.now = max(self.now, coming[0].at)
            while coming and coming[0].at <= self.now:
                self.add(coming.popleft())
            self.step()
            assert self.now < 300, "somebody is never answered"
        return callers

    def listeners(self, *slacks):
        """Answers under way, with that much sound left."""
        jobs = [self.add(Caller(self.now, frames=1000)) for _ in slacks]
        while not all(job.has_begun for job in jobs):
            self.step()
        for job, slack in zip(jobs, slacks, strict=True):
            job.urgency.runs_out_at = self.now + slack
        return jobs


@pytest.fixture(autouse=True)
def no_loop(monkeypatch):
    """A job notes its reader's event loop, which the scheduler never uses."""
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: None)


def crowd(seed, count=100, **keys):
    """Twenty callers a second, with answers of 5 to 20 s. So nearly all listen at once."""
    draw, at = random.Random(seed), 0.0
    for number in range(count):
        at += draw.expovariate(20)
        yield Caller(at, draw.randint(60, 250), draw.randint(20, 400), client=str(number), **keys)


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_shares_few_places_and_nobody_runs_dry_or_waits(seed):
    callers = Engine(16).serve(*crowd(seed))
    last = callers[-1].times[0]
    assert sum(each.times[0] + each.frames * FRAME > last for each in callers) > 5 * 16
    assert not any(each.ran_dry for each in callers)
    assert max(each.wait for each in callers) < 0.2
    # Without deadlines it is first come, first served, which makes the same sound no sooner.
    plain = Engine(16, deadlines=False).serve(*crowd(seed))
    assert sum(each.ran_dry or each.wait > 0.4 for each in plain) > 40
    assert max(e.times[-1] for e in callers) < 1.02 * max(e.times[-1] for e in plain)


@pytest.mark.parametrize("blocks", [300, 600, 1200])
def test_answers_that_overflow_the_cache_stay_whole_and_are_seldom_computed_again(blocks):
    callers = Engine(16, blocks=blocks).serve(*crowd(0))
    assert not any(each.ran_dry for each in callers)
    assert 0 < sum(len(each.pieces) - 1 for each in callers) < 2 * len(callers)


def test_a_newcomer_with_no_room_does_not_block_the_answer_that_has_it():
    engine = Engine(1, blocks=200)
    answer = engine.add(Caller(prompt=2 * PIECE, is_heard=False))
    while not answer.has_begun:
        engine.step()
    # It is halfway through computing its lost cache again when a short request takes its place.
    engine.scheduler._evict(answer.sequence)
    engine.step()
    short, long = engine.serve(Caller(frames=1), Caller(prompt=2 * PIECE))
    assert (len(short.times), answer.written, len(long.times)) == (1, 100, 100)


def test_a_first_token_goes_after_a_listener_who_is_nearly_dry_and_before_those_ahead():
    engine = Engine(1)
    ahead, nearly_dry, further = engine.listeners(3, 0.1, 5)
    new = engine.add(Caller(engine.now))
    order = [job for _ in range(200) for job in engine.step()]
    assert list(dict.fromkeys(order)) == [nearly_dry, new, ahead, further]
    assert engine.callers[new].wait < 0.1
    # Those who gave up their place kept their cache.
    assert [each.pieces for each in engine.callers.values()] == [[100]] * 4


def test_a_long_prompt_is_cut_and_makes_no_listener_run_dry():
    long = Caller(1, prompt=30 * PIECE + 7, client="long")
    callers = Engine(16).serve(long, *crowd(0, count=40))
    assert long.pieces == [PIECE] * 30 + [7] and long.wait < 4
    assert not any(each.ran_dry for each in callers)


def test_a_prompt_is_put_off_while_a_listener_is_nearly_dry_but_not_for_ever():
    engine = Engine(4)
    [listener] = engine.listeners(5)
    long = engine.add(caller := Caller(engine.now, prompt=10 * PIECE))
    assert [set(engine.step()) for _ in range(2)] == [{listener, long}] * 2
    with_prompt = []
    while not long.has_begun and len(with_prompt) < 1000:
        listener.urgency.runs_out_at = engine.now + 0.03  # A piece takes 37 ms.
        step = engine.step()
        assert listener in step
        with_prompt.append(long in step)
    assert caller.pieces == [PIECE] * 10
    assert not any(with_prompt[:10]) and len(with_prompt) > 10 * sum(with_prompt)


def test_a_listener_who_is_already_dry_puts_off_no_prompt():
    engine = Engine(4)
    [listener] = engine.listeners(-1)
    new = engine.add(Caller(engine.now, prompt=PIECE))
    assert engine.step() == [listener, new]


def test_the_pace_judges_a_new_size_by_those_that_it_knows():
    pace = Pace()
    assert pace.allows(1000, 0.001, now=0)
    pace.note(100, 0.01)
    pace.note(0, 5.0)  # A step with no prompt says nothing of them.
    for tokens, seconds in ((10, 0.01), (100, 0.01), (800, 0.08)):
        assert pace.allows(tokens, 2.1 * seconds, now=0)
        assert not pace.allows(tokens, 1.9 * seconds, now=0)
    assert pace.allows(100_000, math.inf, now=0)


@pytest.mark.parametrize("is_heard", [False, True], ids=["text", "speech"])
def test_a_thousand_requests_of_one_client_do_not_starve_another(is_heard):
    def wait_of(client):
        flood = [Caller(0, 4, 20, client="flood", is_heard=is_heard) for _ in range(1000)]
        other = Caller(0.5, 4, 20, client=client, is_heard=is_heard)
        Engine(32).serve(*flood, other)
        return other.wait

    assert wait_of("other") < 0.1 and wait_of("flood") > 0.5


def test_low_priority_gets_only_the_places_that_are_spare():
    engine = Engine(4)
    batch = [engine.add(Caller(frames=1000, priority=LOW)) for _ in range(4)]
    assert engine.step() == batch
    # Even those of them that are dry give way, and even to text and to a listener far ahead.
    for job in batch:
        job.urgency.runs_out_at = 0
    others = [*engine.listeners(60), engine.add(Caller(engine.now, is_heard=False))]
    assert set(engine.step()) == {*others, *batch[:2]}
    others += engine.listeners(60, 60)
    assert set(engine.step()) == set(others)


def test_a_batch_of_low_priority_harms_no_listener():
    batch = [Caller(prompt=500, priority=LOW) for _ in range(50)]
    callers = Engine(16).serve(*batch, *crowd(0))[len(batch) :]
    assert not any(each.ran_dry for each in callers)
    assert max(each.wait for each in callers) < 0.2


def test_low_priority_loses_nothing_alone():
    low = Engine(16).serve(*crowd(0, 50, priority=LOW))
    plain = Engine(16, deadlines=False).serve(*crowd(0, 50))
    assert [each.times for each in low] == [each.times for each in plain]


@pytest.mark.parametrize("is_heard", [False, True], ids=["text", "speech"])
def test_high_priority_goes_first_but_takes_no_listeners_sound(is_heard):
    engine = Engine(1)
    [listener] = engine.listeners(0.1)
    normal = engine.add(Caller(engine.now))
    high = engine.add(Caller(engine.now, priority=HIGH, is_heard=is_heard, frames=5))
    order = [job for _ in range(50) for job in engine.step()]
    assert list(dict.fromkeys(order)) == [listener, high, normal]
