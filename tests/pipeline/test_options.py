"""`plugin`, `limits`, memory fractions, `--model` and `--cpu`."""

import json

import pytest

from stagemesh.pipeline.dump import dump_pipeline
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.load import load_pipeline, parse_pipeline
from stagemesh.pipeline.placement import gpu_memory, machine
from stagemesh.pipeline.placement.devices import place
from stagemesh.pipeline.spec import CodeSpec
from stagemesh_coordinator.cli import main
from stagemesh_coordinator.cli.commands import check


def stages(*each):
    lines = [f"  s{n}: {{uses: chat, output: text, {keys}}}" for n, keys in enumerate(each)]
    return "\n".join(["stages:", *lines])


def share(fraction, more="devices: 0"):
    return f"args: {{gpu_memory_utilization: {fraction}}}, {more}"


def test_a_plugin_is_dumped_fingerprinted_and_looked_for(capsys):
    plugins = ("null", "gone:Steer", "{uses: gone:Steer, args: {by: 2}}")
    loaded = [parse_pipeline(stages(f"plugin: {each}")) for each in plugins]
    assert loaded[2].stages["s0"].plugin == CodeSpec("gone:Steer", {"by": 2})
    assert [parse_pipeline(dump_pipeline(each)) for each in loaded] == loaded
    assert len({fingerprint(each, "s0") for each in loaded}) == 3
    assert main(["check", "chat", "--set", "stages.chat.plugin=gone:Steer"]) == 2
    assert "no module 'gone'" in capsys.readouterr().err


def test_limits():
    limits = load_pipeline("chat").limits
    assert (limits.stall_timeout, limits.max_request_mb) == (300, 4096)
    pipeline = load_pipeline("chat", ["limits={stall_timeout: 0.25, max_request_mb: 2}"])
    limits = parse_pipeline(dump_pipeline(pipeline)).limits
    assert (limits.stall_timeout, limits.max_request_mb) == (0.25, 2)


@pytest.mark.parametrize("value", ["0", "-1", ".nan", ".inf", "true", "5s"])
def test_a_stall_timeout_is_some_seconds(value):
    with pytest.raises(PipelineError, match="number of seconds"):
        load_pipeline("chat", [f"limits.stall_timeout={value}"])


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (stages(share(0.33), share(0.56), share(0.11)), None),
        (stages(share(0.6), share(0.6, "devices: 1"), share(0.6, "devices: cpu")), None),
        (stages(share(0.6), share(0.6, "devices: 0, address: 'far:1'")), None),
        (stages(share(0.6, "replicas: 2")), None),
        (stages(share(0.6), share(0.5, "devices: '1,0'")), ":3: `gpu_memory_utilization` adds up"),
        (
            stages(share(0.4, "devices: 1, replicas: 3")),
            "1.2 on GPU 1, more than 1: 's0' takes 3 x",
        ),
        (stages(share(0.1), "engine: vllm, devices: 0"), None),
        (stages(share(0.95), "engine: vllm, devices: 0"), "'s0' takes 0.95"),
        (stages(share(90)), ":2: stage 's0': `gpu_memory_utilization` must be a number"),
    ],
)
def test_check_refuses_fractions_that_overfill_a_gpu(tmp_path, capsys, monkeypatch, text, error):
    monkeypatch.setattr(check, "_is_worth_importing", lambda *_: False)  # Each would load torch.
    (tmp_path / "p.yaml").write_text(text)
    assert main(["check", str(tmp_path / "p.yaml"), "--json"]) == (2 if error else 0)
    assert not error or error in json.loads(capsys.readouterr().out)["error"]
    assert main(["check", str(tmp_path / "p.yaml"), "--cpu"]) == (2 if "90" in text else 0)


def test_placement_finds_room_for_auto_stages_or_refuses(monkeypatch):
    monkeypatch.setattr(machine, "visible_gpus", lambda: ["0", "1"])
    auto = "devices: auto"
    pipeline = parse_pipeline(stages(*(share(each, auto) for each in (0.9, 0.2, 0.5, 0.5))))
    placed = place(pipeline, ["s0", "s1", "s2"])
    assert [each.env["CUDA_VISIBLE_DEVICES"] for (each,) in placed.values()] == ["0", "1", "1"]
    with pytest.raises(PipelineError, match=r"adds up to 1\.4 on GPU 0"):
        place(pipeline, pipeline.stages)


def test_model_and_cpu_work_on_a_pipeline_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    (tmp_path / "p.yaml").write_text(stages("model: a/b, devices: [0, 1]", "model: a/codec"))
    loaded = load_pipeline("p.yaml", model="weights", cpu=True).stages.values()
    assert [(stage.model, stage.devices) for stage in loaded] == [
        (str(tmp_path / "weights"), ("cpu", "cpu")),
        ("a/codec", ("cpu",)),
    ]
    with pytest.raises(PipelineError, match="--model takes"):
        load_pipeline("p.yaml", model="")
    assert main(["run", "--address", "127.0.0.1:1", "--cpu"]) == 2


@pytest.mark.parametrize(("model", "kept"), [("a/new", None), ("a/old", "v1")])
def test_a_replaced_model_takes_its_revision_with_it(tmp_path, model, kept):
    old = ("model: a/old, revision: v1", "model: a/old, args: {revision: v1}")
    (tmp_path / "p.yaml").write_text(stages(*old, "model: a/codec, revision: v2"))
    by_key, by_args, codec = load_pipeline(tmp_path / "p.yaml", model=model).stages.values()
    assert (by_key.revision, by_args.args.get("revision"), codec.revision) == (kept, kept, "v2")


def test_a_fraction_may_be_quoted():
    assert gpu_memory.claim(gpu_memory.Tenant(parse_pipeline(stages(share("'0.5'"))), "s0")) == 0.5
