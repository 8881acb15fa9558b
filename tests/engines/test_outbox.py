"""Which of a step's results wait for the next step's launch, and that none overtakes another."""

import asyncio
import time

import pytest

from stagemesh.urgency import Urgency
from stagemesh_services.engines.interface import Sampling, Token
from stagemesh_services.engines.torch.job import Job, Sequence
from stagemesh_services.engines.torch.outbox import Outbox

LAST, FAILURE = Token(2, "stop"), ValueError()


def job_with(slack, is_heard=True):
    job = Job(Sequence(), [0], Sampling(9), None)
    job.urgency = Urgency(is_heard=is_heard, runs_out_at=time.monotonic() + slack)
    return job


async def arrived(job):
    await asyncio.sleep(0)
    return [job.results.get_nowait() for _ in range(job.results.qsize())]


@pytest.mark.parametrize(
    ("may_hold", "slack", "is_heard", "results", "is_held"),
    [
        (True, 600, True, [Token(1)], True),
        (False, 600, True, [Token(1)], False),
        (True, 0.1, True, [Token(1)], False),
        (True, float("inf"), True, [Token(1)], False),
        (True, float("inf"), False, [Token(1)], False),
        (True, 600, True, [Token(1), LAST], False),
        (True, 600, True, [Token(1), FAILURE], False),
    ],
)
def test_only_speech_that_is_ahead_and_goes_on_is_held(may_hold, slack, is_heard, results, is_held):
    async def run():
        outbox, job = Outbox(may_hold), job_with(slack, is_heard)
        outbox.send_or_hold([(job, each) for each in results])
        at_once = await arrived(job)
        outbox.send()
        return at_once, await arrived(job)

    assert asyncio.run(run()) == (([], results) if is_held else (results, []))


@pytest.mark.parametrize(
    ("readers", "seconds", "turns"), [(30, 0.001, 1), (64, 0.001, 2), (400, 0.02, 4), (400, 1, 1)]
)
def test_many_readers_of_text_take_turns_but_no_first_or_last_token_waits(readers, seconds, turns):
    async def run():
        outbox = Outbox(may_hold=True, holds_text=True)
        got = {job_with(float("inf"), is_heard=False): [] for _ in range(readers)}

        async def woken():
            await asyncio.sleep(0)
            jobs = [job for job in got if not job.results.empty()]
            for job in jobs:
                got[job] += await arrived(job)
                job.read = len(got[job])
            return len(jobs)

        for number, token in enumerate(tokens):
            outbox.send_or_hold([(job, token) for job in got])
            assert await woken() == (readers if token in (tokens[0], LAST) else 0)
            outbox.send_next(seconds)
            assert await woken() == readers // turns or number < 5 or token is LAST
            assert min(job.read for job in got) > number + 1 - turns
        assert list(got.values()) == [tokens] * readers

    tokens = [*map(Token, range(12)), LAST]
    asyncio.run(run())


def test_what_is_held_leaves_before_anything_later():
    async def run():
        outbox, job = Outbox(may_hold=True), job_with(600)
        for token in (1, 2):
            outbox.send_or_hold([(job, Token(token))])
        outbox.send([(job, FAILURE)])
        return await arrived(job)

    assert asyncio.run(run()) == [Token(1), Token(2), FAILURE]
