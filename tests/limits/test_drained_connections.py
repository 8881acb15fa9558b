"""The grace covers every answer on its way, and clients are told to go elsewhere."""

import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from cable import Cable
from caps import MIB, capped
from connection_kit import (
    METADATA,
    TOKEN,
    WATCH,
    chat_body,
    get,
    http_client,
    is_closed,
    post_head,
    served,
    with_params,
)
from meshes import Talk, eventually, failure, replicas, texts
from raw_grpc import RawGrpc, connect, message
from stagemesh import Client
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub

pytestmark = pytest.mark.slow

ANSWER = {"do": "count", "n": 8, "size": MIB}


def asked(mesh, body, version="1.1"):
    """A connection with little room, on which the answer has begun."""
    connection = connect(mesh.http, mesh.tls)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.sendall(post_head(len(body), version) + body)
    assert connection.recv(12).endswith(b" 200")
    return connection


def read_slowly(connection, seconds_for_a_mib=0.45):
    data = bytearray()
    with connection:
        while piece := connection.recv(1 << 16):
            data += piece
            time.sleep(len(piece) / MIB * seconds_for_a_mib)
    return data.partition(b"\r\n\r\n")[2]


@pytest.mark.parametrize("tls", [False, True])
def test_the_grace_covers_what_is_on_its_way(tmp_path, tls):
    with (
        served(tmp_path, "--grace", 60, tls=tls) as mesh,
        capped(mesh.pid, 200),
        ThreadPoolExecutor(2) as pool,
        contextlib.ExitStack() as stack,
    ):
        whole, streamed = (asked(mesh, chat_body(each, **ANSWER)) for each in (False, True))
        uploading, body = stack.enter_context(connect(mesh.http, mesh.tls)), chat_body()
        uploading.sendall(post_head(len(body)) + body[:5])
        unused = stack.enter_context(contextlib.closing(http_client(mesh.http, mesh.tls)))
        get(unused, "/metrics")
        if not tls:
            cable = stack.enter_context(contextlib.closing(Cable(mesh.grpc, 250_000, MIB // 4)))
            stub = MeshServiceStub(stack.enter_context(grpc.insecure_channel(cable.address)))
            call = stub.Generate(with_params(do="count", n=1, size=MIB), metadata=METADATA)
            next(call)
        mesh.process.terminate()
        whole, streamed = (pool.submit(read_slowly, each) for each in (whole, streamed))

        eventually(lambda: is_closed(unused.sock))
        with contextlib.closing(http_client(mesh.http, mesh.tls)) as probe:
            assert get(probe, "/healthz").getheader("Connection") == "close"
            eventually(lambda: get(probe, "/readyz").status == 503)
        uploading.sendall(body[5:])
        assert json.loads(read_slowly(uploading))["choices"][0]["finish_reason"] == "stop"
        assert len(json.loads(whole.result())["choices"][0]["message"]["content"]) == 8 * MIB
        assert streamed.result().endswith(b"[DONE]\n\n\r\n0\r\n\r\n")
        assert tls or list(call)[-1].HasField("summary")
        assert mesh.process.wait(30) == 0


def test_what_the_graces_end_cuts_looks_cut(tmp_path):
    with served(tmp_path, "--grace", 0.2) as mesh, capped(mesh.pid, 200):
        # An answer to HTTP/1.0 has no length and no last piece.
        connection = asked(mesh, chat_body(True, **ANSWER), "1.0")
        mesh.process.terminate()
        assert mesh.process.wait(30) == 0
        with pytest.raises(ConnectionResetError):
            read_slowly(connection, 0)


def test_a_channel_moves_on_while_its_call_goes_on(tmp_path_factory):
    with (
        served(tmp_path_factory.mktemp("old"), "--grace", 600) as old,
        served(tmp_path_factory.mktemp("new")) as new,
        capped(old.pid, 100),
        contextlib.closing(Cable(old.grpc)) as balancer,
        Client(balancer.address, token=TOKEN) as client,
        # None of these may hold up the exit.
        contextlib.closing(RawGrpc(old.grpc, window=0)) as watcher,
        connect(old.grpc),
        connect(old.http),
    ):
        watcher.send(watcher.call(WATCH), message(b""))
        talk = Talk()
        talk.say("one")
        running, cancelled = client.generate(talk), old.client.generate(Talk(), request_id="it")
        next(running)
        eventually(lambda: replicas(client)[0].active_requests == 2)
        balancer.target = ("127.0.0.1", int(new.grpc.rpartition(":")[2]))
        old.process.terminate()
        with contextlib.closing(http_client(old.http)) as probe:
            eventually(lambda: get(probe, "/readyz").status == 503)

        assert texts(client.generate("moved")) == ["moved"]
        assert "shutting down" in failure(old.client.generate("stayed")).message
        assert old.client.cancel("it")
        assert failure(cancelled).code is grpc.StatusCode.CANCELLED
        talk.say("two")
        talk.end()
        assert texts(running) == ["two"]
        assert old.process.wait(15) == 0
