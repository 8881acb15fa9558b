"""Workers and coordinators of the release, each with neighbours of the checkout's."""

import contextlib
import hashlib
import os
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from grpc import StatusCode

from caps import MIB, capped
from meshes import (
    Talk,
    background,
    events,
    eventually,
    failure,
    free_address,
    metric,
    serving,
    texts,
    wait_until_idle,
    write_pipeline,
)
from released import released_env, released_source
from stagemesh import Audio, Chunk

pytestmark = pytest.mark.slow

_EDGES = ["a b", {"from": "b", "to": "c", "send": "stages:relay"}]


@pytest.fixture(
    scope="module",
    params=[(old, host) for old in ("coordinator b", "a c") for host in ("one host", "apart")],
    ids=lambda each: f"released {each[0]}, {each[1]}",
)
def mixed(request, tmp_path_factory):
    """The ring of the coordinator, a, b and c, in which every link joins two versions."""
    released, host = request.param[0].split(), request.param[1]
    folder = tmp_path_factory.mktemp("mixed")
    # The release's puppet runs under both, as a user's code has to.
    (folder / "stages.py").symlink_to(released_source() / "tests/stages.py")
    stages = {name: {"address": free_address()} for name in "abc"}
    stages["c"]["output"] = "text"
    path = write_pipeline(folder, stages, _EDGES)

    def env(name):
        variables = released_env() if name in released else dict(os.environ)
        return variables | {"STAGEMESH_SAME_HOST": str(int(host == "one host"))}

    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                background("stage", path, name, "--listen", stage["address"], env=env(name))
            )
            for name, stage in stages.items()
        }
        running = serving(path, command="coordinator", env=env("coordinator"))
        processes["coordinator"], client = stack.enter_context(running)
        for name, process in processes.items():
            search = psutil.Process(process.pid).environ().get("PYTHONPATH", "")
            assert (str(released_source()) in search) == (name in released)
        yield SimpleNamespace(client=client, processes=processes, shares=host == "one host")


@pytest.fixture
def client(mixed):
    with contextlib.ExitStack() as caps:
        for process in mixed.processes.values():
            caps.enter_context(capped(process.pid, 600))
        yield mixed.client
        wait_until_idle(mixed.client)


def test_tokens_come_whole_and_in_order_with_every_report(client):
    stream = client.generate("", params={"a": {"do": "count", "n": 3000, "size": 1000}})
    assert [chunk.token_ids[0] for chunk in stream] == list(range(3000))
    assert [each.stage for each in stream.summary.stages] == ["a", "b", "c"]


def test_large_chunks_go_by_shared_memory_or_in_fragments(mixed, client):
    random = np.random.default_rng(0)
    tensor, audio = random.integers(256, size=6 * MIB, dtype=np.uint8), random.bytes(3 * MIB)
    first, second = client.generate([Chunk(data={"x": tensor}), Chunk(audio=Audio(file=audio))])
    assert np.array_equal(first.data["x"], tensor) and second.audio.file == audio
    for stage in "ab":
        shared = metric(client, "stagemesh_edge_bytes_total", stage=stage, transport="shm")
        assert (shared >= tensor.nbytes) == mixed.shares
        assert metric(client, "stagemesh_edge_bytes_total", stage=stage, transport="fragments")
    # Blocks are released and used again.
    params = {"a": {"do": "ones", "size": MIB, "n": 40}, "c": {"do": "digest"}}
    digests = [hashlib.sha256(bytes([number]) * MIB).hexdigest() for number in range(40)]
    assert texts(client.generate("", params=params)) == digests


def test_a_cancel_reaches_every_stage(client, tmp_path):
    params = {name: {"log": str(tmp_path / name)} for name in "abc"}
    params["a"] |= {"do": "count", "pause": 0.01}
    with client.generate("", params=params) as stream:
        next(stream)
    eventually(lambda: all(events(tmp_path / name)[-1] == "cancelled" for name in "abc"))


@pytest.mark.parametrize("stage", "abc")
def test_a_failure_keeps_its_status(client, stage):
    error = failure(client.generate("x", params={stage: {"do": "fail", "how": "chosen"}}))
    assert (error.code, error.stage) == (StatusCode.OUT_OF_RANGE, stage)


def test_an_interruption_ends_the_turn_and_the_conversation_goes_on(client):
    talk = Talk()
    params = {"a": {"do": "ramble", "size": 400_000, "pause": 0}}
    stream = client.generate(talk, params=params, timeout=60)
    talk.say(Chunk(text="forever", segment_end=True))
    assert next(stream).text.startswith("x")
    stream.interrupt()
    talk.say(Chunk(text="hello", segment_end=True))
    talk.end()
    rest = [(chunk.turn, chunk.text, chunk.finish_reason) for chunk in stream]
    assert rest[:2] == [(0, "", "interrupted"), (1, "hello", "")]
