"""`Stepper`, with jobs that count."""

import asyncio
import threading
import time
from contextlib import aclosing, closing
from dataclasses import dataclass

import pytest
from grpc import StatusCode

from stagemesh import MeshError, Stepper
from stagemesh.telemetry.meter import METER, Meter
from stagemesh.urgency import HIGH, LOW, Urgency


@dataclass
class Count:
    name: str
    to: int
    at: int = 0


class Model:
    """A pass waits while `gate` is clear. A job's name can say where it fails."""

    def __init__(self):
        self.passes, self.gate = [], threading.Event()
        self.gate.set()

    def forward(self, jobs):
        self.passes.append("".join(job.name for job in jobs))
        assert self.gate.wait(60)
        if any(job.name == "F" and job.at == 1 for job in jobs):
            raise MemoryError
        return [job.at + 1 for job in jobs]

    def advance(self, job, result):
        job.at = result
        if job.name == "A" and result == 2:
            raise SystemExit
        return None if job.name == "q" and result % 2 else result, result == job.to


@pytest.fixture
def model():
    model = Model()
    model.stepper = Stepper(model.forward, model.advance, max_batch_size=3)
    with closing(model.stepper):
        yield model
        model.gate.set()


async def collect(outputs):
    return [each async for each in outputs]


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.002)


def run_all(model, *jobs):
    async def main():
        runs = (collect(model.stepper(job)) for job in jobs)
        return await asyncio.gather(*runs, return_exceptions=True)

    return asyncio.run(main())


def test_jobs_join_and_leave_between_steps_in_order(model):
    jobs = Count("a", 1), Count("b", 3), Count("q", 3), Count("d", 1), Count("e", 2)
    assert run_all(model, *jobs) == [[1], [1, 2, 3], [2], [1], [1, 2]]
    assert model.passes == ["abq", "bqd", "bqe", "e"]


async def claiming(stepper, job, urgency):
    METER.set(meter := Meter())
    meter.urgency = urgency
    outputs = await collect(stepper(job))
    assert meter.waiting == 0
    return outputs


def test_each_step_takes_the_most_urgent(model):
    now = time.monotonic()
    claims = {
        "l": Urgency(LOW, runs_out_at=now - 9),
        "f": Urgency(runs_out_at=now + 900),
        "a": Urgency(runs_out_at=now + 600),
        "t": Urgency(),
        "n": Urgency(is_heard=True),
        "h": Urgency(HIGH),
        "d": Urgency(runs_out_at=now),
    }

    async def main():
        await asyncio.gather(*(claiming(model.stepper, Count(n, 1), u) for n, u in claims.items()))

    asyncio.run(main())
    assert model.passes == ["dhn", "taf", "l"]


def test_a_running_job_yields_its_place_and_resumes_where_it_was(model):
    claims = [Urgency(runs_out_at=time.monotonic() + ahead) for ahead in (600, 700, 800, 0)]

    async def main():
        model.gate.clear()
        runs = [
            claiming(model.stepper, Count(n, 3), u) for n, u in zip("abcd", claims, strict=True)
        ]
        ahead = asyncio.gather(*runs[:3])
        await until(lambda: model.passes)
        nearly_dry = asyncio.create_task(runs[3])
        await asyncio.sleep(0)
        model.gate.set()
        return [*await ahead, await nearly_dry]

    assert asyncio.run(main()) == [[1, 2, 3]] * 4
    assert model.passes == ["abc", "dab", "dab", "dc", "c"]


def test_a_deadline_that_moves_counts_from_the_next_step(model):
    now = time.monotonic()
    claims = {"a": Urgency(runs_out_at=now + 600), "b": Urgency(runs_out_at=now + 750)}

    def advance(job, result):
        claims[job.name].runs_out_at += 100
        return model.advance(job, result)

    async def main():
        with closing(Stepper(model.forward, advance, max_batch_size=1)) as stepper:
            await asyncio.gather(*(claiming(stepper, Count(n, 4), u) for n, u in claims.items()))

    asyncio.run(main())
    assert "".join(model.passes) == "aabababb"


def test_a_job_takes_as_many_places_as_its_size(model):
    model.stepper = Stepper(model.forward, model.advance, 4, size=lambda job: int(job.name))
    with closing(model.stepper):
        assert run_all(model, *(Count(size, 2) for size in "13922")) == [[1, 2]] * 5
    assert model.passes == ["13", "13", "9", "9", "22", "22"]


def test_a_job_fails_alone_and_no_other_skips_or_repeats_a_step(model):
    good, in_forward, in_advance = run_all(model, Count("a", 3), Count("F", 3), Count("A", 3))
    assert (good, type(in_forward)) == ([1, 2, 3], MemoryError)
    assert isinstance(in_advance, RuntimeError) and "SystemExit" in str(in_advance)
    assert model.passes == ["aFA", "aFA", "a", "F", "A", "a"]


def test_an_advance_that_returns_no_pair_is_an_error_and_no_hang():
    with pytest.raises(TypeError, match="unpack"):
        asyncio.run(collect(Stepper(list, lambda job, result: None)("job")))


def test_a_slow_reader_pauses_its_job_and_holds_up_nobody(model):
    async def main():
        slow = [Count("s", 500) for _ in range(3)]
        streams = [model.stepper(job) for job in slow]
        assert [await anext(each) for each in streams] == [1] * 3
        assert await collect(model.stepper(Count("a", 300))) == list(range(1, 301))
        assert all(job.at <= 65 for job in slow)
        assert [await collect(each) for each in streams] == [list(range(2, 501))] * 3

    asyncio.run(main())


def test_a_cancel_takes_effect_within_one_step(model):
    async def main():
        model.gate.clear()
        tasks = [asyncio.create_task(collect(model.stepper(Count(n, 2)))) for n in "abcde"]
        await until(lambda: model.passes)
        tasks[0].cancel(), tasks[3].cancel()
        await asyncio.wait([tasks[0], tasks[3]])
        model.gate.set()
        await asyncio.wait(tasks)

    asyncio.run(main())
    assert model.passes == ["abc", "bce", "e"]


def test_a_request_is_charged_its_tokens_and_its_time_in_line(model):
    meters = [Meter() for _ in range(4)]

    async def request(meter):
        METER.set(meter)
        return await collect(model.stepper(Count("a", 1), input_tokens=7))

    async def main():
        model.gate.clear()
        requests = asyncio.gather(*map(request, meters))
        await until(lambda: model.passes)
        assert [meter.waiting for meter in meters] == [0, 0, 0, 1]
        model.gate.set()
        await requests

    asyncio.run(main())
    assert [(meter.input_tokens, meter.waiting) for meter in meters] == [(7, 0)] * 4
    assert meters[3].queue_seconds > meters[0].queue_seconds


def test_closing_fails_running_waiting_paused_and_later_jobs(model):
    async def main():
        async with aclosing(model.stepper(Count("p", -1))) as paused:
            await anext(paused)
            await collect(model.stepper(Count("a", 100)))
            tasks = [asyncio.create_task(collect(model.stepper(Count("a", -1)))) for _ in range(4)]
            await until(lambda: "aaa" in model.passes)
            await asyncio.to_thread(model.stepper.close)
            for run in (*tasks, collect(paused), collect(model.stepper(Count("a", 1)))):
                with pytest.raises(MeshError) as caught:
                    await run
                assert caught.value.code == StatusCode.UNAVAILABLE

    asyncio.run(main())
