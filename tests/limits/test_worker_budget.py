"""What a worker holds for a request is counted, has a deadline, and is freed when that ends."""

import asyncio
import contextlib

import grpc
import pytest
from grpc import StatusCode

import stagemesh
from caps import capped, resident_mib
from meshes import Talk, eventually, failure, metric, replicas, texts
from stagemesh import Chunk
from stagemesh.limits import KIB, MIB
from stagemesh.v1 import chunk_pb2
from stagemesh.v1.stage_pb2 import CallRequest
from stagemesh.v1.stage_pb2_grpc import StageServiceStub
from stagemesh.wire import codec
from stagemesh.wire.flow import parcel
from stagemesh.wire.values import Encoder
from stagemesh_services.worker.inbox import Inbox
from unruly import write_unruly

HOLDING = {"uses": "unruly:holding", "output": "text"}
LIMITS = {"max_held_mb": 48, "max_buffer_mb": 40, "stall_timeout": 3}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """`whole` gets nothing until all of it has come, from the client and from `eager`."""
    edges = [
        "input eager",
        *({"from": n, "to": "whole", "stream": False} for n in ("input", "eager")),
    ]
    stages = {"eager": HOLDING, "whole": HOLDING}
    path = write_unruly(tmp_path_factory.mktemp("budget"), stages, edges, limits=LIMITS)
    with stagemesh.launch(path) as client:
        yield client


@pytest.fixture
def mesh(running):
    workers = replicas(running)
    with capped(workers[0].pid, 300), capped(workers[1].pid, 300):
        yield running
    eventually(lambda: not held(running, "eager") and not held(running, "whole"))
    eventually(lambda: not any(replica.active_requests for replica in replicas(running)))


def held(mesh, stage):
    return metric(mesh, "stagemesh_held_bytes", replicas(mesh, stage)[0].http_address) / MIB


def test_requests_leave_no_lanes_for_the_garbage_collector(mesh):
    def lanes():
        stream = mesh.generate("", outputs=["eager"], params={"eager": {"how": "lanes"}})
        return int(texts(stream)[0])

    before = lanes()
    for _ in range(20):
        assert texts(mesh.generate("abc", outputs=["eager"])) == ["3"]
    assert lanes() <= before


def upload(mesh, mib):
    talk = Talk()
    stream = mesh.generate(talk, outputs=["whole"], timeout=60)
    for _ in range(mib):
        talk.say("x" * MIB)
    return talk, stream


@contextlib.contextmanager
def direct_call(mesh, inputs, **params):
    request = CallRequest(inputs=inputs)
    for name, value in params.items():
        Encoder().value(value, request.params[name])
    options = [("grpc.http2.bdp_probe", 0)]  # Or gRPC would read on, though its caller does not.
    with grpc.insecure_channel(replicas(mesh, "eager")[0].address, options) as channel:
        yield StageServiceStub(channel).Call(request, timeout=60)


def test_the_request_that_holds_the_most_pays_when_the_worker_is_full(mesh):
    _, large = upload(mesh, 35)
    eventually(lambda: held(mesh, "whole") >= 35)
    talk, modest = upload(mesh, 20)
    error = failure(large)
    assert (error.code, error.stage) == (StatusCode.RESOURCE_EXHAUSTED, "whole")
    assert "max_held_mb" in error.message
    talk.end()
    assert texts(modest).count(str(MIB)) == 20


def test_a_chunk_counts_while_its_fragments_come(mesh):
    params = {"eager": {"how": "shout", "n": 1, "size": 60 * MIB}}
    error = failure(mesh.generate("", outputs=["whole"], params=params, timeout=60))
    assert error.stage == "whole" and "max_held_mb" in error.message


def test_what_interruptions_say_was_heard_counts_and_has_a_limit(mesh):
    talk = Talk()
    stream = mesh.generate(talk, outputs=["eager"], timeout=60)

    def interrupt(turns):
        for _ in range(turns):
            talk.say(Chunk(text="hello", segment_end=True))
            next(stream)
            stream.interrupt("x" * (MIB - KIB))

    interrupt(10)
    eventually(lambda: held(mesh, "eager") > 9)
    with pytest.raises(stagemesh.MeshError, match=r"`heard`.*max_buffer_mb"):
        interrupt(60)


