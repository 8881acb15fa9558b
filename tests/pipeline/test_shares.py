"""The engine that each stage gets, and how those on one GPU divide its memory."""

import json
import subprocess
import sys

import pytest
import torch
import yaml

import stagemesh
import tiny
from drivers import GIB, headers, with_driver
from meshes import cli, serving, write_pipeline
from stagemesh.pipeline import builtins
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.importing import import_target
from stagemesh.pipeline.load import load_pipeline, parse_pipeline
from stagemesh.pipeline.placement import engines, machine
from stagemesh.pipeline.placement.devices import place_served
from stagemesh.pipeline.placement.weights import weights_of
from stagemesh.pipeline.spec import Stage
from stagemesh_services.engines.choice import offer_of
from stagemesh_services.worker.loading import declared_by

KEY = "gpu_memory_utilization"
CODE = """
from stagemesh import Chunk, ModelPlugin, Param

class Model:
    args = {
        "engine": Param(str, "auto", choices=("auto", "torch", "vllm")),
        "gpu_memory_utilization": Param(float, None),
        "plugin": Param(dict, None),
    }

    def __init__(self, model, device, args):
        self.told = {"engine": args["engine"], "share": args["gpu_memory_utilization"]}

    async def __call__(self, request):
        yield Chunk(data=self.told)

class Fed(ModelPlugin):
    def on_input(self, slot, chunk): ...
"""


def stages(**each):
    listed = {name: {"uses": "chat", "output": "text", **keys} for name, keys in each.items()}
    return parse_pipeline(yaml.safe_dump({"name": "p", "stages": listed}, sort_keys=False))


@pytest.fixture
def divide(monkeypatch):
    def run(pipeline, gib=80, free=None, vllm=True, gpus=1):
        """The GiB of each replica's share."""
        monkeypatch.setattr(machine, "visible_gpus", lambda: list(map(str, range(gpus))))
        monkeypatch.setattr(machine, "card", lambda _: machine.Card((free or gib) * GIB, gib * GIB))
        monkeypatch.setattr(engines, "has_vllm", lambda: vllm)
        placed = place_served([pipeline])[pipeline.name].values()
        return [each.gpu_share and each.gpu_share * gib for replicas in placed for each in replicas]

    return run


@pytest.fixture
def model(tmp_path):
    return lambda gib, **keys: {"model": headers(tmp_path / str(gib), all=gib), **keys}


def test_the_table_of_engines_says_what_the_built_in_stages_declare():
    for uses in builtins.builtin("stages"):
        declared = offer_of(declared_by(import_target(uses, None), "args"))
        assert engines.presumed_offer(Stage("a", uses)) == declared, uses


def test_a_stage_alone_keeps_its_engines_default(divide, model):
    assert divide(stages(a=model(10), b=model(20)), gpus=2) == [None, None]


def test_vllm_stages_get_their_weights_and_equal_parts_of_the_rest(divide, model):
    large, small, twin = divide(stages(a=model(50), b=model(4, replicas=2)))
    assert large - 50 == pytest.approx(small - 4, abs=0.1) and small == twin
    assert large + small + twin == pytest.approx(0.92 * 80, abs=0.3)


def test_vllm_leaves_what_other_stages_and_other_processes_hold(divide, model):
    assert divide(stages(a=model(0.2, uses="piper"), b=model(70))) == [None, 0.92 * 80]
    _, share = divide(stages(a=model(12, uses="whisper"), b=model(20)), free=60)
    assert 40 < share < 60 - 12 - 1


def test_both_engines_get_a_share_of_one_card(divide, model):
    on_torch, on_vllm = divide(stages(a=model(8, engine="torch"), b=model(40)))
    assert on_torch > 8 + 5 and on_vllm > 40 + 10 and on_torch + on_vllm <= 0.92 * 80
    # Where that does not fit, the torch engine makes do with what vLLM leaves.
    assert divide(stages(a=model(1, engine="torch"), b=model(70))) == [None, 0.92 * 80]


def test_unknown_sizes_divide_evenly(divide, model):
    dummy = model(50, args={"load_format": "dummy"})
    assert divide(stages(a=dummy, b=model(4))) == [0.46 * 80] * 2
    unknown, large = divide(stages(a=dummy, b=model(57)))
    assert large > 57 + 5 and unknown > 5 and unknown + large <= 0.92 * 80


