"""A chain of three stages: streaming, tensors, flow control, and every way to end."""

import asyncio
import hashlib
import time
from collections import Counter
from functools import partial

import grpc
import numpy as np
import pytest
from google.protobuf import json_format
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from meshes import (
    Talk,
    events,
    eventually,
    failure,
    mesh_fixture,
    metric,
    replicas,
    wait_until_idle,
)
from stagemesh import AsyncClient, Audio, Chunk, MeshError
from stagemesh.limits import MAX_NESTING, MIB
from stagemesh.v1 import chunk_pb2, mesh_pb2, mesh_pb2_grpc, stage_pb2, stage_pb2_grpc
from stagemesh.wire.memory.pool import POOL_BYTES

running, mesh = mesh_fixture(
    {"a": {}, "b": {}, "c": {"output": "text"}}, ["a b", "b c"], limits={"max_requests": 80}
)


@pytest.fixture
def stub(mesh):
    """A client with gRPC's defaults, as one in another language has."""
    with grpc.insecure_channel(mesh.address) as channel:
        yield mesh_pb2_grpc.MeshServiceStub(channel)


def edge_bytes(mesh, stage, transport):
    return metric(mesh, "stagemesh_edge_bytes_total", stage=stage, transport=transport)


def test_a_request_crosses_every_stage(mesh):
    stream = mesh.generate("hello", params={"b": {"do": "shout", "suffix": "!"}})
    assert list(stream) == [Chunk(text="HELLO!", source="c")]
    assert [(s.stage, s.chunks) for s in stream.summary.stages] == [("a", 1), ("b", 1), ("c", 1)]


def test_concurrent_streams_are_whole_and_in_order(mesh):
    async def one(client, n):
        stream = client.generate("", params={"a": {"do": "count", "n": n}})
        return [chunk.token_ids[0] async for chunk in stream] == list(range(n))

    async def main():
        async with AsyncClient(mesh.address) as client:
            return await asyncio.gather(*(one(client, n) for n in [20_000, *range(63)]))

    assert asyncio.run(main()) == [True] * 64


def test_params_arrive_exactly(mesh):
    deep = 1
    for _ in range(MAX_NESTING - 1):  # The echo adds a level.
        deep = {"k": deep}
    params = {"do": "introspect", "big": 2**63 - 1, "deep": deep, "none": None, "zero": 0}
    [chunk] = mesh.generate("", params={"c": params}, request_id="mine")
    assert chunk.data["id"] == "mine" and not chunk.data["torch"]
    assert chunk.data["params"]["big"] == 2**63 - 1 and chunk.data["params"] == params


def test_a_large_tensor_goes_by_shared_memory_and_in_fragments(mesh):
    tensor = np.random.default_rng(0).integers(256, size=20 * MIB, dtype=np.uint8)
    before = [edge_bytes(mesh, *edge) for edge in (("a", "shm"), ("c", "fragments"))]
    chunks = list(mesh.generate(["x", Chunk(data={"x": tensor}), "y"]))
    assert [chunk.text for chunk in chunks] == ["x", "", "y"]
    assert np.array_equal(chunks[1].data["x"], tensor)
    assert edge_bytes(mesh, "a", "shm") - before[0] == tensor.nbytes
    assert edge_bytes(mesh, "c", "fragments") - before[1] >= tensor.nbytes


def test_large_bytes_cross_in_fragments(mesh):
    audio = Audio(file=np.random.default_rng(0).bytes(6 * MIB))
    assert [chunk.audio for chunk in mesh.generate(Chunk(audio=audio))] == [audio]


def test_the_pool_is_reused(mesh):
    size, n = 16 * MIB, 2 * POOL_BYTES // (16 * MIB)
    before = edge_bytes(mesh, "a", "shm")
    params = {"a": {"do": "ones", "size": size, "n": n}, "b": {"do": "digest"}}
    digests = [chunk.text for chunk in mesh.generate("", params=params)]
    assert digests == [hashlib.sha256(bytes([i]) * size).hexdigest() for i in range(n)]
    assert edge_bytes(mesh, "a", "shm") - before == size * n


def test_held_tensors_are_never_overwritten_and_a_full_pool_falls_back(mesh):
    n, before = POOL_BYTES // (64 * MIB) + 1, edge_bytes(mesh, "a", "fragments")
    params = {"a": {"do": "ones", "size": 64 * MIB, "n": n}, "b": {"do": "hoard"}}
    [chunk] = mesh.generate("", params=params)
    assert chunk.data["ranges"] == [[i, i] for i in range(n)]
    assert edge_bytes(mesh, "a", "fragments") - before >= 64 * MIB