def test_cancelled_input_is_freed_without_the_collector(mesh):
    list(mesh.generate("", outputs=["whole"]))  # Its stage turns the collector off.
    pid, sizes = replicas(mesh, "whole")[0].pid, []
    for _ in range(6):
        _, stream = upload(mesh, 30)
        eventually(lambda: held(mesh, "whole") >= 30)
        stream.cancel()
        eventually(lambda: not held(mesh, "whole"))
        sizes.append(resident_mib(pid))
    assert sizes[-1] - sizes[0] < 60


def test_input_that_was_dropped_never_looks_whole(mesh, tmp_path):
    path = tmp_path / "saw"
    params = {"eager": {"how": "reads_on", "path": str(path)}}
    stream = mesh.generate("x" * MIB, outputs=["eager"], params=params)
    eventually(lambda: held(mesh, "eager") and path.exists())
    stream.cancel()
    assert eventually(path.read_text) == "cancelled again"


def test_nor_does_it_to_a_task_that_outlives_its_stage(mesh, tmp_path):
    path, talk = tmp_path / "saw", Talk()
    params = {"eager": {"how": "reads_aside", "path": str(path)}}
    stream = mesh.generate(talk, outputs=["eager"], params=params)
    talk.say("half")
    next(stream)
    stream.cancel()
    assert eventually(path.read_text) == "cancelled"


@pytest.mark.slow
def test_a_direct_call_that_stalls_or_is_never_read_counts_and_ends(mesh):
    with (
        direct_call(mesh, [chunk_pb2.Chunk(text="x" * 4 * MIB)], how="idle") as stalled,
        direct_call(mesh, [chunk_pb2.Chunk()], how="shout", n=100, size=20 * MIB) as unread,
    ):
        eventually(lambda: held(mesh, "eager") > 23)
        # A call whose status cannot leave yet is charged half a MiB.
        eventually(lambda: held(mesh, "eager") < 2)
        for call, cause in [(stalled, "made no progress"), (unread, "read nothing")]:
            with pytest.raises(grpc.RpcError, match=cause):
                list(call)
            assert call.code() is StatusCode.DEADLINE_EXCEEDED


def test_a_direct_calls_replies_cannot_fill_the_worker(mesh):
    shout = {"how": "shout", "n": 1, "size": 60 * MIB}
    with direct_call(mesh, [chunk_pb2.Chunk()], **shout) as call:
        with pytest.raises(grpc.RpcError, match="max_held_mb"):
            list(call)
        assert call.code() is StatusCode.RESOURCE_EXHAUSTED


def test_a_backlog_of_tiny_chunks_is_read_with_turns_for_others(mesh):
    with direct_call(mesh, [chunk_pb2.Chunk()] * 20_000, how="count") as call:
        [answer] = [codec.load(c.SerializeToString()) for each in call for c in each.chunks]
    assert answer.data["chunks"] == 20_000 and answer.data["turns"] > 2


def test_large_params_reach_the_stage(mesh):
    params = {"eager": {"how": "shout", "n": 1, "size": 2, "bulk": [0] * 50_000}}
    assert texts(mesh.generate("", outputs=["eager"], params=params)) == ["xx"]


def test_a_long_interrupted_turn_is_skipped_with_turns_for_others():
    def sent(**fields):
        return parcel(codec.encode(Chunk(**fields)).SerializeToString())

    async def main():
        counted = []
        inbox = Inbox(as_torch=False, max_buffer_mb=64, count_held=counted.append)
        lane = inbox.add_lane("input")
        lane.put([sent(messages=[{"role": "user", "content": "kept"}])] + [sent(text="a")] * 5000)
        lane.put([sent(segment_end=True), sent(text="next")])
        lane.end()
        inbox.skip_to(1)
        assert len(lane.queue) > 4000 and sum(counted) > 500 * KIB
        chunks = [chunk async for chunk in inbox]
        assert not sum(counted)
        return chunks

    kept, following = asyncio.run(main())
    assert (kept.messages[0]["content"], kept.turn, following.text) == ("kept", 1, "next")