def test_a_small_stage_of_the_users_does_not_halve_a_models_share(divide, model):
    small, unknown = model(0.1, uses="mine:Part"), {"uses": "mine:Part", "model": "voice.onnx"}
    for chat, own in [({"model": "/not/here"}, small), (model(57, plugin="mine:P"), unknown)]:
        assert divide(stages(a=chat, b=own))[0] == pytest.approx(0.82 * 80, abs=0.1)


@pytest.mark.parametrize(("gib", "slots"), [(24, 2), (80, 4), (140, 7)])
def test_vllm_leaves_room_for_whispers_slots(divide, model, gib, slots):
    _, share = divide(stages(a=model(3, uses="whisper"), b=model(12)), gib=gib)
    assert gib - share >= 3 + slots + 2


def test_weights_are_spread_over_the_gpus_of_a_vllm_stage(divide, model):
    large, small = divide(stages(a=model(100, devices="0,1"), b=model(4, devices=1)), gpus=2)
    assert large - 50 == pytest.approx(small - 4, abs=0.1)


@pytest.mark.parametrize("vllm", [True, False])
def test_qwen3_omni_keeps_the_caches_that_its_engines_would_choose(divide, tmp_path, vllm):
    folder = headers(tmp_path, thinker=59, talker=6.2, code2wav=0.4)
    pipeline = load_pipeline("qwen3-omni", model=folder)
    thinker, talker, code2wav, _ = divide(pipeline, gib=140, vllm=vllm)
    cache = (140 - 59) / 4
    assert thinker >= 59 + cache + 4 and talker >= 6.2 + (140 - thinker - 6.2) / 4 + 4
    assert code2wav is None and 140 - thinker - talker > 30
    # On a card that estimates would fill, and with random weights, the engines measure.
    assert divide(pipeline, gib=80, vllm=vllm) == [None] * 4
    dummy = load_pipeline("qwen3-omni", ["stages.thinker.args.load_format=dummy"], model=folder)
    assert divide(dummy, gib=140, vllm=vllm) == [None] * 4
    with pytest.raises(PipelineError, match=r"48\.0 GiB free: 'thinker' needs 59\.0 GiB"):
        divide(pipeline, gib=48, vllm=vllm)


def test_code_that_may_have_no_engine_is_never_refused_on_a_guess(divide, model):
    part = model(60, uses="mine:Part")
    assert divide(stages(a=part, b=part)) == [None, None]
    assert divide(stages(a=model(4, args={KEY: 0.95}), b=part)) == [None, None]
    assert divide(stages(a=model(30), b=part)) == [0.92 * 80, None]
    assert divide(stages(a=model(4), b=part), vllm=False) == [None, None]
    unknown = {"uses": "mine:Part", "model": "voice.onnx"}
    assert divide(stages(a={"model": "/not/here"}, b=unknown)) == pytest.approx([0.82 * 80, 8])


def test_weights_are_counted_as_they_will_be_loaded(tmp_path, monkeypatch):
    def weigh(folder, **keys):
        pipeline = stages(a={"model": folder, **keys})
        return weights_of(pipeline, pipeline.stages["a"])

    wide = headers(tmp_path / "wide", "F32", all=8)
    assert weigh(wide) == (4 * GIB, True)
    assert weigh(wide, args={"dtype": "float32"}) == (8 * GIB, True)
    assert weigh(wide, args={"quantization": "fp8"}) is None
    assert weigh(headers(tmp_path / "packed", "U8", all=3)) == (3 * GIB, False)
    (tmp_path / "wide/model.safetensors").write_text("version https://git-lfs")
    assert weigh(wide) is None

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "models--a--b/snapshots" / ("0" * 40)
    headers(snapshot, file="1.safetensors", one=2)
    (snapshot / "config.json").touch()
    index = {"weight_map": {"one.weight": "1.safetensors", "two.weight": "2.safetensors"}}
    (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))
    assert weigh("a/b", revision=snapshot.name) is None  # half of a download
    headers(snapshot, file="2.safetensors", two=3)
    assert weigh("a/b", revision=snapshot.name) == (5 * GIB, True)


