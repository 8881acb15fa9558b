"""Connections that do nothing are closed in time, and until then they shut nobody out."""

import asyncio
import contextlib
import os
import resource
import signal
from types import SimpleNamespace

import grpc
import pytest

from caps import capped, descriptors
from connection_kit import (
    CONVERSE,
    METADATA,
    REFLECT,
    TOKEN,
    WATCH,
    get,
    http_client,
    is_closed,
    post_head,
    served,
)
from meshes import Talk, eventually, is_ready, replicas, texts, wait_for_replacement
from paths import SUPPORT
from raw_grpc import PREFACE, RawGrpc, connect, greeting, message, opening
from stagemesh.v1.stage_pb2 import Hello
from stagemesh.wire.link import Link

pytestmark = pytest.mark.slow

AS_MACOS = {"PYTHONPATH": str(SUPPORT / "other_system"), "STAGEMESH_TEST_SYSTEM": "macos"}
HALF_A_HEAD = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nX-Slow: "
HALF_A_HELLO = b"\x16\x03\x01\x3f\x00\x01\x00\x3e\xfc\x03\x03"
LIMIT = 512


def said(stack, address, data, tls=None):
    connection = stack.enter_context(connect(address, tls))
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
    return connection


@pytest.mark.parametrize("tls", [False, True])
def test_a_connection_that_says_too_little_is_closed(tmp_path, tls):
    with (
        served(tmp_path, limits={"client_timeout": 1}, tls=tls) as mesh,
        capped(mesh.pid, 100),
        contextlib.ExitStack() as stack,
    ):
        talk = Talk()
        talk.say("one")
        silent_conversation = mesh.client.generate(talk)
        next(silent_conversation)
        [worker] = replicas(mesh.client)
        ports = (mesh.grpc, mesh.http, worker.address, worker.http_address)
        stalled = [said(stack, port, b"") for port in ports if port]
        stalled.append(said(stack, worker.address, PREFACE[:9]))
        for path, token in (("/healthz", TOKEN), ("/nothing", TOKEN), ("/metrics", "wrong")):
            half_a_body = post_head(1000, path=path, token=token) + b"{"
            stalled.append(said(stack, mesh.http, half_a_body, mesh.tls))
        trickling = [said(stack, mesh.http, HALF_A_HEAD, mesh.tls)]
        if tls:
            trickling += [said(stack, port, HALF_A_HELLO) for port in (mesh.grpc, mesh.http)]
        else:
            trickling.append(said(stack, mesh.grpc, PREFACE + b"\x00\x3c\x00\x04\0\0\0\0\0"))
            no_call = stack.enter_context(contextlib.closing(RawGrpc(mesh.grpc)))
        unused = stack.enter_context(contextlib.closing(http_client(mesh.http, mesh.tls)))
        assert get(unused, "/metrics").status == 200
        resting = stack.enter_context(mesh.new_client())
        resting.describe()

        def all_are_closed():
            for each in trickling:
                with contextlib.suppress(OSError):
                    each.sendall(b"a")
            return all(map(is_closed, [*stalled, *trickling, unused.sock]))

        eventually(all_are_closed, 9)
        eventually(lambda: tls or no_call.is_closed)
        assert texts(resting.generate("again")) == ["again"]
        talk.say("two")
        talk.end()
        assert texts(silent_conversation) == ["two"]


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    """Its timeouts are too long to help."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * LIMIT), hard))
    with served(tmp_path_factory.mktemp("mesh"), descriptors=LIMIT) as mesh:
        yield mesh


FLOODS = {
    "silent": {"grpc": b"", "http": b""},
    "halves": {"grpc": greeting(), "http": HALF_A_HEAD},
    "open calls": {
        "grpc": greeting() + opening(1, WATCH) + b"\0\0\5\0\1\0\0\0\1" + message(b""),
        "http": HALF_A_HEAD + b"\r\n\r\n",
    },
    "no message": {
        "grpc": greeting() + opening(1, REFLECT) + opening(3, CONVERSE, TOKEN),
        "http": post_head(1000) + b"{",
    },
}


def serves_newcomers(mesh):
    with contextlib.closing(http_client(mesh.http, mesh.tls)) as connection:
        assert get(connection, "/healthz").status == 200
        assert get(connection, "/v1/models").status == 200
    with mesh.new_client() as client:
        eventually(lambda: is_ready(client), 5)  # The port may be full as the flood comes in.
        assert texts(client.generate("new", timeout=30)) == ["new"]


def flood(stack, mesh, kind, count=LIMIT + 6):
    # HTTP's first, since gRPC's core gives up on a connection that answers no ping.
    for port in ("http", "grpc"):
        for _ in range(count):
            said(stack, getattr(mesh, port), FLOODS[kind][port])


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_of_idle_connections_shuts_nobody_out(cramped, kind):
    before, talk = descriptors(cramped.pid), Talk()
    talk.say("one")
    working = cramped.client.generate(talk)
    next(working)
    with capped(cramped.pid, 150), contextlib.ExitStack() as stack:
        flood(stack, cramped, kind)
        serves_newcomers(cramped)
        assert descriptors(cramped.pid) < LIMIT * 7 // 8
        talk.say("two")
        talk.end()
        assert texts(working) == ["two"]
        if kind == "silent":
            [worker] = replicas(cramped.client)
            os.kill(worker.pid, signal.SIGKILL)
            wait_for_replacement(cramped.client, worker.pid, 1)
    eventually(lambda: descriptors(cramped.pid) <= before + 2)


def test_a_flood_of_a_worker_spares_its_links(cramped):
    [worker], talk = replicas(cramped.client), Talk()
    talk.say("one")
    working = cramped.client.generate(talk)
    next(working)
    with capped(cramped.pid, 150), contextlib.ExitStack() as stack:
        flood(stack, SimpleNamespace(grpc=worker.address, http=worker.http_address), "silent")

        def is_healthy():
            with grpc.insecure_channel(worker.address) as channel:
                check = channel.unary_unary("/grpc.health.v1.Health/Check")
                return check.future(b"", timeout=30).code() is grpc.StatusCode.OK

        eventually(is_healthy, 5)
        assert descriptors(worker.pid) < LIMIT * 7 // 8
        talk.end()
        assert texts(working) == []


def test_requests_that_work_may_have_more_than_their_ports_share(cramped):
    body = b'{"messages": [{"role": "user", "content": "hi"}], "params": {"a": {"do": "sleep"}}}'
    with capped(cramped.pid, 150), contextlib.ExitStack() as stack:
        asking = [said(stack, cramped.http, post_head(len(body)) + body) for _ in range(LIMIT // 2)]
        eventually(lambda: replicas(cramped.client)[0].active_requests == len(asking))
        assert not any(map(is_closed, asking))


def test_a_long_head_is_refused(cramped):
    lines = b"".join(b"\r\nX-%d: %s" % (number, b"a" * 8000) for number in range(100))
    with contextlib.ExitStack() as stack:
        assert b" 431 " in said(stack, cramped.http, HALF_A_HEAD + lines).recv(100)


def test_a_flood_shuts_nobody_out_without_linuxs_counts(tmp_path):
    with served(tmp_path, descriptors=256, tls=True, env=AS_MACOS) as mesh, capped(mesh.pid, 150):
        before = descriptors(mesh.pid)
        with contextlib.ExitStack() as stack:
            flood(stack, mesh, "silent", 262)
            serves_newcomers(mesh)
        eventually(lambda: descriptors(mesh.pid) <= before + 2)
        mesh.process.terminate()
        assert mesh.process.wait(20) == 0


def test_a_worker_restarts_beside_more_descriptors_than_select_takes(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 8192:
        pytest.skip("needs a hard limit of 8,192 descriptors")
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        mesh = stack.enter_context(served(tmp_path))
        resource.setrlimit(resource.RLIMIT_NOFILE, (8192, hard))
        stack.enter_context(capped(mesh.pid, 150))
        flood(stack, mesh, "silent", 600)
        eventually(lambda: descriptors(mesh.pid) > 1200)
        [worker] = replicas(mesh.client)
        os.kill(worker.pid, signal.SIGKILL)
        wait_for_replacement(mesh.client, worker.pid, 1)


def test_shared_streams_on_one_connection_cannot_take_the_reserve(tmp_path):
    async def open_many(mesh):
        async with grpc.aio.insecure_channel(mesh.grpc) as channel:
            links = [Link("coordinator", print) for _ in range(100)]
            hellos = (Hello(source="input") for _ in links)
            dials = [
                asyncio.create_task(link.dial(channel, hello, METADATA))
                for link, hello in zip(links, hellos, strict=True)
            ]
            await asyncio.gather(*(link.greeted.wait() for link in links))
            assert not any(each.done() for each in dials)
            return descriptors(mesh.pid)

    with served(tmp_path, descriptors=512) as mesh, capped(mesh.pid, 100):
        before = descriptors(mesh.pid)
        assert 32 <= asyncio.run(open_many(mesh)) - before < 50
