"""Tokens, TLS and limits. Every server here is on loopback; the open ones are never bound."""

import asyncio
import contextlib
import os
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from meshes import (
    background,
    cli,
    eventually,
    failure,
    free_address,
    is_ready,
    mesh_fixture,
    replicas,
    texts,
    write_pipeline,
)
from stagemesh import AsyncClient, Audio, Chunk, Client
from stagemesh.client.shared_stream import SharedCall
from stagemesh.limits import MAX_MESSAGE_BYTES, MAX_NESTING, MIB
from stagemesh.v1 import chunk_pb2, stage_pb2, stage_pb2_grpc
from stagemesh.wire import unix_socket
from stagemesh.wire.security import Security, SecurityError

TOKEN, MESH_TOKEN = "secret-of-clients", "secret-of-the-mesh"

running, mesh = mesh_fixture({"a": {"output": "text"}}, limits={"max_request_mb": 4})


def link_status(channel, token=None):
    hello = stage_pb2.LinkRequest(hello=stage_pb2.Hello(source="input", session=1))
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with channel:
        call = stage_pb2_grpc.StageServiceStub(channel).Link(iter([hello]), 30, metadata)
        with contextlib.suppress(grpc.RpcError):
            list(call)
        return call.code()


def http_status(url, token=None, context=None):
    request = urllib.request.Request(
        url, headers={"Authorization": f"Bearer {token}"} if token else {}
    )
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    try:
        return urllib.request.build_opener(*handlers).open(request, timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code


@contextlib.contextmanager
def cluster(folder, flags, host="127.0.0.1", **options):
    """Two stages and a coordinator, each its own command."""
    a, b, address, http = (free_address().replace("127.0.0.1", host) for _ in range(4))
    path = write_pipeline(
        folder, {"a": {"address": a}, "b": {"address": b, "output": "text"}}, ["a b"]
    )
    with (
        background("stage", path, "a", "--listen", a, *flags, **options) as worker,
        background("stage", path, "b", "--listen", b, *flags, **options),
        background("coordinator", path, "--listen", address, "--http", http, *flags, **options),
    ):
        yield SimpleNamespace(address=address, http=http, a=a, worker=worker)


@pytest.mark.parametrize(
    "args",
    [
        ["serve", "{}", "--listen"],
        ["serve", "{}", "--http"],
        ["stage", "{}", "a", "--listen"],
        ["stage", "{}", "a", "--http"],
    ],
)
def test_an_open_port_is_refused(tmp_path, args):
    path = write_pipeline(tmp_path, {"a": {"output": "text"}})
    result = cli(*(arg.format(path) for arg in args), "0.0.0.0:0")
    assert result.returncode == 2 and "--insecure" in result.stderr


def test_what_lets_a_port_be_open():
    Security(token="t").check_coordinator("0.0.0.0:1")
    Security(mesh_token="m").check_worker("[::]:1")
    Security(insecure=True).check_worker("0.0.0.0:1")
    assert Security(mesh_token="m").caller_tokens("127.0.0.1:1", "0.0.0.0:2") == ("m",)
    for check in (Security(token="t").check_worker, Security(mesh_token="m").check_coordinator):
        with pytest.raises(SecurityError, match="other machines can reach"):
            check("0.0.0.0:1")
    with pytest.raises(SecurityError, match="must differ"):
        Security(token="same", mesh_token="same")


def test_the_default_mesh_token_is_private_and_stays_on_this_machine():
    [(_, header)] = Security().peer_metadata("127.0.0.1:1")
    path = Path(os.environ["XDG_STATE_HOME"], "stagemesh/mesh-token")
    assert header == f"Bearer {path.read_text()}" and path.stat().st_mode & 0o777 == 0o600
    assert Security().peer_metadata("elsewhere.invalid:1") == ()


def test_even_a_local_worker_takes_routes_only_from_its_mesh(mesh):
    channel = grpc.insecure_channel(replicas(mesh)[0].address)
    assert link_status(channel) is StatusCode.UNAUTHENTICATED


async def over_the_shared_stream(address, token):
    async with AsyncClient(address, token=token) as client, asyncio.timeout(60):
        while True:  # Requests are calls of their own until the stream is up.
            stream = client.generate("x")
            is_shared, said = isinstance(stream._call, SharedCall), [c.text async for c in stream]
            if is_shared:
                return said


def test_tokens(tmp_path):
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    env = {**os.environ, "STAGEMESH_MESH_TOKEN": MESH_TOKEN, "STAGEMESH_LOG_LEVEL": "debug"}
    with (
        (tmp_path / "log").open("w") as log,
        cluster(tmp_path, ["--token-file", tmp_path / "token"], env=env, stderr=log) as mesh,
        Client(mesh.address, token=TOKEN) as client,
    ):
        eventually(lambda: is_ready(client))
        assert texts(client.generate("x")) == texts(client.generate(iter("x"))) == ["x"]
        for wrong in ("", "wrong", MESH_TOKEN):
            with Client(mesh.address, token=wrong) as stranger:
                assert failure(stranger.generate("x")).code is StatusCode.UNAUTHENTICATED
                assert failure(stranger.call()).code is StatusCode.UNAUTHENTICATED
            channel = grpc.insecure_channel(mesh.address)
            assert link_status(channel, wrong) is StatusCode.UNAUTHENTICATED
        assert next(client.call()).kind == "started"
        assert asyncio.run(over_the_shared_stream(mesh.address, TOKEN)) == ["x"]
        assert not cli(
            "status", "--address", mesh.address, "--token-file", tmp_path / "token"
        ).returncode

        assert http_status(f"http://{mesh.http}/metrics") == 401
        assert http_status(f"http://{mesh.http}/metrics", TOKEN) == 200
        assert http_status(f"http://{mesh.http}/healthz") == 200

        assert link_status(grpc.insecure_channel(mesh.a), TOKEN) is StatusCode.UNAUTHENTICATED
        assert link_status(grpc.insecure_channel(mesh.a), MESH_TOKEN) is StatusCode.OK
        with grpc.insecure_channel(mesh.a) as channel, pytest.raises(grpc.RpcError, match="UNAUTH"):
            list(stage_pb2_grpc.StageServiceStub(channel).Call(stage_pb2.CallRequest()))
        assert "secret-of" not in Path(f"/proc/{mesh.worker.pid}/cmdline").read_text()
    assert "ended after" in (text := (tmp_path / "log").read_text()) and "secret-of" not in text


def certificate(folder, name, *more):
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-days",
        "1",
    ]
    files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
    subprocess.run([*command, *files, *more], cwd=folder, check=True, capture_output=True)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make certificates")
