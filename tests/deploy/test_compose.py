"""Meshes under a real `docker compose`."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
from grpc import StatusCode

from containers import Project, program, query, require_compose, run
from meshes import eventually, failure, replicas, texts, write_pipeline
from paths import ROOT, SUPPORT
from stagemesh import Audio, Chunk, Client

pytestmark = pytest.mark.timeout(1200)

ENDLESS = {"a": {"do": "count", "pause": 0.01}}


def installed_wheel(folder):
    """The command of a stagemesh that knows nothing of the checkout."""
    uv = shutil.which("uv", path=os.path.dirname(sys.executable)) or program("uv")
    run(uv, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return ["env", f"PYTHONPATH={folder / 'site'}", sys.executable, "-m", "stagemesh_coordinator"]


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    require_compose()
    folder = tmp_path_factory.mktemp("compose")
    mine = folder / "my $tages"
    mine.mkdir()
    shutil.copy(SUPPORT / "stages.py", mine)
    (folder / "note.txt").write_text("mounted")
    path = write_pipeline(mine, {"a": {}, "b": {"output": "text"}}, ["a b"])
    flags = ("--env", "PRICE=$5", "--mount", "note.txt:/data/note.txt:ro", "--out", "project")
    run(*installed_wheel(folder), "deploy", "compose", path, *flags, cwd=folder)
    text = (folder / "project/docker-compose.yml").read_text()
    assert str(ROOT) not in text and "./deploy/source" in text
    with Project(folder / "project/docker-compose.yml").running() as project:
        yield project


def ready(project, stage):
    return [each for each in replicas(project.client, stage) if each.state == "ready"]


def scale(project, count):
    project.compose("up", "--detach", "--scale", f"b={count}", "b")
    states = ["ready"] * count
    eventually(lambda: [each.state for each in replicas(project.client, "b")] == states, 120)


def busy_container(project):
    [busy] = [each.address for each in replicas(project.client, "b") if each.active_requests]
    for container in project.containers("b"):
        [network] = container["NetworkSettings"]["Networks"].values()
        if busy == f"{network['IPAddress']}:50052":
            return container["Id"]
    pytest.fail(f"no container is at {busy}")


def test_a_large_tensor_crosses_the_containers(light):
    tensor = np.random.default_rng(0).integers(0, 256, 64_000_000, np.uint8)
    stream = light.client.generate(Chunk(data={"x": tensor}), params={"b": {"do": "digest"}})
    assert texts(stream) == [hashlib.sha256(tensor).hexdigest()]
    between = 'sum(stagemesh_edge_bytes_total{stage="a", to="b"}) >= 64e6'
    eventually(lambda: query(light.addresses["PROMETHEUS"], between), 60)


def test_stages_get_the_users_environment_and_mounts(light):
    [chunk] = light.client.generate("", params={"b": {"do": "environment", "names": ["PRICE"]}})
    assert chunk.data == {"PRICE": "$5"}
    assert light.compose("exec", "-T", "a", "cat", "/data/note.txt") == "mounted"


def test_the_project_is_closed_to_strangers(light):
    with Client(light.addresses["GRPC"], token="") as stranger:
        assert failure(stranger.generate("")).code is StatusCode.UNAUTHENTICATED
    for service in ("coordinator", "a", "prometheus"):
        assert light.compose("exec", "-T", service, "id", "-u") != "0\n"
        [container] = light.containers(service)
        assert container["State"]["Health"]["Status"] == "healthy"
        published = [each or [] for each in container["NetworkSettings"]["Ports"].values()]
        hosts = {port["HostIp"] for each in published for port in each}
        assert hosts == (set() if service == "a" else {"127.0.0.1"})
    assert light.compose("exec", "-T", "prometheus", "ls", "/run/stagemesh") == "client\n"


def test_the_coordinator_can_encode_audio_and_has_no_torch(light):
    find = "import av, importlib.util as u; print(u.find_spec('torch'))"
    assert light.compose("exec", "-T", "coordinator", "python3", "-c", find) == "None\n"


def test_new_replicas_take_traffic_and_are_scraped(light):
    [before], token = light.containers("coordinator"), light.token()
    with light.client.generate("", params=ENDLESS) as earlier:
        next(earlier)
        scale(light, 3)
        with (
            light.client.generate("", params=ENDLESS) as second,
            light.client.generate("", params=ENDLESS) as third,
        ):
            next(second), next(third)
            assert [each.active_requests for each in ready(light, "b")] == [1, 1, 1]
        assert [next(earlier).token_ids[0] for _ in range(50)] == list(range(1, 51))
    eventually(lambda: light.scraped() == ["", "a", "b", "b", "b"], 60)
    assert light.containers("coordinator")[0]["State"]["Pid"] == before["State"]["Pid"]
    assert light.token() == token


@pytest.mark.parametrize("fault", ["killed", "cut off"])
def test_a_lost_container_fails_only_its_own_requests(light, fault):
    scale(light, 3)
    eventually(lambda: not any(each.active_requests for each in replicas(light.client)))
    network = f"{light.name}_default"
    harm, heal = {
        "killed": (["kill"], ["start"]),
        "cut off": (
            ["network", "disconnect", network],
            ["network", "connect", "--alias=b", network],
        ),
    }[fault]
    doomed = light.client.generate("", params=ENDLESS, timeout=120)
    next(doomed)
    victim = busy_container(light)
    with light.client.generate("", params=ENDLESS) as spared:
        next(spared)
        run("docker", *harm, victim)
        harmed_at = time.monotonic()
        error = failure(doomed)
        assert (error.code, error.stage) == (StatusCode.UNAVAILABLE, "b")
        assert [next(spared).token_ids[0] for _ in range(50)] == list(range(1, 51))
    # It has left DNS, so it is forgotten rather than retried for ever.
    eventually(lambda: len(replicas(light.client, "b")) == 2)
    assert [texts(light.client.generate("x")) for _ in range(4)] == [["x"]] * 4
    if fault == "cut off":  # The producer's link to it has as long to notice as the coordinator's.
        time.sleep(max(0, harmed_at + 10 - time.monotonic()))
    run("docker", *heal, victim)
    eventually(lambda: len(ready(light, "b")) == 3, 120)
    assert [texts(light.client.generate("x")) for _ in range(6)] == [["x"]] * 6


def test_a_stopped_container_finishes_its_requests(light):
    scale(light, 3)
    eventually(lambda: not any(each.active_requests for each in replicas(light.client)))
    with light.client.generate("", params=ENDLESS) as stream:
        next(stream)
        victim = busy_container(light)
        stopping = subprocess.Popen(["docker", "stop", "--timeout=50", victim])
        eventually(lambda: len(ready(light, "b")) == 2)
        assert [next(stream).token_ids[0] for _ in range(300)] == list(range(1, 301))
        assert stopping.poll() is None
    assert stopping.wait(60) == 0
    assert json.loads(run("docker", "inspect", victim))[0]["State"]["ExitCode"] == 0


@pytest.mark.models
@pytest.mark.timeout(3600)
@pytest.mark.skipif(
    not os.environ.get("STAGEMESH_TEST_VOICE_IMAGE"), reason="make test-voice-image"
)
def test_the_voice_pipeline_from_the_root_file(tmp_path):
    require_compose()
    # The Hub is reached as this machine reaches it.
    hub = {"environment": [name for name in os.environ if name.startswith("HF_HUB_")]}
    override = tmp_path / "override.yml"
    override.write_text(json.dumps({"services": dict.fromkeys(("listen", "think", "speak"), hub)}))
    with Project(ROOT / "docker-compose.yml", override).running() as project:
        question = Chunk(audio=Audio.from_file(ROOT / "examples/question.wav"))
        chunks = list(project.client.generate(question, params={"think": {"max_tokens": 24}}))
        said = {s: "".join(c.text for c in chunks if c.source == s) for s in ("listen", "think")}
        print(said)
        assert "about the ocean" in said["listen"] and said["think"].strip()
        seconds = sum(len(c.audio.samples()) / c.audio.sample_rate for c in chunks if c.audio)
        eventually(lambda: project.scraped() == ["", "detect", "listen", "speak", "think"], 60)
        made = 'stagemesh_stage_audio_seconds_total{stage="speak"} > 0'
        [(_, counted)] = eventually(lambda: query(project.addresses["PROMETHEUS"], made), 60)
        assert counted == pytest.approx(seconds)
