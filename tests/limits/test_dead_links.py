"""A link's shared memory goes with the link, and does not wait for the garbage collector."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

import stagemesh
from caps import capped
from meshes import Talk, eventually, replicas, texts
from unruly import write_unruly

pytestmark = pytest.mark.slow

HOLDING = {"uses": "unruly:holding", "output": "text"}


def pools(pid):
    count = 0
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            count += "stagemesh-pool" in os.readlink(descriptor)
    return count


@pytest.mark.parametrize(
    ("killed", "spared", "how"), [("a", "b", signal.SIGKILL), ("b", "a", signal.SIGSTOP)]
)
def test_a_dead_neighbours_pool_is_closed(tmp_path, killed, spared, how):
    def ready(stage):
        return [each.pid for each in replicas(client, stage) if each.state == "ready"]

    path = write_unruly(tmp_path, {"a": HOLDING, "b": HOLDING}, ["a b"])
    with stagemesh.launch(path) as client, capped(pid := ready(spared)[0], 100):
        before = pools(pid)
        assert texts(client.generate("abc", outputs=["b"])) == ["1"]
        assert pools(pid) > before
        victim = ready(killed)[0]
        talk = Talk()
        stream = client.generate(talk, outputs=["b"])
        talk.say("abc")
        next(stream)
        os.kill(victim, how)
        try:
            eventually(lambda: pools(pid) == before, 40)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim, signal.SIGKILL)