def test_cancelled_requests_give_their_blocks_back(mesh):
    params = {"a": {"do": "ones", "size": 100 * MIB, "n": 9}, "b": {"do": "digest"}}
    for _ in range(6):
        with mesh.generate("", params=params) as stream:
            next(stream)
    eventually(lambda: not any(replica.active_requests for replica in replicas(mesh)))

    def finds_the_pool_empty():
        before = edge_bytes(mesh, "a", "shm")
        list(mesh.generate("", params={**params, "a": {"do": "ones", "size": 450 * MIB}}))
        return edge_bytes(mesh, "a", "shm") - before == 450 * MIB

    eventually(finds_the_pool_empty)  # Word of the last block may still be on its way.


@pytest.mark.parametrize("slow", ["client", "stage"])
def test_a_slow_consumer_pauses_only_its_own_producer(mesh, tmp_path, slow):
    log = tmp_path / "log"
    params = {"a": {"do": "count", "size": 1000, "log": str(log)}}
    if slow == "stage":
        params["c"] = {"do": "sleep"}

    def is_paused():
        before = events(log)
        time.sleep(0.5)
        return before and before == events(log)

    with mesh.generate("", params=params) as stream:
        eventually(is_paused)
        paused_at = int(events(log)[-1])
        assert paused_at < 30_000  # 30 MB
        assert [chunk.text for chunk in mesh.generate("other")] == ["other"]
        if slow == "client":
            assert all(next(stream).token_ids == [n] for n in range(paused_at + 5000))
    eventually(lambda: events(log)[-1] == "cancelled")


def outcomes(mesh):
    count = partial(metric, mesh, "stagemesh_stage_requests_total", stage="b")
    return Counter({each: count(outcome=each) for each in ("cancelled", "deadline")})


def end_a_request(mesh, folder, how):
    """Sees that every stage stops, and returns the outcome under which it was counted."""
    params = {name: {"log": str(folder / name)} for name in "abc"}
    params["a"] |= {"do": "count", "pause": 0.01}
    before = outcomes(mesh)
    stream = mesh.generate("", params=params, timeout=2 if how == "deadline" else None)
    next(stream)
    if how == "cancel":
        stream.cancel()
        list(stream)
    elif how == "by id":
        assert mesh.cancel(stream.request_id)
        assert failure(stream).code is StatusCode.CANCELLED
        eventually(lambda: not mesh.cancel(stream.request_id))
    elif how == "deadline":
        assert failure(stream).code is StatusCode.DEADLINE_EXCEEDED
    else:
        stream = None
    for name in "abc":
        eventually(lambda name=name: events(folder / name)[-1] == "cancelled")
    [(outcome, count)] = eventually(lambda: outcomes(mesh) - before).items()
    assert count == 1
    return outcome


@pytest.mark.parametrize("how", ["cancel", "by id", "deadline", "dropped"])
def test_ending_a_request_stops_every_stage(mesh, tmp_path_factory, how):
    # A deadline counts as a cancel if a busy machine reads its request over 50 ms late.
    wanted, tries = ("deadline", 5) if how == "deadline" else ("cancelled", 1)
    folders = (tmp_path_factory.mktemp("log") for _ in range(tries))
    assert wanted in (end_a_request(mesh, folder, how) for folder in folders)


def test_a_cancel_that_overtakes_its_request(mesh, tmp_path):
    # While the first stage blocks, the last hears of the cancel before it hears of the request.
    params = {"a": {"do": "block", "seconds": 1}, "c": {"log": str(tmp_path / "c"), "do": "sleep"}}
    blocker = mesh.generate("", params={"a": params["a"]})
    time.sleep(0.2)
    stream = mesh.generate("", params={"c": params["c"]})
    eventually(lambda: mesh.cancel(stream.request_id))
    list(blocker)
    list(mesh.generate("after"))
    wait_until_idle(mesh)
    assert events(tmp_path / "c") in ([], ["start", "cancelled"])


def test_a_consumer_that_finishes_early_stops_its_producers(mesh, tmp_path):
    params = {"a": {"do": "count", "log": str(tmp_path / "a")}, "c": {"do": "first_only"}}
    stream = mesh.generate("", params=params)
    assert [chunk.token_ids for chunk in stream] == [[0]]
    assert events(tmp_path / "a")[-1] == "cancelled"
    assert [stage.stage for stage in stream.summary.stages] == ["a", "b", "c"]


def test_a_request_can_end_while_its_client_is_still_sending(mesh):
    talk = Talk()
    talk.say("one")
    assert [c.text for c in mesh.generate(talk, params={"a": {"do": "first_only"}})] == ["one"]
    talk.end()


