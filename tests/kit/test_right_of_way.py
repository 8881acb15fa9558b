"""Engines on one GPU, on a fake clock that only their waiting moves."""

import math
import os
from types import SimpleNamespace

import pytest

from stagemesh import right_of_way
from stagemesh.right_of_way import RightOfWay, Seat, new_board

STEP = 0.01
PRESSING, AHEAD = 0.2, 3.0


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(right_of_way, "time", clock)
    return clock


@pytest.fixture
def engines(monkeypatch):
    """Two in the process of the first stage, and one in that of the second."""
    board, made = new_board(2), []
    for index, count in enumerate((2, 1)):
        monkeypatch.setattr(right_of_way, "_seat", Seat.on(board, index, depth=index))
        made += [RightOfWay() for _ in range(count)]
    os.close(board)
    for each in made:
        each.stepped(STEP)
    return made


def steps_waited(clock, engine, slack, feeds=False):
    began = clock.now
    while engine.give_way(slack, lambda: False, feeds):
        pass
    return round((clock.now - began) / STEP)


@pytest.mark.parametrize(
    ("ours", "theirs", "feeds", "steps"),
    [
        (AHEAD, PRESSING, False, 3),
        (math.inf, PRESSING, False, 3),
        (0.4, PRESSING, True, 0),
        (PRESSING, AHEAD, True, 0),
        (AHEAD, AHEAD, False, 0),
        (AHEAD, AHEAD, True, 1),
        (math.inf, math.inf, True, 1),
        (AHEAD, 2 * AHEAD, True, 0),
    ],
)
def test_how_long_an_engine_waits_for_a_later_stage(clock, engines, ours, theirs, feeds, steps):
    first, _, later = engines
    assert steps_waited(clock, later, theirs) == 0
    for _ in range(2):
        assert steps_waited(clock, first, ours, feeds) == steps
        first.stepped(STEP)


def test_an_earlier_stage_goes_first_only_when_it_is_pressing(clock, engines):
    first, _, later = engines
    steps_waited(clock, first, AHEAD)
    assert steps_waited(clock, later, AHEAD, feeds=True) == 0
    steps_waited(clock, first, PRESSING)
    assert steps_waited(clock, later, AHEAD) == 3


def test_nobody_waits_for_its_own_process_or_for_one_that_rests_or_has_died(clock, engines):
    first, beside, later = engines
    steps_waited(clock, first, PRESSING)
    assert steps_waited(clock, beside, AHEAD) == 0
    first.rest()
    assert steps_waited(clock, later, AHEAD) == 0
    steps_waited(clock, first, PRESSING)
    clock.sleep(1)
    later.stepped(STEP)
    assert steps_waited(clock, later, AHEAD) == 0


def test_news_ends_a_wait_so_that_the_step_is_chosen_again(clock, engines):
    first, _, later = engines
    steps_waited(clock, later, PRESSING)
    assert first.give_way(AHEAD, lambda: True) and clock.now < 100 + STEP / 10
    assert not first.give_way(PRESSING, lambda: False)
