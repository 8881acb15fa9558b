"""A coordinator of several processes, and clients of whichever of them a test chooses."""

import contextlib
import os
import re
from pathlib import Path

from http_kit import openai_client
from meshes import background, eventually, metric
from paths import SUPPORT
from raw_http import dial, head
from realtime_kit import connected
from stagemesh import Client

# As /proc/net/tcp has them.
_ESTABLISHED, _LISTENING = "01", "0A"


@contextlib.contextmanager
def two_processes(*pipelines, **options):
    path = pipelines[0].with_name("log")
    flags = ("--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--processes=2")
    env = os.environ | {"PYTHONPATH": str(SUPPORT)}
    with (
        path.open("w") as log,
        background("serve", *pipelines, *flags, stderr=log, env=env, **options) as process,
        contextlib.ExitStack() as stack,
    ):
        yield Mesh(process, path, stack)


class Mesh:
    def __init__(self, process, log, stack):
        self.process, self.log, self._stack = process, log, stack
        eventually(lambda: "ready: gRPC" in log.read_text() or process.poll() is not None, 60)
        assert process.poll() is None, log.read_text()
        self.address, self.http = re.search(r"gRPC on (.+), HTTP on (.+)", log.read_text()).groups()

    def children(self):
        """By title."""
        pid = self.process.pid
        pids = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        titles = [
            Path(f"/proc/{each}/cmdline").read_text().strip("\0").split("\0") for each in pids
        ]
        return [(title[-1], int(each)) for title, each in zip(titles, pids, strict=True)]

    def pid(self, number):
        return dict(self.children()).get(f"coordinator-{number}")

    def on(self, number, connect):
        """Connects until the kernel has chosen that process."""

        def attempt():
            before = self._sockets(number, _ESTABLISHED)
            with contextlib.ExitStack() as stack:
                made = connect(stack)
                if self._sockets(number, _ESTABLISHED) - before:
                    self._stack.push(stack.pop_all())
                    return made

        return eventually(attempt)

    def listens(self, number):
        return bool(self._sockets(number, _LISTENING))

    def _sockets(self, number, state):
        files = set()
        for each in Path(f"/proc/{self.pid(number)}/fd").glob("*"):
            with contextlib.suppress(OSError):
                files.add(os.readlink(each))
        ports = tuple(f":{int(each.split(':')[1]):04X}" for each in (self.address, self.http))
        table = "".join(each.read_text() for each in Path("/proc/net").glob("tcp*"))
        rows = (line.split() for line in table.splitlines())
        ours = (row for row in rows if row[1].endswith(ports) and row[3] == state)
        return {row[9] for row in ours if f"socket:[{row[9]}]" in files}

    def client(self, number):
        def connect(stack):
            (client := stack.enter_context(Client(self.address))).describe()
            return client

        return self.on(number, connect)

    def api(self, number):
        client = self.client(number)

        def connect(stack):
            (api := stack.enter_context(openai_client(client))).models.list()
            return api

        return self.on(number, connect)

    def socket(self, number):
        def connect(stack):
            (link := stack.enter_context(dial(self.http))).sendall(head(0, "/healthz", "GET"))
            assert link.recv(4096).endswith(b"ok\n")
            return link

        return self.on(number, connect)

    def call(self, number):
        client = self.client(number)

        def connect(stack):
            eventually(lambda: self.metric("stagemesh_live_sessions") == before)
            (call := stack.enter_context(connected(client, "test"))).until("session.created")
            return call

        before = self.metric("stagemesh_live_sessions")
        return self.on(number, connect)

    def metric(self, name, **labels):
        return metric(None, name, self.http, **labels)

    def wait_for(self, name, value):
        eventually(lambda: self.metric(name) == value)

    def disconnect(self):
        self._stack.close()
