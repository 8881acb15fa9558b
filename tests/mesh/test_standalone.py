"""Standalone stages: ordinary requests never meet them, and the mesh can do without them."""

import os
import re
import signal
from importlib.util import find_spec
from pathlib import Path

import grpc
import pytest

from http_kit import openai_client, user
from meshes import (
    background,
    cli,
    eventually,
    failure,
    free_address,
    http_get,
    mesh_fixture,
    replicas,
    texts,
    write_pipeline,
)
from paths import ROOT
from stagemesh import Audio, Chunk, Client

APART = {"output": "data", "standalone": True}
running, mesh = mesh_fixture(
    {
        "main": {"output": "text"},
        "side": {"uses": "stages:shout", **APART},
        "chats": {"uses": "live_stages:answer", **APART, "output": "text"},
        "detect": {"uses": "detector", **APART},
        "broken": {"uses": "stages:no_such_stage", **APART},
        "far": {"address": free_address(), **APART},
    }
)


def is_serving(client):
    stream = client.generate("hi")
    assert [(chunk.source, chunk.text) for chunk in stream] == [("main", "hi")]
    assert [each.stage for each in stream.summary.stages] == ["main"]
    return http_get(client.describe().http_address, "/readyz")


def test_only_an_entry_reaches_one(mesh):
    assert texts(mesh.generate("hi", entry="side")) == ["HI"]
    assert is_serving(mesh)
    # As for a pipeline with one output, which names no speaker.
    assert cli("run", "--address", mesh.address, "--text", "hi").stdout == "hi\n"


def test_one_that_chats_does_not_take_the_pipelines_chats(mesh):
    answer = openai_client(mesh).chat.completions.create(model="any", messages=[user("hi")])
    assert answer.choices[0].message.content == "hi"


@pytest.mark.parametrize(("stage", "why"), [("broken", "no_such_stage"), ("far", "unreachable")])
def test_one_that_is_not_there_says_why(mesh, stage, why):
    error = failure(mesh.generate("hi", entry=stage))
    assert (error.code, error.stage) == (grpc.StatusCode.UNAVAILABLE, stage)
    assert why in error.message


def test_one_that_dies_comes_back_and_the_mesh_stays_ready(mesh):
    [victim] = replicas(mesh, "side")
    os.kill(victim.pid, signal.SIGKILL)

    def is_back():
        assert is_serving(mesh)
        return any(r.state == "ready" and r.pid != victim.pid for r in replicas(mesh, "side"))

    eventually(is_back)
    assert texts(mesh.generate("hi", entry="side")) == ["HI"]


@pytest.mark.skipif(not find_spec("silero_vad"), reason="needs silero-vad")
def test_the_detector_hears_a_question_without_torch(mesh):
    question = Chunk(audio=Audio.from_file(ROOT / "examples/question.wav"))
    events = [chunk.data["event"] for chunk in mesh.generate(question, entry="detect")]
    assert events == ["speech", "pause", "end"]
    libraries = Path(f"/proc/{replicas(mesh, 'detect')[0].pid}/maps").read_text()
    assert "soxr" in libraries and "libtorch" not in libraries and "tokenizers" not in libraries


def test_a_coordinator_needs_no_address_for_one(tmp_path):
    worker, address, log = free_address(), free_address(), tmp_path / "log"
    stages = {"main": {"output": "text", "address": worker}, "side": APART}
    path = write_pipeline(tmp_path, stages | {"far": {"address": free_address(), **APART}})
    flags = ("--listen", address, "--http", "127.0.0.1:0")
    with (
        log.open("w") as file,
        background("stage", path, "main", "--listen", worker),
        background("coordinator", path, *flags, stderr=file),
        Client(address) as client,
    ):
        eventually(lambda: "far is not ready: 127.0.0.1" in log.read_text())
        assert "serving without side: it has no address" in log.read_text()
        assert is_serving(client)
        # Or it would count as down, for a program that waits for every stage and for the alerts.
        assert [stage.name for stage in client.describe().stages] == ["main", "far"]
        metrics = http_get(client.describe().http_address, "/metrics")
        assert set(re.findall(r'stage_replicas{.*stage="(\w+)"', metrics)) == {"main", "far"}
        assert "no address" in failure(client.generate("hi", entry="side")).message