def test_a_stage_that_is_given_nothing_ends_empty(mesh, tmp_path):
    params = {"a": {"do": "count", "n": 0}, "b": {"do": "count", "log": str(tmp_path / "b")}}
    assert list(mesh.generate("", params=params)) == [] and events(tmp_path / "b") == []


@pytest.mark.parametrize(
    ("params", "code", "words"),
    [
        ({"do": "fail", "how": "bug"}, "INTERNAL", "ValueError: boom"),
        ({"do": "fail", "how": "chosen"}, "OUT_OF_RANGE", "too far"),
        ({"do": "fail", "how": "long"}, "INTERNAL", "ValueError: é"),
        ({"do": "fail", "how": "exit"}, "INTERNAL", "SystemExit"),
        ({"do": "fail", "how": "cancelled"}, "INTERNAL", "CancelledError"),
        ({"do": "yield_junk", "what": "string"}, "INTERNAL", "yields stagemesh.Chunk, not str"),
        ({"do": "yield_junk", "what": "set"}, "INTERNAL", "Chunk.data"),
        ({"do": "yield_junk", "what": "to"}, "INTERNAL", "nobody"),
    ],
)
def test_a_failure_names_its_stage_and_spares_other_requests(mesh, params, code, words):
    other = mesh.generate("", params={"a": {"do": "count", "n": 20, "pause": 0.005}})
    error = failure(mesh.generate("", params={"b": params}))
    assert (error.code.name, error.stage) == (code, "b")
    assert words in error.message and "Traceback" not in error.message
    assert len(list(other)) == 20


def test_output_before_a_failure_is_delivered(mesh):
    stream = mesh.generate("", params={"c": {"do": "fail", "how": "bug"}})
    assert next(stream).text == "before"
    assert failure(stream).stage == "c"


def test_admission_refuses_at_once_when_full(mesh):
    streams = [mesh.generate("", params={"a": {"do": "sleep"}}) for _ in range(80)]
    eventually(lambda: metric(mesh, "stagemesh_stage_requests_running", stage="a") == 80)
    error = failure(mesh.generate("one too many"))
    assert error.code is StatusCode.RESOURCE_EXHAUSTED and "max_requests" in error.message
    streams.pop().cancel()
    eventually(lambda: metric(mesh, "stagemesh_requests_in_flight") == 79)
    assert [chunk.text for chunk in mesh.generate("fits")] == ["fits"]
    for stream in streams:
        stream.cancel()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"outputs": ["d"]}, "unknown output 'd'"),
        ({"outputs": ["a"]}, "has no `output`"),
        ({"entry": "z"}, "unknown entry stage 'z'"),
        ({"params": {"z": {}}}, "unknown stage in params 'z'"),
        ({"request_id": "a\nb"}, "printable"),
    ],
)
def test_bad_requests(mesh, options, words):
    error = failure(mesh.generate("", **options))
    assert error.code is StatusCode.INVALID_ARGUMENT and words in error.message


def test_an_id_is_unique_among_running_requests(mesh):
    with mesh.generate("", params={"a": {"do": "count", "pause": 1}}, request_id="x") as first:
        next(first)
        assert failure(mesh.generate("", request_id="x")).code is StatusCode.ALREADY_EXISTS
        assert next(first).token_ids == [1]


def test_a_conversation_goes_turn_by_turn(mesh):
    talk = Talk()
    stream = mesh.generate(talk, params={"b": {"do": "shout"}})
    for turn, word in enumerate(["one", "two"]):
        talk.say(Chunk(text=word, segment_end=True))
        # `shout` knows nothing of turns, so the mesh closes them for it.
        assert next(stream) == Chunk(text=word.upper(), turn=turn, source="c")
        assert next(stream) == Chunk(segment_end=True, turn=turn, source="c")
    talk.end()
    assert list(stream) == []


def test_the_async_client_converses_cancels_and_fails(mesh):
    async def main():
        client, heard = AsyncClient(mesh.address), asyncio.Event()

        async def say():
            yield "one"
            await heard.wait()
            yield Chunk(embeds=np.ones((2048, 1024), np.float32))

        stream = client.generate(say())
        assert (await anext(stream)).text == "one"
        heard.set()
        assert [chunk.embeds.sum() async for chunk in stream] == [2048 * 1024]

        stream = client.generate("", params={"a": {"do": "sleep"}})
        asyncio.get_running_loop().call_later(0.1, stream.cancel)
        assert [chunk async for chunk in stream] == []

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(client.generate("", params={"a": {"do": "sleep"}})), 0.1)
        with pytest.raises(MeshError, match="OUT_OF_RANGE in stage 'a': too far"):
            await anext(
                client.generate(
                    iter("x"), params={"a": {"do": "fail", "how": "chosen"}, "b": {"do": "sleep"}}
                )
            )
        with pytest.raises(ZeroDivisionError):
            [chunk async for chunk in client.generate(str(1 / n) for n in (1, 0))]
        assert (await client.describe()).name == "test"
        await client.close()

    asyncio.run(main())


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_an_input_iterator_that_raises_fails_the_request(mesh, error):
    def inputs():
        yield "one"
        raise error

    with pytest.raises(error):
        list(mesh.generate(inputs()))