@pytest.fixture
def machine_with_vllm(tmp_path):
    """Its vLLM can be found and not imported, which is all that a plan may ask of it."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/vllm.py").write_text("raise SystemExit('vLLM was imported')")
    (tmp_path / "mine.py").write_text(CODE)
    env = with_driver(tmp_path, gib=80)
    return env | {"PYTHONPATH": f"{tmp_path / 'site'}:{env.get('PYTHONPATH', '')}"}


def test_check_and_a_launch_agree_on_engines_and_shares(tmp_path, machine_with_vllm, model, capfd):
    mine = {"uses": "mine:Model", "output": "data"}
    listed = {
        "fed": model(2, **mine, plugin="mine:Fed"),
        "host": model(2, **mine, devices="cpu"),
        "large": model(40, **mine),
        "small": model(4, **mine),
    }
    path = write_pipeline(tmp_path, listed)
    plan = json.loads(cli("check", path, "--json", env=machine_with_vllm).stdout)["engines"]
    with serving(path, env=machine_with_vllm) as (_, client):
        told = {each.source: each.data for each in client.generate("x", outputs=list(listed))}
    log = capfd.readouterr().err
    for name, [planned] in plan.items():
        assert told[name]["share"] == planned[KEY]
        assert f"{name}: engine {planned['engine']}, since {planned['why']}" in log
    assert {name: (each["engine"], each["why"]) for name, [each] in plan.items()} == {
        "fed": ("torch", "vLLM cannot call the plugin's on_input"),
        "host": ("torch", "the stage has no GPU"),
        "large": ("vllm", "the stage has a GPU and vLLM is installed"),
        "small": ("vllm", "the stage has a GPU and vLLM is installed"),
    }
    large, small = told["large"]["share"], told["small"]["share"]
    assert large > 0.5 and small > 0.05 and large + small < 0.92
    assert told["fed"] == {"engine": "torch", "share": None}


def test_a_plan_that_cannot_fit_is_refused_before_any_stage_starts(
    tmp_path, machine_with_vllm, model
):
    chat = {"uses": "chat", "output": "text"}
    path = write_pipeline(tmp_path, {"a": model(50, **chat), "b": model(16, **chat, replicas=2)})
    numbers = (
        "GPU 0, which has 80.0 of 80.0 GiB free: 'a' needs 50.0 GiB for its weights and about 2"
        " more; 'b' (2 replicas, each) needs 16.0 GiB"
    )
    served = cli("run", path, "--text", "x", env=machine_with_vllm)
    assert served.returncode == 2 and numbers in served.stderr
    # The file may be meant for a larger machine, unless it names the GPUs.
    checked = cli("check", path, env=machine_with_vllm)
    assert checked.returncode == 0 and numbers in checked.stderr
    named = ("--set=stages.a.devices=0", "--set=stages.b.devices=0")
    checked = cli("check", path, *named, env=machine_with_vllm)
    assert checked.returncode == 2 and numbers in checked.stderr
    text = cli("check", path, *named, "--set=stages.b.replicas=1", env=machine_with_vllm).stdout
    assert "a: engine vllm, since the stage has a GPU and vLLM is installed; it has 0.672" in text


def test_a_plan_imports_no_torch(tmp_path, machine_with_vllm):
    code = (
        "import sys; from stagemesh_coordinator.cli import main; main(['check', 'voice'])\n"
        "assert not {'torch', 'vllm', 'transformers'} & sys.modules.keys()"
    )
    said = subprocess.check_output([sys.executable, "-c", code], env=machine_with_vllm, text=True)
    assert "think: engine vllm" in said and "listen: engine" not in said


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_two_engines_divide_a_real_gpu(tmp_path, capfd):
    card = machine.card(machine.visible_gpus()[0])
    assert 0 < card.free <= card.total == torch.cuda.mem_get_info(0)[1]
    chat = {"uses": "chat", "model": str(tiny.causal_checkpoint(tmp_path / "m")), "output": "text"}
    chat |= {"engine": "torch", "devices": 0, "args": {"enforce_eager": True}}
    chat["params"] = {"max_tokens": 4, "ignore_eos": True}
    with stagemesh.launch(write_pipeline(tmp_path, {"a": chat, "b": chat})) as client:
        chunks = list(client.generate("hello", outputs=["a", "b"]))
    assert sum(len(chunk.token_ids) for chunk in chunks) == 8
    log = capfd.readouterr().err
    assert log.count("of its GPU's memory") == log.count("ready on cuda") == 2
