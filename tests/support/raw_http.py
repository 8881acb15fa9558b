"""HTTP and WebSocket by hand, against a small mesh with short limits."""

import base64
import contextlib
import http.client
import json
import os
import socket
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import meshes
from caps import capped
from meshes import eventually, metric, serving, write_pipeline
from paths import SUPPORT

MIB = 1 << 20
CHAT = "/v1/chat/completions"
LIMITS = {"max_requests": 2, "client_timeout": 3, "stall_timeout": 3, "max_held_mb": 160}
# With no collector, memory that only a cycle keeps shows as a leak.
_MAIN = """
import gc
from stagemesh_coordinator.cli import main
from stagemesh_coordinator.http.openai.realtime import routes
routes.HEARTBEAT_SECONDS = {heartbeat}
gc.disable()
main()
"""


def server_fixtures(heartbeat=60, **limits):
    """After each test, the coordinator holds nothing and has logged no failure."""

    @pytest.fixture(scope="module")
    def running(tmp_path_factory):
        folder = tmp_path_factory.mktemp("doors")
        for module in ("door_stages.py", "http_stages.py"):
            (folder / module).symlink_to(SUPPORT / module)
        stages = {
            "answer": {"uses": "door_stages:answer", "output": "text"},
            "go_on": {"uses": "door_stages:go_on", "output": "text", "standalone": True},
            "hear": {"uses": "door_stages:hear", "output": "text", "standalone": True},
        }
        path = write_pipeline(folder, stages, limits=LIMITS | limits)
        command = [sys.executable, "-c", _MAIN.format(heartbeat=heartbeat)]
        with contextlib.ExitStack() as stack:
            log = stack.enter_context((folder / "log").open("w"))
            with mock.patch.object(meshes, "COMMAND", command):
                process, client = stack.enter_context(serving(path, stderr=log))
            address = client.describe().http_address
            yield SimpleNamespace(pid=process.pid, address=address, log=folder / "log")

    @pytest.fixture
    def server(running):
        with capped(running.pid, 500):
            yield running
            eventually(lambda: not held(running))
        assert "Traceback" not in running.log.read_text()

    return running, server


def held(server):
    return metric(None, "stagemesh_held_bytes", server.address) / MIB


def dial(address):
    host, port = address.split(":")
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    link.settimeout(60)
    link.connect((host, int(port)))
    return link


def head(length, path=CHAT, method="POST", **headers):
    """With no length, of a chunked body."""
    framing = {"Transfer_Encoding": "chunked"} if length is None else {"Content_Length": length}
    headers = {"Host": "localhost", "Content_Type": "application/json"} | framing | headers
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return f"{method} {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def chat(text, **more):
    return json.dumps({"messages": [{"role": "user", "content": text}], **more}).encode()


def begin(server, body, path=CHAT, method="POST", **headers):
    link = dial(server.address)
    link.sendall(head(len(body), path, method, **headers) + body)
    return link


def response_on(link):
    (response := http.client.HTTPResponse(link)).begin()
    return response


def outcome(link):
    """The status, and the error's message or else the body."""
    with link, response_on(link) as response:
        body = json.loads(response.read())
    return response.status, body["error"]["message"] if body.get("error") else body


def ask(server, body, path=CHAT, method="POST", **headers):
    return outcome(begin(server, body, path, method, **headers))


def frame(payload, first=0x81, claimed=None):
    """With a mask of zeros."""
    size = len(payload) if claimed is None else claimed
    length = bytes([0x80 | size]) if size < 126 else b"\xff" + size.to_bytes(8)
    return bytes([first]) + length + bytes(4) + payload


def event(type, **fields):
    return frame(json.dumps({"type": type, **fields}).encode())


class Socket:
    """It reads only when asked to, and answers the pings that it then comes to."""

    def __init__(self, address, eager=b""):
        self.link = dial(address)
        self.send = self.link.sendall
        key = base64.b64encode(os.urandom(16))
        self.send(
            b"GET /v1/realtime HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\n"
            b"Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
            b"Sec-WebSocket-Extensions: permessage-deflate\r\n"
            b"Sec-WebSocket-Key: %s\r\n\r\n%s" % (key, eager)
        )
        self._file = self.link.makefile("rb")
        while self._file.readline() != b"\r\n":
            pass
        self.until("session.created")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.link.close()

    def read(self):
        """An event. A close and a pong are given as events too."""
        first, size = self._file.read(2)
        if size > 125:
            size = int.from_bytes(self._file.read(2 if size == 126 else 8))
        data = self._file.read(size)
        if first == 0x89:
            self.send(frame(data, 0x8A))
            return self.read()
        if first == 0x88:
            return {"type": "close", "code": int.from_bytes(data[:2])}
        return {"type": "pong", "data": data} if first == 0x8A else json.loads(data)

    def until(self, type):
        while (got := self.read())["type"] != type:
            assert got["type"] not in ("error", "close"), got
        return got
