"""Engines on one GPU, on a fake clock that only their waiting moves."""

import asyncio
import os
from contextlib import closing
from types import SimpleNamespace

import pytest

import tiny
from stagemesh import Stepper, right_of_way
from stagemesh.right_of_way import RightOfWay, Seat, new_board
from stagemesh.urgency import LOW, Urgency
from stagemesh_services.engines.interface import Sampling
from stagemesh_services.engines.torch.engine import TorchEngine

STEP = 0.01
DRY, PRESSING, AHEAD = 0.1, 0.4, 3.0
STARTING, BATCH, TEXT = "starting", "batch", "text"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(right_of_way, "time", clock)
    return clock


@pytest.fixture
def engines(monkeypatch):
    """Two in the process of the first stage, of which one feeds, and one in that of the second."""
    board, made = new_board(2), []
    for index, count in enumerate((2, 1)):
        monkeypatch.setattr(right_of_way, "_seat", Seat.on(board, index, depth=index))
        made += [RightOfWay(feeds=not number) for number in range(count)]
    os.close(board)
    for each in made:
        each.stepped(STEP)
    return made


def step(clock, *jobs):
    named = {
        STARTING: Urgency(is_heard=True),
        BATCH: Urgency(LOW, is_heard=True),
        TEXT: Urgency(),
    }
    return [named.get(job) or Urgency(is_heard=True, runs_out_at=clock.now + job) for job in jobs]


def steps_waited(clock, engine, *jobs):
    began, urgencies = clock.now, step(clock, *jobs)
    while engine.give_way(urgencies, lambda: False):
        pass
    return round((clock.now - began) / STEP)


@pytest.mark.parametrize(
    ("ours", "theirs", "if_it_feeds", "otherwise"),
    [
        ([AHEAD], [PRESSING], 3, 3),
        ([BATCH], [STARTING], 3, 3),
        ([TEXT], [PRESSING], 3, 3),
        ([PRESSING], [DRY], 0, 0),
        ([PRESSING], [DRY, STARTING], 3, 0),
        ([PRESSING, STARTING], [STARTING], 0, 0),
        ([DRY], [STARTING], 0, 0),
        ([AHEAD], [AHEAD], 1, 0),
        ([BATCH], [BATCH], 1, 0),
        ([TEXT], [TEXT], 0, 0),
        ([AHEAD], [2 * AHEAD], 0, 0),
    ],
)
def test_how_long_an_engine_waits_for_a_later_stage(
    clock, engines, ours, theirs, if_it_feeds, otherwise
):
    first, beside, later = engines
    assert steps_waited(clock, later, *theirs) == 0
    for engine, steps in [(first, if_it_feeds), (beside, otherwise)] * 2:
        assert steps_waited(clock, engine, *ours) == steps
        engine.stepped(STEP)


def test_an_earlier_stage_goes_first_only_before_one_that_is_well_ahead(clock, engines):
    first, _, later = engines
    steps_waited(clock, first, AHEAD)
    assert steps_waited(clock, later, AHEAD) == 0
    steps_waited(clock, first, STARTING)
    assert steps_waited(clock, later, PRESSING) == 0
    assert steps_waited(clock, later, AHEAD) == 3


def test_nobody_waits_for_its_own_process_or_for_one_that_rests_or_has_died(clock, engines):
    first, beside, later = engines
    steps_waited(clock, first, PRESSING)
    assert steps_waited(clock, beside, AHEAD) == 0
    first.rest()
    beside.rest()
    assert steps_waited(clock, later, AHEAD) == 0
    steps_waited(clock, first, DRY)
    clock.sleep(1)
    later.stepped(STEP)
    assert steps_waited(clock, later, AHEAD) == 0


def test_news_ends_a_wait_so_that_the_step_is_chosen_again(clock, engines):
    first, _, later = engines
    steps_waited(clock, later, PRESSING)
    assert first.give_way(step(clock, AHEAD), lambda: True) and clock.now < 100 + STEP / 10
    assert not first.give_way(step(clock, STARTING, AHEAD), lambda: False)


async def three_steps_of_a_stepper():
    with closing(Stepper(lambda jobs: jobs, lambda job, _: (job.pop(), not job))) as stepper:
        return [each async for each in stepper([1, 2, 3])]


async def three_steps_of_the_torch_engine():
    with closing(TorchEngine(tiny.causal_model())) as engine, closing(engine.session()) as session:
        return [each async for each in session.generate([3, 4], Sampling(3))]


@pytest.mark.parametrize("run", [three_steps_of_a_stepper, three_steps_of_the_torch_engine])
@pytest.mark.parametrize(("theirs", "waits"), [(PRESSING, True), (AHEAD, False)])
def test_the_kits_engines_give_way(clock, engines, run, theirs, waits):
    """They are made in the second stage's process."""
    steps_waited(clock, engines[0], theirs)
    assert len(asyncio.run(run())) == 3
    assert (clock.now > 100) == waits
