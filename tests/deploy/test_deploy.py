"""What `stagemesh deploy` writes. test_compose.py and test_kubernetes.py run it."""

import json
import os
import shutil

import pytest
import yaml

from containers import require_compose, run
from meshes import write_pipeline
from paths import ROOT
from stagemesh.pipeline.load import load_pipeline
from stagemesh_coordinator.cli import main
from stagemesh_coordinator.deploy import compose, plan

SINK = {"output": "text"}


def project(folder, pipeline, *flags):
    assert main(["deploy", "compose", str(pipeline), "--out", str(folder), *flags]) == 0
    base, gpu = (folder / f"docker-compose{part}.yml" for part in ("", ".gpu"))
    services = (yaml.safe_load(path.read_text())["services"] for path in (base, gpu))
    return *services, load_pipeline(folder / "deploy/pipeline.yaml")


def test_the_root_files_are_the_output_for_voice():
    files = compose.project(load_pipeline("voice"), plan.Options({}, {}, [], 30), ROOT)
    for name, text in files.items():
        assert (ROOT / name).read_text() == text, "run `stagemesh deploy compose voice` at the root"


def test_compose_reads_the_root_files():
    require_compose()
    files = ("-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml")
    env = {**os.environ, "THINK_GPU": "3"}
    text = run("docker", "compose", *files, "config", "--format=json", cwd=ROOT, env=env)
    services = json.loads(text)["services"]
    gpus = {
        name: service["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"]
        for name, service in services.items()
        if "deploy" in service
    }
    assert gpus == {"listen": ["0"], "think": ["3"]}
    assert set(services["think"]["depends_on"]) == {"tokens", "image.models", "listen"}
    assert services["coordinator"]["image"] == services["tokens"]["image"] == "stagemesh-voice-base"
    assert services["tokens"]["build"]["args"]["EXTRA"] == "base"
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert all(
            os.path.isfile(v["source"]) for v in service.get("volumes", ()) if v["type"] == "bind"
        )


def test_the_coordinator_is_given_the_folder_of_voices(tmp_path):
    (tmp_path / "mine").mkdir()
    services, _, _ = project(tmp_path, "voice", f"--voices={tmp_path / 'mine'}")
    bind = {"type": "bind", "source": "./mine", "target": "/voices", "read_only": False}
    assert [name for name, each in services.items() if bind in each.get("volumes", ())] == [
        "coordinator"
    ]
    assert "--voices=/voices" in services["coordinator"]["command"]


def test_the_coordinator_is_given_its_processes(tmp_path):
    services, _, _ = project(tmp_path, "voice", "--processes=3")
    given = [name for name, each in services.items() if "--processes=3" in each.get("command", ())]
    assert given == ["coordinator"]


def test_each_choice_of_gpus_is_a_service_under_one_dns_name(tmp_path):
    flags = ('--set=stages.think.devices=["2,3", "4,5", "4,5"]', "--set=stages.listen.devices=1")
    flags += (
        "--set=stages.think.engine=vllm",
        "--set=stages.think.args.gpu_memory_utilization=0.4",
    )
    services, gpus, inside = project(tmp_path, "voice", *flags)
    ids = {n: s["deploy"]["resources"]["reservations"]["devices"][0] for n, s in gpus.items()}
    assert {name: each["device_ids"] for name, each in ids.items()} == {
        "listen": ["1"],
        "think": ["2", "3"],
        "think.1": ["4", "5"],
    }
    assert services["think.1"]["networks"]["default"]["aliases"] == ["think"]
    assert services["think.1"]["deploy"] == {"replicas": 2} and "deploy" not in services["think"]
    assert services["think"]["image"] == services["image.vllm"]["image"]
    assert services["image.vllm"]["build"]["args"]["EXTRA"] == "vllm"
    assert [s.devices for s in inside.stages.values()] == [("auto",), ("0,1",), ("cpu",), ("cpu",)]
    assert inside.stages["detect"].standalone and "detect" in services


def test_services_that_may_share_a_gpu_load_one_after_another(tmp_path):
    devices = {"a": 0, "b": 1, "c": 0, "d": "1,2", "e": "auto", "f": 3}
    stages = {name: {**SINK, "model": "org/name", "devices": on} for name, on in devices.items()}
    _, gpus, _ = project(tmp_path / "out", write_pipeline(tmp_path, stages))
    waits = {name: "".join(service.get("depends_on", ())) for name, service in gpus.items()}
    assert waits == {"a": "", "b": "", "c": "a", "d": "b", "e": "abcd", "f": "e"}
    assert gpus["c"]["depends_on"] == {"a": {"condition": "service_healthy"}}


