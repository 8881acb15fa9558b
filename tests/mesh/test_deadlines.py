"""The listener's deadline flows upstream and orders the work there, through real processes."""

import contextlib
import math

import pytest

from deadline_stages import EDGES, STAGES
from meshes import Talk, eventually, mesh_fixture
from stagemesh import Chunk

running, mesh = mesh_fixture(STAGES, EDGES)
WRITERS = ("first", "second")


class Caller:
    def __init__(self, talk, stream):
        self.say, self.stream = talk.say, stream

    def read(self, source, key):
        return next(c.data for c in self.stream if c.source == source and key in c.data)

    def views(self):
        """What each of the stages before the voice knows now."""
        self.say(Chunk(data={"ask": True}))
        seen = {}
        while len(seen) < len(WRITERS):
            if "slack" in (chunk := next(self.stream)).data:
                seen[chunk.source] = chunk.data
        return list(seen.values())

    def wait_for_slack(self, least, most):
        eventually(lambda: all(least <= each["slack"] <= most for each in self.views()))

    def hear(self, seconds):
        self.say(f"{seconds}.\n")
        self.wait_for_slack(seconds - 100, seconds)


@pytest.fixture
def caller(mesh):
    with contextlib.ExitStack() as stack:

        def start(**options):
            talk = Talk()
            stream = stack.enter_context(mesh.generate(talk, timeout=60, **options))
            stack.callback(talk.end)
            return Caller(talk, stream)

        yield start


@pytest.mark.parametrize("outputs", [(), ("text", "audio"), (*WRITERS, "say")], ids=str)
def test_it_reaches_every_stage_upstream_across_transforms_and_grows(caller, outputs):
    one, other = caller(outputs=outputs), caller(outputs=outputs)
    assert [(each["slack"], each["heard"]) for each in one.views()] == [(math.inf, True)] * 2
    one.hear(600)
    one.say("300.\n")
    one.wait_for_slack(800, 900)
    assert [each["slack"] for each in other.views()] == [math.inf] * 2


@pytest.mark.parametrize("how", ["ended", "interrupted"])
def test_a_new_turn_has_none_until_its_own_first_sound(caller, how):
    one = caller()
    one.hear(600)
    one.say(Chunk(data={"linger": how == "interrupted"}, segment_end=True))
    if how == "interrupted":
        eventually(one.stream.interrupt)
    one.wait_for_slack(math.inf, math.inf)
    one.hear(200)


def test_a_request_for_text_has_none(caller):
    one = caller(outputs=["text"])
    one.say("600.\n")
    assert next(chunk for chunk in one.stream if chunk.source == "second").text == "600.\n"
    assert [(each["slack"], each["heard"]) for each in one.views()] == [(math.inf, False)] * 2


@pytest.mark.parametrize("engine", ["batcher", "stepper"])
def test_the_first_stage_serves_the_nearly_dry_before_those_ahead(caller, engine):
    callers = {"low": caller(priority="low")}
    for seconds in (900, 300, 600):
        callers[seconds] = caller()
        callers[seconds].hear(seconds)
    callers |= {"text": caller(outputs=["text"]), "new": caller(), "dry": caller()}
    callers["dry"].say("1.\n")
    callers["dry"].wait_for_slack(-100, 0.4)
    holder = caller()
    holder.say(Chunk(data={"work": engine, "until": len(callers)}))
    callers["low"].say(Chunk(data={"wait_for_hold": True}))
    assert callers["low"].read("first", "held")["held"]
    for each in callers.values():
        each.say(Chunk(data={"work": engine}))
    order = sorted(callers, key=lambda name: callers[name].read("first", "number")["number"])
    assert order == ["dry", "new", "text", 300, 600, 900, "low"]
