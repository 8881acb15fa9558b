import os
import subprocess
import sys

import pytest

from drivers import with_driver
from meshes import events, serving, write_pipeline
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.load import load_pipeline, parse_pipeline
from stagemesh.pipeline.placement import machine
from stagemesh.pipeline.placement.devices import Placement, place, place_replica, place_served
from stagemesh.pipeline.placement.machine import usable_cores

THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@pytest.fixture
def host(monkeypatch):
    def pretend(gpus=0, cores=8, physical=None, **env):
        monkeypatch.setattr(machine, "gpu_count", lambda: gpus)
        monkeypatch.setattr(machine, "usable_cores", lambda: cores)
        monkeypatch.setattr(machine, "physical_cores", lambda: physical or cores)
        for name in (*THREADS, "CUDA_VISIBLE_DEVICES", "GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
            monkeypatch.delenv(name, raising=False)
        for name, value in env.items():
            monkeypatch.setenv(name, value)

    return pretend


def pipeline(**devices):
    lines = [f"  {name}: {{uses: x, output: text, devices: {on}}}" for name, on in devices.items()]
    return parse_pipeline("\n".join(["stages:", *lines]), None)


def placed(variable, **devices):
    result = place(pipeline(**devices), devices)
    return [each.env[variable] for replicas in result.values() for each in replicas]


@pytest.mark.parametrize(("cores", "shares"), [(8, ["3", "3", "2"]), (2, ["1", "1", "1"])])
def test_cpu_replicas_share_the_cores(host, cores, shares):
    host(cores=cores)
    for variable in THREADS:
        assert placed(variable, a="[auto, cpu]", b="auto") == shares


def of_voice(*overrides, variable="OMP_NUM_THREADS", beside=()):
    pipelines = [load_pipeline("voice", overrides), *map(load_pipeline, beside)]
    stages = place_served(pipelines)["voice"]
    return [
        each.env.get(variable) for name in ("listen", "think", "speak") for each in stages[name]
    ]


@pytest.mark.parametrize(
    ("cores", "physical", "threads"),
    [(1, 1, "111"), (2, 2, "222"), (8, 4, "444"), (16, 12, "888"), (3, 32, "333"), (27, 27, "999")],
)
def test_stages_that_take_turns_pool_their_cores(host, cores, physical, threads):
    host(cores=cores, physical=physical)
    assert of_voice() == of_voice(variable="MKL_NUM_THREADS") == [*threads]


def test_what_works_at_the_same_time_keeps_its_own_cores(host):
    host()
    assert of_voice("stages.think.replicas=2") == [*"8448"]
    assert of_voice("stages.speak.uses=mine:Speaker") == [*"662"]
    assert of_voice(beside=["chat"]) == [*"666"]
    assert of_voice(variable="OPENBLAS_NUM_THREADS") == [*"332"]


def test_only_pooled_threads_stop_spinning_early(host):
    host()
    spins = of_voice("stages.speak.uses=mine:Speaker", variable="GOMP_SPINCOUNT")
    assert spins == ["2000", "2000", None]
    host(OMP_WAIT_POLICY="active")
    assert of_voice(variable="GOMP_SPINCOUNT") == [None] * 3
    host(OMP_NUM_THREADS="1")
    assert (of_voice(), of_voice(variable="GOMP_SPINCOUNT")) == ([*"111"], [None] * 3)


def test_two_threads_of_a_core_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 5})
    for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3", "4"]):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings)
    assert machine.physical_cores(tmp_path) == 3


def test_only_the_stages_started_here_count(host):
    host()
    env = {"CUDA_VISIBLE_DEVICES": "", **dict.fromkeys(THREADS, "8")}
    assert place(pipeline(a="auto", b=3), ["a"]) == {"a": [Placement("cpu", env)]}


def test_gpu_replicas_take_no_cores_from_cpu_replicas(host):
    host(gpus=1)
    assert placed("OMP_NUM_THREADS", a=0, b="cpu") == ["4", "8"]


def test_the_users_thread_counts_stand(host):
    host(OMP_NUM_THREADS="5", OPENBLAS_NUM_THREADS="2")
    assert [placed(variable, a="cpu") for variable in THREADS] == [["5"], ["5"], ["2"]]


