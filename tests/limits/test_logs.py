"""A client cannot write the log, flood it, or get a token into it."""

import contextlib
import json
import logging
import os
import re
import socket

import grpc
import pytest

from caps import capped
from meshes import background, cli, eventually, failure, free_address, is_ready, write_pipeline
from paths import SUPPORT
from stagemesh import Client
from stagemesh.telemetry import plain_text, strangers

TOKEN = "s3cr3t-t0k3n"
FORGED = "00:00:00 coordinator: forged"
BREAKS = ("\n", "\r", "\r\n", "\x0b", "\x0c", "\x1c", "\x85", "\u2028", "\u2029", "\x1b[2K", "\x9b")
HOSTILE = "".join(each + FORGED for each in (*BREAKS, "\u202e", "\u2066", "\0", "\x7f"))
HEAD = f"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}"
POST = HEAD.replace("GET /v1/models", "POST /v1/audio/transcriptions")
SOCKET = (
    HEAD.replace("models", f"realtime?key={TOKEN}")
    + "\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13"
    + "\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Protocol: "
)
FORM = f"--b\r\nContent-Disposition: form-data; {TOKEN}\r\n\r\nx\r\n--b--\r\n"
# Requests that no parser takes.
MALFORMED = {
    "crlf": f"{HEAD}\r\r\n\r\n",
    "nul": f"{HEAD}\0\r\n\r\n",
    "long": f"{HEAD}{'x' * 9000}\r\n\r\n",
    "name": f"{HEAD}\r\n{TOKEN} {TOKEN}: x\r\n\r\n",
    "version": f"GET /?key={TOKEN} HTTP/x\r\n\r\n",
    "query": f"GET /?key={TOKEN}\r HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "url": f"GET http://[{TOKEN}/ HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "method": f"{TOKEN}\1 / HTTP/1.1\r\n\r\n",
}
# Requests that go wrong later.
ODD = {
    "port": f"GET http://localhost:{TOKEN}/ HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "chunk": f"{POST}\r\nTransfer-Encoding: chunked\r\n\r\n{TOKEN}\r\n",
    "gzip": f"{POST}\r\nContent-Encoding: gzip\r\nContent-Length: 12\r\n\r\n{TOKEN}",
    "form": f"{POST}\r\nContent-Type: multipart/form-data; boundary=b\r\n"
    f"Content-Length: {len(FORM)}\r\n\r\n{FORM}",
    "subprotocol": f"{SOCKET}chat, openai-insecure-api-key.{TOKEN}\r\n\r\n",
    "second subprotocol": f"{SOCKET}{TOKEN}\r\nSec-WebSocket-Protocol: {TOKEN}\r\n\r\n",
}
VARIANTS = {
    "text, C parser": {},
    "json, Python parser": {"STAGEMESH_LOG_FORMAT": "json", "AIOHTTP_NO_EXTENSIONS": "1"},
}


class Served:
    def __init__(self, client, log, is_json):
        self.client, self.is_json = client, is_json
        self.http = client.describe().http_address
        self.whole = lambda: log.read_bytes().decode()
        self.start = len(self.whole())

    def log(self):
        return self.whole()[self.start :]

    def check_lines(self):
        for line in self.log().split("\n")[:-1]:
            assert line.isprintable() and not line.startswith(FORGED), ascii(line[:200])
            if self.is_json:
                message = json.loads(line)["message"]
                assert message.replace("\n", "").isprintable() and len(message) < 70_000
            else:
                assert re.match(r"\d\d:\d\d:\d\d (a|coordinator)[ :]|  \| ", line), line[:200]
                assert len(line) < 2200


