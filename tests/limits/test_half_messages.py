"""gRPC's core holds a message until it is whole, and no handler sees it before."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from caps import MIB, capped
from connection_kit import (
    CONVERSE,
    GENERATE,
    METADATA,
    REFLECT,
    TOKEN,
    WATCH,
    http_client,
    served,
    with_params,
)
from meshes import Talk, eventually, replicas, texts
from raw_grpc import RawGrpc, message
from stagemesh.v1.mesh_pb2 import ConverseRequest, GenerateRequest

pytestmark = pytest.mark.slow

TALK, LINK = "/stagemesh.v1.LiveService/Talk", "/stagemesh.v1.StageService/Link"
CALL = "/stagemesh.v1.StageService/Call"
OPENING = message(ConverseRequest(inputs=[{"text": "one"}]).SerializeToString())


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    with served(tmp_path_factory.mktemp("mesh"), limits={"client_timeout": 1}) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Its timeouts are too long to help."""
    with served(tmp_path_factory.mktemp("mesh"), limits={"max_held_mb": 32}) as mesh:
        yield mesh


@pytest.fixture
def dial():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(RawGrpc(*args, **options))
        )


def ending(raw, stream):
    return eventually(lambda: raw.ended.get(stream))


def ended_requests(mesh):
    with contextlib.closing(http_client(mesh.http)) as connection:
        connection.request("GET", "/metrics", headers=dict(METADATA))
        lines = connection.getresponse().read().decode().splitlines()
    totals = (line for line in lines if line.startswith("stagemesh_requests_total"))
    return sum(float(line.split()[-1]) for line in totals)


def test_a_message_that_does_not_come_has_a_deadline(hasty, dial):
    with capped(hasty.pid, 100):
        raw, worker = dial(hasty.grpc, TOKEN), dial(replicas(hasty.client)[0].address, TOKEN)
        paths = (GENERATE, CONVERSE, TALK, LINK, WATCH, REFLECT)
        calls = [(raw, raw.call(path)) for path in paths] + [(worker, worker.call(CALL))]
        for each, stream in calls[::2]:
            each.send(stream, message(bytes(MIB), 2 * MIB))
        later = dial(hasty.grpc, TOKEN)
        calls.append((later, later.call(CONVERSE)))
        later.send(calls[-1][1], OPENING + message(bytes(MIB), 2 * MIB))
        trickling = dial(hasty.grpc, TOKEN)
        stream = trickling.call(GENERATE)
        trickling.send(stream, message(b"", MIB))
        eventually(lambda: not trickling.send(stream, b"a"))
        for each in (*calls, (trickling, stream)):
            assert b"limits.client_timeout" in ending(*each)


def test_slow_silent_and_busy_calls_go_on(hasty, dial):
    def upload(path, before, request):
        raw = dial(hasty.grpc, TOKEN)
        stream, data = raw.call(path), message(request.SerializeToString())
        raw.send(stream, before)
        for start in range(0, len(data), 1 << 14):
            assert raw.send(stream, data[start : start + (1 << 14)])
            time.sleep(0.04)
        return ending(raw, stream)

    inputs, once = [{"text": "x" * MIB}], {"do": "count", "n": 0}
    with capped(hasty.pid, 150), ThreadPoolExecutor(8) as pool:
        request = with_params(GenerateRequest(inputs=inputs), **once)
        whole = pool.submit(upload, GENERATE, b"", request)
        opening = with_params(ConverseRequest(), do="first_only").SerializeToString()
        small_answer = ConverseRequest(inputs=[{"text": "x"}, *inputs])
        later = pool.submit(upload, CONVERSE, message(opening), small_answer)
        talk = Talk()
        talk.say("one")
        conversation = hasty.client.generate(talk)
        next(conversation)
        # The bytes of a cancelled upload are not taken for the silent conversation's.
        shared = dial(hasty.grpc, TOKEN)
        silent, cancelled = shared.call(CONVERSE), shared.call(GENERATE)
        shared.send(silent, OPENING)
        shared.send(cancelled, message(bytes(4 * MIB), 8 * MIB))
        shared.cancel(cancelled)
        answers = pool.map(lambda n: texts(hasty.client.generate(str(n))), range(300))
        assert list(answers) == [[str(n)] for n in range(300)]
        for each in (whole, later):
            assert b"grpc-status\x010" in each.result()
        assert not shared.is_over(silent)
        talk.end()
        assert texts(conversation) == []


@pytest.mark.parametrize("opening", [b"", OPENING], ids=["first", "later"])
def test_half_messages_count_in_the_budget(small, dial, opening):
    """Without it they come to 640 MiB."""
    with capped(small.pid, 250):
        clients = [dial(small.grpc, TOKEN) for _ in range(4)]
        for raw in clients * 10:
            stream = raw.call(CONVERSE)
            raw.send(stream, opening + message(bytes(16 * MIB), 100 * MIB))
            # The count is taken five times a second, and loopback is faster than any network.
            time.sleep(0.02)

        def statuses():  # Copied, since each client's thread may still be adding to them.
            return [each for raw in clients for each in raw.ended.copy().values()]

        eventually(lambda: any(b"limits.max_held_mb" in each for each in statuses()))
        assert texts(small.client.generate("fine")) == ["fine"]


def test_a_stranger_may_hold_little(small, dial):
    with capped(small.pid, 100):
        raw = dial(small.grpc)
        stream = raw.call(WATCH)
        raw.send(stream, message(bytes(8 * MIB), 100 * MIB))
        assert b"need no token" in ending(raw, stream)
        stream = raw.call(REFLECT)
        raw.send(stream, message(bytes(1 << 16)))
        assert b"takes messages of up to" in ending(raw, stream)
        for _ in range(300):
            raw.call(WATCH)
        eventually(lambda: raw.is_closed)


def test_a_status_behind_an_unread_message_arrives_late_or_is_dropped(tmp_path, dial):
    limits = {"client_timeout": 2, "stall_timeout": 1}
    with served(tmp_path, limits=limits) as mesh, capped(mesh.pid, 100):
        request = message(with_params(do="count", size=MIB).SerializeToString())
        raw, late = dial(mesh.grpc, TOKEN), dial(mesh.grpc, TOKEN, window=0)
        for each in (raw, late):
            each.send(each.call(GENERATE), request)
        eventually(lambda: ended_requests(mesh) == 2)
        late.grant(1, MIB)
        assert b"limits.stall_timeout" in ending(late, 1)
        eventually(lambda: raw.is_closed)
        assert not raw.ended