def test_an_async_input_that_is_cancelled_cancels_the_request(mesh):
    async def inputs():
        yield "one"
        raise asyncio.CancelledError

    async def main():
        async with AsyncClient(mesh.address) as client:
            return [chunk async for chunk in client.generate(inputs(), timeout=30)]

    with pytest.raises(MeshError, match="CANCELLED"):
        asyncio.run(main())


def test_a_plain_client_gets_id_chunks_and_summary(stub):
    request = json_format.Parse('{"inputs": [{"text": "hi"}]}', mesh_pb2.GenerateRequest())
    responses = list(stub.Generate(request))
    assert responses[0].request_id and len(responses[-1].summary.stages) == 3
    assert [(c.text, c.source) for r in responses for c in r.chunks] == [("hi", "c")]


def test_a_plain_client_gets_error_info(stub):
    bad = chunk_pb2.Tensor(dtype=chunk_pb2.D_TYPE_INT8, shape=[2**40], data=b"x")
    with pytest.raises(grpc.RpcError) as caught:
        list(stub.Generate(mesh_pb2.GenerateRequest(inputs=[chunk_pb2.Chunk(embeds=bad)])))
    assert caught.value.code() is StatusCode.INVALID_ARGUMENT
    details = dict(caught.value.trailing_metadata())["grpc-status-details-bin"]
    info = error_details_pb2.ErrorInfo()
    assert status_pb2.Status.FromString(details).details[0].Unpack(info)
    assert (info.domain, info.reason) == ("stagemesh", "INVALID_ARGUMENT")


def test_input_that_stops_inside_a_chunk_is_refused(stub):
    half = mesh_pb2.ConverseRequest(fragment=chunk_pb2.Fragment(total_size=10, data=b"12345"))
    with pytest.raises(grpc.RpcError, match="after 5 of its 10 bytes"):
        list(stub.Converse(iter([half])))


def test_a_stage_can_be_called_alone(mesh):
    request = stage_pb2.CallRequest(inputs=[chunk_pb2.Chunk(text="hi")])
    request.params["do"].string_value = "shout"
    with grpc.insecure_channel(replicas(mesh, "b")[0].address) as channel:
        responses = list(stage_pb2_grpc.StageServiceStub(channel).Call(request))
    assert [chunk.text for response in responses for chunk in response.chunks] == ["HI"]


def test_health_and_reflection(mesh):
    servers = {mesh.address: "MeshService", replicas(mesh)[0].address: "StageService"}
    for address, service in servers.items():
        with grpc.insecure_channel(address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health.SERVING
            services = ProtoReflectionDescriptorDatabase(channel).get_services()
            assert f"stagemesh.v1.{service}" in services


def test_metrics_follow_a_request(mesh):
    expected = [
        ("stagemesh_requests_total", {"code": "OK"}, 1),
        ("stagemesh_stage_requests_total", {"stage": "b", "outcome": "ok"}, 1),
        ("stagemesh_stage_requests_total", {"stage": "b", "outcome": "error"}, 1),
        ("stagemesh_stage_requests_total", {"stage": "a", "outcome": "aborted"}, 1),
        ("stagemesh_stage_tokens_total", {"stage": "c", "direction": "output"}, 5),
        ("stagemesh_stage_first_chunk_seconds_count", {"stage": "c"}, 1),
        ("stagemesh_stage_queue_seconds_count", {"stage": "c"}, 1),
        ("stagemesh_edge_bytes_total", {"stage": "b", "to": "c", "transport": "inline"}, 5 * 6),
    ]
    before = [metric(mesh, name, **labels) for name, labels, _ in expected]
    list(mesh.generate("", params={"a": {"do": "count", "n": 5}}))
    failure(mesh.generate("", params={"b": {"do": "yield_junk", "what": "set"}}))
    for (name, labels, more), old in zip(expected, before, strict=True):
        assert metric(mesh, name, **labels) == old + more, (name, labels)
