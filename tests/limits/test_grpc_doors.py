"""What a gRPC client can make the coordinator hold, and for how long."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from caps import MIB, capped, resident_mib
from meshes import Talk, events, eventually, metric, serving, texts, wait_until_idle, write_pipeline
from paths import SUPPORT
from stagemesh import Chunk
from stagemesh.limits import MAX_FIELDS
from stagemesh.v1 import chunk_pb2 as pb
from stagemesh.v1.mesh_pb2 import ConverseRequest, GenerateRequest, GenerateResponse
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub
from stagemesh.v1.stage_pb2 import Frame, Hello, LinkRequest
from stagemesh.v1.stage_pb2_grpc import StageServiceStub
from stagemesh.wire.values import Encoder

pytestmark = pytest.mark.slow

LIMITS = {"max_held_mb": 96, "client_timeout": 3, "stall_timeout": 3}
# Without it, gRPC reads ahead for a client by as much as the link could carry.
NO_READING_AHEAD = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    (folder / "limit_stages.py").symlink_to(SUPPORT / "limit_stages.py")
    stage = {"uses": "limit_stages:actor", "output": "data"}
    with serving(write_pipeline(folder, {"a": stage}, limits=LIMITS)) as (process, client):
        yield SimpleNamespace(pid=process.pid, client=client, address=client.address)


@pytest.fixture
def mesh(running):
    with (
        capped(running.pid, 300),
        grpc.insecure_channel(running.address, NO_READING_AHEAD) as running.channel,
    ):
        running.stub = MeshServiceStub(running.channel)
        yield running
    wait_until_idle(running.client)
    eventually(lambda: held(running) == 0)
    assert texts(running.client.generate("still here")) == ["still here"]


def held(mesh):
    """In MiB, less the little that asking takes."""
    return metric(mesh.client, "stagemesh_held_bytes") // MIB


def asking(kind, **params):
    request = kind(inputs=[{"text": "go"}])
    Encoder().fields(params, request.params["a"].fields)
    return request


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call)
    return caught.value.code(), caught.value.details()


@contextlib.contextmanager
def half_a_chunk(mesh, count, size=MIB):
    talk = Talk()
    for _ in range(count):
        talk.say(ConverseRequest(fragment={"total_size": 900 * MIB, "data": b"x" * size}))
    call = mesh.stub.Converse(iter(talk))
    try:
        yield call
    finally:
        call.cancel()
        talk.end()


def test_an_upload_that_is_cancelled_inside_a_chunk_is_freed(mesh):
    before = resident_mib(mesh.pid)
    for _ in range(8):  # Together they are over the cap.
        with half_a_chunk(mesh, 60):
            eventually(lambda: held(mesh) >= 60)
        eventually(lambda: held(mesh) == 0)
    eventually(lambda: resident_mib(mesh.pid) < before + 50)


def test_an_upload_that_stops_inside_a_chunk_has_a_deadline(mesh):
    with half_a_chunk(mesh, 2, size=100) as call:
        code, details = refusal(call)
    assert code is StatusCode.DEADLINE_EXCEEDED
    assert "a chunk in fragments stopped for 3 s" in details
    assert "limits.client_timeout" in details


def test_when_the_process_is_full_the_largest_holder_pays(mesh):
    x = np.arange(10 * MIB, dtype=np.uint8)
    with half_a_chunk(mesh, 90) as hog:
        eventually(lambda: held(mesh) >= 90)
        [echo] = mesh.client.generate(Chunk(data={"x": x}))
        code, details = refusal(hog)
    assert np.array_equal(echo.data["x"], x)
    assert code is StatusCode.RESOURCE_EXHAUSTED
    assert "96 MiB" in details
    assert "limits.max_held_mb" in details


def test_answers_that_nobody_reads_count_and_end_in_an_error(mesh):
    request = asking(GenerateRequest, do="ones", size=40 * MIB)
    calls = []
    for count in (1, 2):
        calls.append(mesh.stub.Generate(request))
        eventually(lambda least=39 * count: held(mesh) >= least)
    calls.append(mesh.stub.Generate(request))
    wait_until_idle(mesh.client)
    codes = {refusal(call)[0] for call in calls}
    assert codes <= {StatusCode.RESOURCE_EXHAUSTED, StatusCode.DEADLINE_EXCEEDED}


def test_refused_requests_leave_nothing_for_the_garbage_collector(mesh):
    bad = pb.Chunk(text="x" * 30 * MIB, to=["nobody"])
    for _ in range(8):
        assert refusal(mesh.stub.Generate(GenerateRequest(inputs=[bad])))[0].name.startswith("INV")
        converse = mesh.stub.Converse(iter([ConverseRequest(inputs=[bad])]))
        assert refusal(converse)[0] is StatusCode.INVALID_ARGUMENT


def test_a_shared_stream_that_grants_credit_but_never_reads_is_ended(mesh):
    talk, request = Talk(), asking(GenerateRequest, do="count", size=100_000)
    talk.say(LinkRequest(hello=Hello(source="input")))
    frames = [Frame(key=1, call={"request": request}), Frame(key=1, credit=2**31)]
    talk.say(LinkRequest(frames=frames))
    call = StageServiceStub(mesh.channel).Link(iter(talk))
    eventually(lambda: held(mesh) >= 3)
    eventually(lambda: held(mesh) == 0)
    code, details = refusal(call)
    talk.end()
    assert code is StatusCode.DEADLINE_EXCEEDED
    assert "read nothing" in details


def test_a_shared_streams_message_may_have_so_many_frames_and_no_more(mesh):
    def answer_after(count):
        last = Frame(key=1, call={"request": asking(GenerateRequest)})
        talk.say(LinkRequest(frames=[*[Frame(key=2)] * (count - 1), last]))
        return next(each for each in call if any(frame.end for frame in each.frames))

    talk = Talk()
    talk.say(LinkRequest(hello=Hello(source="input")))
    call = StageServiceStub(mesh.channel).Link(iter(talk), timeout=60)
    assert not answer_after(65_536).frames[-1].HasField("failure")
    with pytest.raises(grpc.RpcError, match="more than 65536 frames"):
        answer_after(65_537)
    talk.end()
    assert call.code() is StatusCode.INVALID_ARGUMENT


def test_a_request_may_name_so_many_outputs_and_no_more(mesh):
    assert texts(mesh.client.generate("once", outputs=["a"] * 1024)) == ["once"]
    code, details = refusal(mesh.stub.Generate(GenerateRequest(outputs=["a"] * 1025)))
    assert code is StatusCode.INVALID_ARGUMENT
    assert "at most 1024 outputs" in details


def nested(*numbers, inner):
    """`inner` inside length-delimited fields, the outermost first."""
    for number in reversed(numbers):
        inner = bytes([number << 3 | 2]) + pb.Fragment(data=inner).SerializeToString()[1:]
    return inner


def send_raw(mesh, method, *messages):
    path = f"/stagemesh.v1.MeshService/{method}"
    return mesh.channel.stream_stream(path, None, GenerateResponse.FromString)(iter(messages))


def chunk_of_nulls(count):
    entry = nested(1, inner=b"x") + nested(2, 2, inner=b"\x0a\x00" * count)
    return nested(7, inner=entry)


@pytest.mark.parametrize("door", ["chunks", "values", "fragments", "token_ids"])
def test_a_message_of_too_many_fields_is_refused_before_it_is_parsed(mesh, door):
    count = 6 * MAX_FIELDS  # Parsed, any of them but the ids is over the cap.
    # Eight ids count as one field, and take no time to count. These come just short of the limit.
    ids = nested(2, inner=b"\x01" * 8 * (MAX_FIELDS - 1000))
    if door == "fragments":
        chunk = ids + chunk_of_nulls(count)
        message = ConverseRequest(fragment={"total_size": len(chunk), "data": chunk[:-1]})
        rest = ConverseRequest(fragment={"total_size": len(chunk), "data": chunk[-1:]})
        call = mesh.stub.Converse(iter([ConverseRequest(), message, rest]))
    else:
        message = {
            "chunks": lambda: nested(1, inner=ids) + b"\x0a\x00" * count,
            "values": lambda: nested(1, inner=ids + chunk_of_nulls(count)),
            "token_ids": lambda: nested(1, 2, inner=b"\x01" * 10 * MAX_FIELDS),
        }[door]()
        call = send_raw(mesh, "Generate", message)
    code, details = refusal(call)
    assert code is StatusCode.RESOURCE_EXHAUSTED
    assert f"more than {MAX_FIELDS} fields" in details


@pytest.mark.parametrize("shape", ["values", "chunks"])
def test_others_are_served_while_very_many_small_things_go_in(mesh, shape):
    many = nested(1, inner=chunk_of_nulls(200_000)) if shape == "values" else b"\x0a\x00" * 50_000
    message = asking(GenerateRequest, do="tally").SerializeToString() + many
    answers, served_meanwhile = [], 0
    sending = threading.Thread(target=answers.extend, args=[send_raw(mesh, "Generate", message)])
    sending.start()
    while sending.is_alive():
        # A loop that took them in at one go would never be seen with the request in flight.
        served_meanwhile += bool(metric(mesh.client, "stagemesh_requests_in_flight"))
        assert texts(mesh.client.generate("hello")) == ["hello"]
    [tally] = [chunk for answer in answers for chunk in answer.chunks if chunk.token_ids]
    assert tally.token_ids == ([2, 200_000] if shape == "values" else [50_001, 0])
    assert served_meanwhile >= 5


def test_a_client_that_leaves_while_sending_never_ends_its_input(mesh, tmp_path):
    first = asking(ConverseRequest, do="note_end", log=str(log := tmp_path / "log"))

    async def begin(stub, timeout=None):
        call = stub.Converse(timeout=timeout)
        await call.write(first)
        while not (await call.read()).chunks:
            pass
        return call

    async def time_out(stub):
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            await (await begin(stub, timeout=0.5)).code()

    async def leave():
        for _ in range(5):
            async with grpc.aio.insecure_channel(mesh.address) as channel:
                stub = MeshServiceStub(channel)
                calls = await asyncio.gather(*(begin(stub) for _ in range(200)))
                for call in calls[:150]:  # The rest go with their connection.
                    call.cancel()
        async with grpc.aio.insecure_channel(mesh.address) as channel:
            await asyncio.gather(*(time_out(MeshServiceStub(channel)) for _ in range(100)))

    asyncio.run(leave())
    wait_until_idle(mesh.client)
    assert events(log) == []
    list(mesh.stub.Converse(iter([first])))
    assert events(log) == ["whole"]