def test_auto_goes_to_the_least_used_gpu(host):
    host(gpus=3)
    assert placed("CUDA_VISIBLE_DEVICES", a="[auto, auto, auto]", b=0, c="cpu") == [*"1200", ""]


def test_indices_are_into_the_visible_gpus(host):
    host(gpus=2, CUDA_VISIBLE_DEVICES="GPU-aa, 5,-1,2")
    assert placed("CUDA_VISIBLE_DEVICES", a=1, b="'1,0'") == ["5", "5,GPU-aa"]
    with pytest.raises(PipelineError, match="stage 'a' asks for GPU 2, but only 2 GPUs"):
        placed("CUDA_VISIBLE_DEVICES", a=2)


@pytest.mark.parametrize(("gpus", "listed"), [(2, ""), (0, "0,1")])
def test_hidden_or_absent_gpus(host, gpus, listed):
    host(gpus=gpus, CUDA_VISIBLE_DEVICES=listed)
    assert place_replica(pipeline(a="auto"), "a").device == "cpu"
    with pytest.raises(PipelineError, match="no GPU is visible"):
        place_replica(pipeline(a=0), "a")


def test_a_replica_alone_gets_every_core(host):
    host(gpus=2)
    two = pipeline(talk="[7, 1]", other="cpu")
    env = {"CUDA_VISIBLE_DEVICES": "1", **dict.fromkeys(THREADS, "8")}
    assert place_replica(two, "talk", 1) == Placement("cuda", env, needs_gpu=True)
    with pytest.raises(PipelineError, match="no replica 2"):
        place_replica(two, "talk", 2)
    with pytest.raises(PipelineError, match="did you mean 'talk'"):
        place_replica(two, "tal")


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "350000 100000"}, 3),
        ("4:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("status", "expected"), [(0, "['0', '1', '2']"), (100, "[]")])
def test_gpus_are_counted_by_the_driver(tmp_path, status, expected):
    env = with_driver(tmp_path, status, gpus=3)
    code = "from stagemesh.pipeline.placement.machine import visible_gpus; print(visible_gpus())"
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert output.strip() == expected


def test_stages_on_one_gpu_load_one_after_another(tmp_path):
    log = tmp_path / "log"
    stage = {"uses": "stages:SlowToLoad", "output": "text", "devices": 0}
    path = write_pipeline(tmp_path, {name: stage | {"args": {"log": str(log)}} for name in "ab"})
    with serving(path, env=with_driver(tmp_path, gpus=3)):
        assert events(log) == ["loading-on-cuda", "loaded"] * 2


def test_stages_on_one_gpu_share_a_board_for_their_right_of_way(tmp_path):
    stage = {"uses": "stages:mark", "output": "data"}
    stages = {name: stage | {"devices": gpu} for name, gpu in zip("abc", (0, 1, 0), strict=True)}
    path = write_pipeline(tmp_path, stages, [{"from": "a", "to": "b"}, {"from": "b", "to": "c"}])
    with serving(path, env=with_driver(tmp_path, gpus=3)) as (_, client):
        chunks = [each for each in client.generate("go", outputs=list("abc")) if each.data]
    assert {e.source: e.data["marks"] for e in chunks} == {"a": [1], "b": None, "c": [1, 3]}


def test_vllm_loads_first_on_its_gpu(tmp_path):
    stage = {"uses": "stages:SlowToLoad", "output": "text", "devices": 0}
    logs = {name: {"args": {"log": str(tmp_path / name)}} for name in "ab"}
    stages = {"a": stage | logs["a"], "b": stage | logs["b"] | {"engine": "vllm"}}
    with serving(write_pipeline(tmp_path, stages), env=with_driver(tmp_path)):
        assert (tmp_path / "b").stat().st_mtime < (tmp_path / "a").stat().st_mtime


def test_a_container_is_told_its_share(host):
    host(gpus=1, STAGEMESH_GPU_SHARE="0.46")
    placement = place_replica(pipeline(a="auto"), "a")
    assert (placement.gpu_share, placement.engine) == (0.46, "vllm")
    host(gpus=1, STAGEMESH_GPU_SHARE="46")
    with pytest.raises(PipelineError, match="STAGEMESH_GPU_SHARE must be a number"):
        place_replica(pipeline(a="auto"), "a")
