import json
import socket
import wave

import pytest

from meshes import (
    background,
    cli,
    eventually,
    free_address,
    http_get,
    is_alive,
    is_ready,
    replicas,
    write_pipeline,
)
from stagemesh import Chunk, Client
from stagemesh_coordinator.cli.results import Results


@pytest.fixture
def pipeline(tmp_path):
    return write_pipeline(tmp_path, {"a": {}, "b": {"output": "text"}}, ["a b"])


def test_run_streams_text_and_writes_files(pipeline, tmp_path):
    (tmp_path / "in.png").write_bytes(b"a picture")
    out = tmp_path / "out"
    flags = ["--text", "héllo", "--image", tmp_path / "in.png", "--out", out]
    result = cli("run", pipeline, *flags, "--set", "stages.b.params.do=media")
    assert (result.returncode, result.stdout) == (0, "héllo\n")
    assert "first chunk" in result.stderr
    assert (out / "b.txt").read_text() == "héllo" and (out / "b.png").read_bytes() == b"a picture"
    with wave.open(str(out / "b.wav")) as audio:
        assert (audio.getframerate(), audio.readframes(9999)) == (8000, b"\0\x40" * 1600)


@pytest.mark.parametrize(("key", "mentioned"), [("prompt_tokens", False), ("reasoning", True)])
def test_run_mentions_data_that_it_did_not_show(key, mentioned):
    results = Results(None)
    results.add(Chunk(data={key: 1}, source="a"))
    assert results.notes() == ["a also sent data; --json shows it"] * mentioned


@pytest.mark.parametrize("reason", ["stop", "length"])
def test_run_says_that_an_output_was_cut(reason):
    results = Results(None)
    for chunk in (Chunk(finish_reason=reason, source="a"), Chunk(segment_end=True, source="a")):
        results.add(chunk)
    note = "a was cut short at a limit, so its output is not whole"
    assert results.notes() == [note] * (reason == "length")


def test_serve_status_run_and_stop(pipeline):
    address, http = free_address(), free_address()
    with (
        background("serve", pipeline, "--listen", address, "--http", http) as serve,
        Client(address) as client,
    ):
        eventually(lambda: is_ready(client))
        assert (http_get(http, "/healthz"), http_get(http, "/readyz")) == ("ok\n", "ready\n")
        status = json.loads(cli("status", "--address", address, "--json").stdout)
        [replica] = status["stages"]["b"]["replicas"]
        assert (replica["state"], replica["active_requests"]) == ("ready", 0)
        assert replica["address"] in cli("status", "--address", address).stdout

        result = cli("run", "--address", address, "--text", "x", "--param", "a.do=shout", "--json")
        assert json.loads(result.stdout)["outputs"]["b"]["text"] == "X"
        result = cli("run", "--address", address, "--text", "x", "--param", "a.do=digest")
        assert result.returncode == 1 and "INTERNAL in stage 'a'" in result.stderr

        serve.terminate()
        assert serve.wait(30) == 0 and not is_alive(replica["pid"])


def test_stages_and_coordinator_as_separate_commands(pipeline):
    address, a, b = (free_address() for _ in range(3))
    sets = [
        "--set",
        f"stages.a.address={a}",
        "--set",
        f"stages.b.address=localhost:{b.split(':')[1]}",
    ]
    with (
        background("coordinator", pipeline, *sets, "--listen", address, "--http", "127.0.0.1:0"),
        background("stage", pipeline, "a", "--listen", a) as stage,
        background("stage", pipeline, "b", "--listen", b),
        Client(address) as client,
    ):
        eventually(lambda: is_ready(client))
        assert [chunk.text for chunk in client.generate("x")] == ["x"]
        assert replicas(client, "a")[0].pid == stage.pid


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["run", "{}"], "nothing to send"),
        (["run", "--text", "x"], "either a PIPELINE or an --address"),
        (["run", "{}", "--audio", "missing.wav"], "missing.wav: No such file"),
        (["run", "{}", "--text", "x", "--param", "temperature=0"], "STAGE.NAME=VALUE"),
        (["check", "{}", "--set", "stages.a.replica=2"], "did you mean 'replicas'"),
        (["stage", "{}", "c"], "unknown stage 'c'"),
        (["coordinator", "{}"], "stage 'a' has no address"),
        (["serve", "{}", "--listen", "50051"], "HOST:PORT"),
    ],
)
def test_mistakes_exit_with_2(pipeline, args, words):
    result = cli(*(arg.format(pipeline) for arg in args))
    assert result.returncode == 2 and words in result.stderr and "Traceback" not in result.stderr


def test_a_port_in_use_is_an_error(pipeline):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        result = cli("serve", pipeline, "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    assert result.returncode == 1 and "already in use" in result.stderr
