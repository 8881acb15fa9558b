"""Servers, and clients that say too little, for the tests of connections."""

import contextlib
import http.client
import json
import os
import select
import shutil
import ssl
import subprocess
from types import SimpleNamespace

import pytest

from meshes import COMMAND, eventually, free_address, is_ready, write_pipeline
from stagemesh import Client
from stagemesh.v1.mesh_pb2 import GenerateRequest
from stagemesh.wire.values import Encoder

TOKEN = "secret-of-clients"
METADATA = [("authorization", f"Bearer {TOKEN}")]
GENERATE, CONVERSE = "/stagemesh.v1.MeshService/Generate", "/stagemesh.v1.MeshService/Converse"
WATCH = "/grpc.health.v1.Health/Watch"
REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


@contextlib.contextmanager
def served(folder, *flags, limits=None, descriptors=None, tls=False, env=None):
    """`serve` with a token, and with `descriptors` as its hard limit."""
    path = write_pipeline(folder, {"a": {"output": "text"}}, limits=limits or {})
    address, http_address, context = free_address(), free_address(), None
    if tls:
        flags += ("--tls-cert", _certificate(folder), "--tls-key", folder / "key.pem")
        context = ssl.create_default_context(cafile=folder / "cert.pem")
    command = [*COMMAND, "serve", path, "--listen", address, "--http", http_address, *flags]
    if descriptors:
        command = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh", *command]

    def new_client():
        return Client(address, token=TOKEN, tls=tls and folder / "cert.pem")

    log = folder / "log"
    with log.open("w") as stderr, new_client() as client:
        env = {**os.environ, "STAGEMESH_TOKEN": TOKEN, **(env or {})}
        process = subprocess.Popen(list(map(str, command)), env=env, stderr=stderr)
        try:
            eventually(lambda: is_ready(client), 60)
            yield SimpleNamespace(
                process=process,
                pid=process.pid,
                client=client,
                new_client=new_client,
                grpc=address,
                http=http_address,
                tls=context,
            )
        finally:
            process.kill()
            process.wait()
    assert "Traceback" not in log.read_text(), log.read_text()


def _certificate(folder):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=t "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem"


def http_client(address, tls=None):
    if tls:
        return http.client.HTTPSConnection(address, timeout=30, context=tls)
    return http.client.HTTPConnection(address, timeout=30)


def get(connection, path):
    connection.request("GET", path, headers=dict(METADATA))
    response = connection.getresponse()
    response.read()
    return response


def chat_body(stream=False, **params):
    messages = [{"role": "user", "content": "hi"}]
    return json.dumps({"messages": messages, "stream": stream, "params": {"a": params}}).encode()


def post_head(size, version="1.1", path="/v1/chat/completions", token=TOKEN):
    return (
        f"POST {path} HTTP/{version}\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {size}\r\n\r\n"
    ).encode()


def with_params(request=None, **params):
    request = GenerateRequest(inputs=[{}]) if request is None else request
    for name, value in params.items():
        Encoder().value(value, request.params["a"].fields[name])
    return request


def is_closed(connection):
    """Reads and drops what has come."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    try:
        while poll.poll(0):
            if not os.read(connection.fileno(), 1 << 16):
                return True
    except ConnectionError:
        return True
    return False