def test_tls_is_mutual_between_mesh_processes(tmp_path):
    certificate(tmp_path, "ca", "-addext", "keyUsage=keyCertSign")
    leaf = ["-addext", "subjectAltName=DNS:localhost", "-addext", "basicConstraints=CA:false"]
    certificate(tmp_path, "mesh", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
    certificate(tmp_path, "stranger", *leaf)
    ca = tmp_path / "ca.pem"
    flags = [
        "--tls-cert",
        tmp_path / "mesh.pem",
        "--tls-key",
        tmp_path / "mesh.key",
        "--tls-ca",
        ca,
    ]
    with cluster(tmp_path, flags, "localhost") as mesh, Client(mesh.address, tls=ca) as client:
        eventually(lambda: is_ready(client))
        assert texts(client.generate("x")) == ["x"]
        with Client(mesh.address) as plain:
            assert failure(plain.generate("x")).code is StatusCode.UNAVAILABLE
        context = ssl.create_default_context(cafile=ca)
        assert http_status(f"https://{mesh.http}/metrics", context=context) == 200

        def link_as(*files):
            pems = [(tmp_path / name).read_bytes() for name in ("ca.pem", *files)]
            return link_status(grpc.secure_channel(mesh.a, grpc.ssl_channel_credentials(*pems)))

        assert link_as("mesh.key", "mesh.pem") is StatusCode.OK
        assert link_as() is link_as("stranger.key", "stranger.pem") is StatusCode.UNAVAILABLE


def test_the_local_socket_is_given_only_to_who_knows_the_secret():
    with contextlib.closing(unix_socket.Listener()) as listener:
        guess = stage_pb2.ShortcutOffer(name=listener.offer.name, secret=bytes(16))
        with unix_socket.connect(guess) as stranger, unix_socket.connect(listener.offer) as peer:
            listener.accept().sendall(b"x")
            assert (stranger.recv(1), peer.recv(1)) == (b"", b"x")


@pytest.mark.parametrize(
    ("inputs", "params", "code", "words"),
    [
        ([Chunk(embeds=np.zeros(MIB, np.uint8))] * 5, {}, "RESOURCE_EXHAUSTED", "max_request_mb"),
        ("", {"a": {"x": bytes(2 * MIB)}}, "RESOURCE_EXHAUSTED", "params are over the limit"),
        (Chunk(audio=Audio(pcm=b"ab")), {}, "INVALID_ARGUMENT", "sample_rate"),
        (Chunk(text="x", to=["z"]), {}, "INVALID_ARGUMENT", "unknown input stage 'z'"),
    ],
)
def test_a_refusal_names_its_cause(mesh, inputs, params, code, words):
    error = failure(mesh.generate(inputs, params=params))
    assert error.code.name == code and words in error.message


def nested_chunk(depth):
    chunk = chunk_pb2.Chunk()
    value = chunk.data["x"]
    for _ in range(depth):
        value = value.list_value.values.add()
    return chunk


HANDLE = chunk_pb2.Tensor(dtype=chunk_pb2.D_TYPE_UINT8, shape=[1], attachment=1)


@pytest.mark.parametrize("method", ["Generate", "Converse"])
@pytest.mark.parametrize(
    ("make_chunk", "code", "words"),
    [
        (lambda: nested_chunk(MAX_NESTING + 1), "INVALID_ARGUMENT", "nested deeper"),
        (lambda: nested_chunk(200), "INVALID_ARGUMENT", "too deeply nested"),
        (lambda: chunk_pb2.Chunk(embeds=HANDLE), "INVALID_ARGUMENT", "attachment"),
        (
            lambda: chunk_pb2.Chunk(text="x" * MAX_MESSAGE_BYTES),
            "RESOURCE_EXHAUSTED",
            "larger than",
        ),
    ],
)
def test_what_only_a_raw_client_can_send(mesh, method, make_chunk, code, words):
    payload = stage_pb2.EncodedResponse(
        chunks=[make_chunk().SerializeToString()]
    ).SerializeToString()
    payload = b"\x0a" + payload[1:]  # The same bytes as field 1, `inputs`.
    with grpc.insecure_channel(mesh.address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.stream_stream(f"/stagemesh.v1.MeshService/{method}")(iter([payload]), 30))
    assert caught.value.code().name == code and words in caught.value.details()
