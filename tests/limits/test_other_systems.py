"""Clients without what Windows lacks, and servers without what macOS lacks.

tests/support/other_system takes it away from real processes. None of this runs on those systems.
"""

import json
import os
import subprocess
import sys
import tomllib

import psutil
import pytest
import yaml
from packaging.requirements import Requirement

import live_stages
from caps import capped
from meshes import (
    background,
    cli,
    eventually,
    is_alive,
    metric,
    replicas,
    serving,
    write_pipeline,
)
from paths import DATA, ROOT, SUPPORT
from stagemesh.limits import MIB

pytestmark = pytest.mark.slow


def like(system):
    path = os.pathsep.join(map(str, (SUPPORT / "other_system", SUPPORT)))
    env = os.environ | {"PYTHONPATH": path, "STAGEMESH_TEST_SYSTEM": system}
    if system == "windows":
        env |= {"PYTHONIOENCODING": "cp1252", "PYTHONWARNDEFAULTENCODING": "1"}
    return env


def python(system, *args):
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, env=like(system), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def on_windows(*args, status=0, **options):
    done = cli(*args, env=like("windows"), errors="replace", **options)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    stages = live_stages.STAGES | {"echo": {"output": "data", "standalone": True}}
    path = write_pipeline(tmp_path_factory.mktemp("systems"), stages, live_stages.EDGES)
    with serving(path, env=os.environ | {"PYTHONPATH": str(SUPPORT)}) as served:
        yield served


@pytest.fixture
def address(running):
    with capped(running[0].pid, 500):
        yield running[1].address


@pytest.mark.parametrize("system", ["windows", "macos"])
def test_both_clients_make_every_kind_of_call(address, system):
    done = python(system, SUPPORT / "every_call.py", address)
    assert (done.stdout, done.stderr) == ("done\n", "")


def test_the_commands_that_are_clients(address, tmp_path):
    mesh = "--address", address
    assert "talk" in on_windows("--help").stdout
    assert "ready" in on_windows("status", *mesh).stdout
    assert r"\u4e2d" in on_windows("run", *mesh, "--text", "中", "--out", tmp_path).stdout
    assert (tmp_path / "answer.txt").read_text("utf-8") == "You said: 中 "
    report = on_windows("bench", *mesh, "--text", "x", "--requests", 4, "--json")
    assert json.loads(report.stdout)["requests"] == 4
    flags = "--text", "x", "--listeners", 2, "--seconds", 1, "--ramp", 0
    on_windows("bench", *mesh, *flags, "--plot", tmp_path / "plot.svg")
    assert "<svg" in (tmp_path / "plot.svg").read_text("utf-8")


DEVICES = """
import threading, time, wave
PortAudioError = OSError
DEVICE = dict(index=0, default_samplerate=16000, max_input_channels=1, max_output_channels=1)
def query_devices(*which):
    return DEVICE if which else [DEVICE]
class RawOutputStream:
    active, latency, start, close = True, 0, dict, dict
    def __init__(self, rate, *_, callback):
        self.samplerate, self.callback = rate, callback
class RawInputStream(RawOutputStream):
    def start(self):
        threading.Thread(target=self.speak, daemon=True).start()
    def speak(self):
        with wave.open({question!r}) as file:
            while not time.sleep(0.02):
                self.callback(file.readframes(1600).ljust(3200, bytes(1)))
"""


def test_talk_with_a_stand_in_for_the_sound_card(address, tmp_path):
    devices = DEVICES.format(question=str(ROOT / "examples/question.wav"))
    (tmp_path / "sounddevice.py").write_text(devices)
    with (
        (tmp_path / "out").open("w") as out,
        background("talk", "--address", address, env=like("windows"), cwd=tmp_path, stdout=out),
    ):
        eventually(lambda: "assistant: You said" in (tmp_path / "out").read_text())


def test_check_finds_a_mistake_that_only_the_stages_code_shows(tmp_path):
    (tmp_path / "noisy.py").write_text("print('{')\nfrom live_stages import hear")
    path = write_pipeline(tmp_path, {"a": {"uses": "noisy:hear", "output": "text"}})
    assert json.loads(on_windows("check", path, "--json").stdout)["warnings"] == []
    done = on_windows("check", path, "--set", "stages.a.params.langage=fr", status=2)
    assert "did you mean 'language'" in done.stderr


def test_convert_and_deploy_write_utf8(tmp_path):
    assert "stages" in yaml.safe_load(on_windows("convert", DATA / "vllm_omni/dynin.yaml").stdout)
    setting = "--set", "stages.think.params.system_prompt=né 中"
    assert "né 中" in on_windows("convert", "voice", *setting, encoding="utf-8").stdout
    on_windows("deploy", "compose", "voice", *setting, "--out", tmp_path)
    assert (tmp_path / "docker-compose.yml").exists()
    printed = on_windows("deploy", "kubernetes", "voice", "--env", "A=né 中", encoding="utf-8")
    assert '"n\\u00e9 \\u4e2d"' in json.dumps(list(yaml.safe_load_all(printed.stdout)))


@pytest.mark.parametrize("command", ["serve", "run --text x", "verify --text x", "stage a"])
def test_serving_on_windows_is_refused(tmp_path, command):
    name, *flags = command.split()
    done = on_windows(name, write_pipeline(tmp_path, {"a": {"output": "text"}}), *flags, status=1)
    [line] = done.stderr.splitlines()
    assert "cannot be served on Windows" in line


def test_only_windows_is_installed_without_uvloop():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [marker] = [each.marker for each in map(Requirement, needs) if each.name == "uvloop"]
    systems = [marker.evaluate({"sys_platform": each}) for each in ("linux", "darwin", "win32")]
    assert systems == [True, True, False]


@pytest.fixture
def edge(tmp_path):
    stages = {"a": {"params": {"do": "ones"}}, "b": {"output": "data", "params": {"do": "hoard"}}}
    return write_pipeline(tmp_path, stages, ["a b"])


def test_macos_serves_over_plain_grpc_and_its_workers_die_with_it(edge):
    with serving(edge, env=like("macos")) as (process, client):
        with capped(process.pid, 500):
            [chunk] = client.generate("", params={"a": {"size": 20 * MIB, "n": 3}}, timeout=60)
            assert chunk.data["ranges"] == [[0, 0], [1, 1], [2, 2]]
            assert metric(client, "stagemesh_edge_bytes_total", transport="fragments") > 60 * MIB
            list(client.generate("", params={"a": {"do": "spawn"}, "b": {"do": "relay"}}))
        family = [each.pid for each in psutil.Process(process.pid).children(recursive=True)]
        assert {replica.pid for replica in replicas(client)} < set(family)
        process.kill()
        eventually(lambda: not any(map(is_alive, family)))


LAUNCH = """
import os, sys, stagemesh
from stagemesh.right_of_way import Seat, new_board
assert len(Seat.on(new_board(2), 1, 0).numbers)
with stagemesh.launch(sys.argv[1]) as client:
    [chunk] = client.generate("", params={"a": {"size": 5 << 20, "n": 2}}, timeout=60)
    assert chunk.data["ranges"] == [[0, 0], [1, 1]]
    print(*(stage.replicas[0].pid for stage in client.describe().stages), flush=True)
    os._exit(0)
"""


def test_macos_launches_a_mesh_that_dies_with_its_program(edge):
    workers = list(map(int, python("macos", "-c", LAUNCH, edge).stdout.split()))
    assert len(workers) == 2
    eventually(lambda: not any(map(is_alive, workers)))
