"""A diamond: pruning, joins, turns and `to`."""

import pytest
from grpc import StatusCode

from meshes import Talk, events, eventually, failure, mesh_fixture
from stagemesh import Chunk

running, mesh = mesh_fixture(
    {
        "fork": {"output": "data"},
        "left": {"output": "audio"},
        "right": {},
        "join": {"output": "text"},
    },
    ["fork left", "fork right", "right join", "left join"],
    limits={"max_buffer_mb": 16},
)


def sources(stream):
    return sorted(chunk.source for chunk in stream)


def test_all_outputs_by_default(mesh):
    assert sources(mesh.generate("x")) == ["fork", "join", "join", "left"]


@pytest.mark.parametrize("output", ["left", "audio"])
def test_only_the_needed_stages_run(mesh, tmp_path, output):
    params = {name: {"log": str(tmp_path / "log")} for name in ("right", "join")}
    stream = mesh.generate("x", outputs=[output], params=params)
    assert sources(stream) == ["left"] and events(tmp_path / "log") == []
    assert [stage.stage for stage in stream.summary.stages] == ["fork", "left"]


def test_a_stage_knows_its_targets(mesh):
    for outputs, targets in [
        (["fork", "left"], ["client", "left"]),
        (None, ["client", "left", "right"]),
    ]:
        stream = mesh.generate("", outputs=outputs, params={"fork": {"do": "introspect"}})
        assert [c.data["targets"] for c in stream if c.source == "fork"] == [targets]


def test_entry_skips_what_comes_before(mesh):
    assert sources(mesh.generate("x", entry="right")) == ["join"]
    assert (
        "does not come after"
        in failure(mesh.generate("x", entry="right", outputs=["left"])).message
    )


def test_gather_is_in_the_order_of_the_edges(mesh):
    params = {
        "right": {"do": "sleep", "seconds": 0.2},
        "left": {"do": "shout"},
        "join": {"do": "gathered"},
    }
    [chunk] = mesh.generate(["a", "b"], outputs=["join"], params=params)
    assert chunk.data["inputs"] == [["right", ["a", "b"]], ["left", ["A", "B"]]]


def test_to_narrows_delivery_but_turns_still_close_everywhere(mesh):
    params = {"fork": {"do": "narrowed", "to": ["right"]}}
    chunks = list(mesh.generate(Chunk(text="x", segment_end=True), params=params))
    assert [chunk.source for chunk in chunks if chunk.text] == ["join"]
    assert sources(chunk for chunk in chunks if chunk.segment_end) == ["fork", "join", "left"]


def test_a_turn_closes_when_every_source_has_closed_it(mesh):
    turns = [Chunk(text=text, segment_end=True) for text in "ab"]
    params = {"right": {"do": "sleep", "seconds": 0.3}}
    got = [
        (c.text, c.turn, c.segment_end)
        for c in mesh.generate(turns, outputs=["join"], params=params)
    ]
    assert got == [("a", 0, False), ("a", 0, True), ("b", 1, False), ("b", 1, True)]


def test_a_source_that_ends_no_longer_holds_turns_open(mesh):
    talk = Talk()
    stream = mesh.generate(
        talk, outputs=["join"], params={"right": {"do": "block", "seconds": 0.3}}
    )
    talk.say(Chunk(text="a", segment_end=True))
    turn = [next(stream)]
    while not turn[-1].segment_end:
        turn.append(next(stream))
    assert sorted(chunk.text for chunk in turn if chunk.text) == ["a", "done"]
    talk.say(Chunk(text="b", segment_end=True))
    assert next(stream) == Chunk(text="b", turn=1, segment_end=True, source="join")
    talk.end()
    assert list(stream) == []


def reading_one_branch_first(mesh, n):
    params = {
        "fork": {"do": "count", "n": n, "size": 10_000},
        "join": {"do": "one_by_one", "order": ["left", "right"]},
    }
    return mesh.generate("", outputs=["join"], params=params, timeout=60)


def test_reading_one_branch_of_a_diamond_first_does_not_deadlock(mesh):
    data = [chunk.data for chunk in reading_one_branch_first(mesh, 1000)]
    assert data == [{"left": 10**7}, {"right": 10**7}]


def test_the_unread_branch_is_buffered_only_up_to_the_limit(mesh):
    error = failure(reading_one_branch_first(mesh, 3000))
    assert (error.code, error.stage) == (StatusCode.RESOURCE_EXHAUSTED, "join")
    assert "max_buffer_mb" in error.message


def test_a_fork_goes_on_for_the_branch_that_still_listens(mesh):
    params = {"fork": {"do": "count", "n": 2000, "size": 1000}, "join": {"do": "first_only"}}
    stream = mesh.generate("", outputs=["left", "join"], params=params)
    assert sources(stream) == ["join"] + ["left"] * 2000
    assert len(stream.summary.stages) == 4


def test_a_failed_branch_stops_the_other(mesh, tmp_path):
    talk, log = Talk(), tmp_path / "log"
    params = {
        "right": {"do": "sleep", "log": str(log)},
        "left": {"do": "digest"},
    }
    stream = mesh.generate(talk, params=params)
    talk.say(Chunk(data={"x": b""}))
    eventually(lambda: events(log))
    talk.say("no data")
    assert failure(stream).stage == "left"
    eventually(lambda: events(log)[-1] == "cancelled")
    talk.end()
