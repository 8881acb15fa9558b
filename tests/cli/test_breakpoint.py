"""`breakpoint()` in a stage, through a real terminal."""

import os
import select
import subprocess
import sys
import time

import pytest

from meshes import (
    background,
    cli,
    eventually,
    failure,
    free_address,
    replicas,
    serving,
    texts,
    write_pipeline,
)

CODE = """
import asyncio
from stagemesh import Chunk

def pause(text):
    breakpoint()
    return text

async def stop(request):
    async for chunk in request.inputs:
        if chunk.text == "thread":
            await asyncio.to_thread(pause, chunk.text)
        else:
            breakpoint()
        yield chunk
"""


class Terminal:
    def __init__(self):
        self.master, self.slave = os.openpty()
        self.seen = b""

    def expect(self, text):
        def has_come():
            if select.select([self.master], [], [], 0)[0]:
                self.seen += os.read(self.master, 1 << 16)
            return text.encode() in self.seen

        eventually(has_come)
        self.seen = self.seen.partition(text.encode())[2]

    def type(self, line):
        self.expect("(Pdb) ")
        os.write(self.master, line.encode() + b"\n")

    def debug(self):
        self.type("p chunk.text.upper()")
        self.expect("'HELLO'")
        self.type("!chunk.text = 'changed'")
        self.type("continue")


@pytest.fixture
def terminal():
    made = Terminal()
    yield made
    os.close(made.master)
    os.close(made.slave)


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    (tmp_path / "stopping.py").write_text(CODE)
    return write_pipeline(tmp_path, {"a": {"uses": "stopping:stop", "output": "text"}})


def test_under_run(pipeline, terminal):
    options = {"stdin": terminal.slave, "stdout": subprocess.PIPE}
    with background("run", pipeline, "--text", "hello", **options) as run:
        terminal.debug()
        assert run.communicate(timeout=60)[0] == b"changed\n"


def test_under_launch(pipeline, terminal):
    code = (
        f"import stagemesh\nwith stagemesh.launch({str(pipeline)!r}) as client:\n"
        "    print([chunk.text for chunk in client.generate('hello', timeout=60)])"
    )
    options = {"stdin": terminal.slave, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **options) as program:
        terminal.debug()
        assert program.communicate(timeout=60)[0] == b"['changed']\n"


def test_under_stage(pipeline, terminal):
    address = free_address()
    flags = ("--set", f"stages.a.address={address}")
    with (
        background("stage", pipeline, "a", "--listen", address, stdin=terminal.slave),
        serving(pipeline, *flags, command="coordinator") as (_, client),
    ):
        stream = client.generate("hello")
        terminal.debug()
        assert texts(stream) == ["changed"]


def test_time_at_the_prompt_is_no_stall(pipeline, terminal):
    with serving(pipeline, "--set", "limits.stall_timeout=1", stdin=terminal.slave) as (_, client):
        [before] = replicas(client)
        stream = client.generate("thread")
        terminal.type("p text")
        time.sleep(2.5)
        terminal.type("continue")
        assert texts(stream) == ["thread"]

        stream = client.generate("hello")
        terminal.type("p 1")
        time.sleep(15)  # Longer than a silent worker is left alive.
        terminal.debug()
        assert texts(stream) == ["changed"] and replicas(client)[0].pid == before.pid


def test_two_replicas_take_turns_and_quitting_fails_one_request(pipeline, terminal):
    with serving(pipeline, "--set", "stages.a.replicas=2", stdin=terminal.slave) as (_, client):
        eventually(lambda: [each.state for each in replicas(client)] == ["ready"] * 2)
        streams = [client.generate("hello") for _ in range(2)]
        for _ in streams:
            terminal.debug()
        assert list(map(texts, streams)) == [["changed"]] * 2
        stream = client.generate("hello")
        terminal.type("quit")
        assert "BdbQuit" in failure(stream).message


def test_without_a_terminal_it_is_logged_and_skipped(pipeline):
    result = cli("run", pipeline, "--text", "hello", stdin=subprocess.DEVNULL)
    assert (result.returncode, result.stdout) == (0, "hello\n")
    assert "stopping.py:14: there is no terminal" in result.stderr