@pytest.fixture(scope="module", params=VARIANTS)
def running(request, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("logs"), free_address()
    path = write_pipeline(folder, {"a": {"uses": "log_stages:careless", "output": "text"}})
    env = os.environ | VARIANTS[request.param] | {"PYTHONPATH": str(SUPPORT)}
    env |= {"STAGEMESH_TOKEN": TOKEN, "STAGEMESH_LOG_LEVEL": "debug"}
    flags = "--listen", address, "--http", "127.0.0.1:0"
    with (
        (folder / "log").open("ab") as log,
        background("serve", path, *flags, env=env, stderr=log) as process,
        Client(address, token=TOKEN) as client,
    ):
        eventually(lambda: is_ready(client), 60)
        yield process, client, folder / "log", "json" in request.param


@pytest.fixture
def served(running):
    process, *rest = running
    with capped(process.pid, 300):
        yield Served(*rest)


def exchange(address, *pieces):
    """The start of the answer, if there is one."""
    host, _, port = address.partition(":")
    answer = b""
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        for piece in pieces:
            with contextlib.suppress(ConnectionError):
                connection.sendall(piece)
                answer = connection.recv(1 << 16)
        return answer


def test_a_parameters_name_starts_no_line(served):
    failure(served.client.generate("", params={"a": {HOSTILE: 1}}))
    eventually(lambda: "unknown parameter" in served.log())
    served.check_lines()


@pytest.mark.parametrize(
    "text", [HOSTILE + "SURROGATE", "x" * 10**6, "\n" * 10**5], ids=["controls", "wide", "tall"]
)
def test_what_a_stage_logs_or_raises_starts_no_line_and_is_bounded(served, text):
    failure(served.client.generate(text))
    eventually(lambda: "ended after" in served.log())
    served.check_lines()
    log = served.log()
    assert len(log) < 100_000
    for words in ("got", "cannot format", "UserWarning", "a thread failed", "__del__"):
        assert words in log
    assert re.search(r'log_stages.py\\?", line \d+, in careless(\n  \| |\\n)    fail\(text\)', log)


def test_the_command_line_prints_a_servers_error_as_plain_text(served):
    flags = "--address", served.client.address, "--text", "x", "--param", f"a.\x1b[2K\n{FORGED}=1"
    done = cli("run", *flags, env=os.environ | {"STAGEMESH_TOKEN": TOKEN})
    first, second = done.stderr.splitlines()
    assert first.startswith("error: INVALID_ARGUMENT") and first.endswith(r"\x1b[2K")
    assert second.startswith(f"  | {FORGED}")


def test_a_malformed_request_is_told_why_and_its_bytes_go_nowhere(served):
    answers = {name: exchange(served.http, each.encode()) for name, each in MALFORMED.items()}
    for request in ODD.values():
        exchange(served.http, request.encode())
    eventually(lambda: "the HTTP request is malformed" in served.log())
    assert TOKEN not in served.log()
    served.check_lines()
    for name, answer in answers.items():
        assert answer.split()[1] == b"400" and TOKEN.encode() not in answer, name
        assert b"the HTTP request is malformed: " in answer, name
    assert b"saved with CRLF" in answers["crlf"] and b"8190 bytes" in answers["long"]


def grpc_call(headers, message=b""):
    """As no gRPC client would send it."""

    def frame(kind, flags, stream, payload):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload

    usual = {":method": "POST", ":scheme": "http", ":authority": "localhost", "te": "trailers"}
    usual |= {":path": "/stagemesh.v1.MeshService/Describe", "content-type": "application/grpc"}
    block = b"".join(
        b"\0" + b"".join(bytes([len(each)]) + each.encode("latin-1") for each in pair)
        for pair in sorted((usual | headers).items(), key=lambda pair: pair[0][:1] != ":")
    )
    data = b"\0" + len(message).to_bytes(4) + message
    start = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b"") + frame(4, 1, 0, b"")
    return start + frame(1, 4, 1, block) + frame(0, 1, 1, data), frame(6, 0, 0, bytes(8))


BAD_METADATA = (
    {"authorization": f"Bearer {TOKEN}\r"},
    {"authorization": f"Bearer {TOKEN}\xff"},
    {f"Bearer {TOKEN}": "x"},
    {f"{TOKEN}\xff": "x"},
    {"token-bin": f"{TOKEN}!"},
    {":path": f"/{TOKEN}\xff"},
    *({name: TOKEN} for name in (":method", ":scheme", "te", "content-type")),
    *({f"grpc-{name}": TOKEN} for name in ("timeout", "encoding", "accept-encoding")),
)


def test_bad_grpc_metadata_goes_nowhere(served):
    for headers in BAD_METADATA:
        exchange(served.client.address, *grpc_call(headers))
    exchange(served.client.address, MALFORMED["crlf"].encode())
    assert is_ready(served.client)
    assert TOKEN not in served.log()
    served.check_lines()


def test_a_stranger_cannot_flood_the_log(served):
    with grpc.insecure_channel(served.client.address) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        for _ in range(100):
            exchange(served.http, MALFORMED["nul"].encode())
            exchange(served.client.address, *grpc_call({"grpc-timeout": "x"}))
            with pytest.raises(grpc.RpcError):
                check(b"\xff" + TOKEN.encode(), timeout=30)
    records = [line for line in served.log().splitlines() if not line.startswith("  | ")]
    assert len(records) <= 4 * strangers.MAX_RECORDS and TOKEN not in served.log()
    assert "the last like this" in served.whole()


def test_the_log_says_how_many_records_it_left_out(monkeypatch):
    def passed():
        record = logging.LogRecord("asyncio", logging.ERROR, "", 0, "failed: %s", ("x",), None)
        return sieve.filter(record) and record.getMessage()

    sieve = strangers.StrangerFilter()
    assert sum(bool(passed()) for _ in range(25)) == strangers.MAX_RECORDS
    monkeypatch.setattr(strangers, "PERIOD_SECONDS", 0)
    assert passed() == "(15 like this were left out) failed: x"


def test_a_long_text_keeps_both_its_ends():
    lines = plain_text.marked_lines("\n".join(map(str, range(10_000))), "\n").split("\n")
    assert lines == [*map(str, range(300)), "... (9400 lines)", *map(str, range(9700, 10_000))]
    assert plain_text.marked_lines("é 中\n\tb") == "é 中\n  | \\tb"