def test_vllm_services_divide_the_gpus_that_they_surely_share(tmp_path):
    vllm = {**SINK, "uses": "chat", "model": "org/name", "engine": "vllm"}
    stages = {
        "a": vllm | {"engine": "auto", "devices": 0},  # Its image has no vLLM.
        "b": vllm | {"devices": 0},
        "c": vllm | {"devices": 0},
        "d": vllm | {"replicas": 2},
        "e": vllm,
    }
    _, gpus, _ = project(tmp_path / "out", write_pipeline(tmp_path, stages))
    needs, share = "STAGEMESH_NEEDS_GPU=1", "STAGEMESH_GPU_SHARE="
    assert {name: service.get("environment") for name, service in gpus.items()} == {
        "a": [needs],
        "b": [needs, f"{share}0.41"],
        "c": [needs, f"{share}0.41"],
        "d": [f"{share}0.46"],
        "e": None,
    }
    assert "".join(gpus["a"]["depends_on"]) == "bcde"


def test_any_stage_name_gets_a_host_of_its_own(tmp_path):
    names = ["coordinator", "Prometheus", "a_b", "a-b", "x" * 63, "x" * 62, "no"]
    path = write_pipeline(tmp_path, dict.fromkeys(names, SINK))
    services, gpus, inside = project(tmp_path, path)
    assert len(services) == len(names) + 4 and not gpus
    for name, stage in inside.stages.items():
        assert services[stage.addresses[0].split(":")[0]]["command"][2] == name


def test_own_images_checkpoints_and_remote_stages(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/voice.onnx").touch()
    stages = {
        "folder": {"uses": "installed:Stage", "model": "weights", **SINK},
        "file": {"uses": "piper", "model": "weights/voice.onnx", **SINK},
        "far": {"address": "far.example:1", **SINK},
    }
    path = write_pipeline(tmp_path, stages)
    services, _, inside = project(tmp_path, path, "--image", "folder=mine:1", "--env", "KEY")
    assert services["folder"]["image"] == "mine:1" and "pull_policy" not in services["folder"]
    assert "KEY" in services["file"]["environment"] and "far" not in services
    assert {name: stage.model for name, stage in inside.stages.items()} == {
        "folder": "/checkpoint/weights",
        "file": "/checkpoint/weights/voice.onnx",
        "far": None,
    }
    for name in ("folder", "file"):
        mount = services[name]["volumes"][-1]
        assert (mount["source"], mount["target"]) == ("./weights", "/checkpoint/weights")
    assert inside.stages["far"].addresses == ("far.example:1",)


def test_only_our_own_files_are_overwritten(tmp_path, capsys):
    project(tmp_path, "voice")
    assert "chat" in project(tmp_path, "chat")[2].name
    shutil.rmtree(tmp_path / "deploy")
    (tmp_path / "docker-compose.gpu.yml").write_text("mine")
    assert main(["deploy", "compose", "voice", "--out", str(tmp_path)]) == 2
    assert "docker-compose.gpu.yml is not stagemesh's" in capsys.readouterr().err
    assert (tmp_path / "docker-compose.gpu.yml").read_text() == "mine"
    assert not (tmp_path / "deploy").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("compose --image thnik=x", "did you mean 'think'"),
        ("compose --image think=", "--image takes"),
        ("compose --env 1=2", "is not a name"),
        ("compose --env STAGEMESH_TOKEN=x", "never written to a file"),
        ("compose --mount nothing:/x", "no file or folder nothing"),
        ("compose --mount .:relative", "--mount takes"),
        ("compose --mount .:/x --mount ..:/x/", "the same path"),
        ("compose --coordinators 3", "is for `stagemesh deploy kubernetes`"),
        ("compose --set stages.think.address=127.0.0.1:1", "no container can reach"),
        ("compose --set stages.think.devices=[cpu,0]", "same number of GPUs"),
        ("compose --set stages.think.uses=absent:Stage", "--image think=IMAGE"),
        ("compose --out /dev/null/x", "cannot write"),
        ("kubernetes --set stages.think.uses=absent:Stage", "--image think=IMAGE"),
        ("kubernetes --mount /host:/x", "PersistentVolumeClaim"),
    ],
)
def test_mistakes_are_named_and_write_nothing(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    target, *flags = words.split()
    assert main(["deploy", target, "voice", *flags]) == 2
    out, err = capsys.readouterr()
    assert cause in err and not out and not list(tmp_path.iterdir())
