"""Pipelines that are served together: their names, `--set`, and their shares of the machine."""

import json

import pytest

from stagemesh import PipelineError
from stagemesh.pipeline.load import parse_pipeline
from stagemesh.pipeline.placement import machine
from stagemesh.pipeline.placement.devices import place_served
from stagemesh.pipeline.several import load_pipelines


def test_an_override_goes_where_its_stage_is_or_where_it_says():
    overrides = [
        "stages.listen.replicas=2",
        "limits.max_requests=7",
        "transcribe:stages.listen.model=a:b",
        "vision:name=eyes",
        "stages.see.args.a:b=1",
    ]
    voice, vision, transcribe = load_pipelines(["voice", "vision", "transcribe"], overrides)
    assert (vision.name, list(vision.stages)) == ("eyes", ["see", "answer"])
    assert vision.stages["see"].args == {"a:b": 1}
    assert [each.limits.max_requests for each in (voice, vision, transcribe)] == [7] * 3
    listeners = [each.stages["listen"] for each in (voice, transcribe)]
    assert [(s.replicas, s.model) for s in listeners] == [(2, "openai/whisper-base"), (2, "a:b")]


@pytest.mark.parametrize(
    ("names", "options", "words"),
    [
        (["voice", "voice"], {}, "voice is given twice"),
        (["voice", "chat"], {"overrides": ["chat:name=voice"]}, "both named 'voice'"),
        (["voice", "chat"], {"overrides": ["vocie:name=a"]}, "did you mean 'voice'"),
        (["voice", "chat"], {"overrides": ["stages.thnk.replicas=2"]}, "did you mean 'think'"),
        (["voice", "chat"], {"overrides": ["edges.0.stream=no"]}, "as in voice:edges.0.stream="),
        (["voice", "chat"], {"model": "a/b"}, "--model cannot tell which pipeline"),
        ([], {}, "no pipeline"),
    ],
)
def test_what_is_unclear_is_refused(names, options, words):
    with pytest.raises(PipelineError, match=words):
        load_pipelines(names, **options)


def test_a_file_is_renamed_by_its_path_and_a_checkpoint_by_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("name: chat\nstages: {a: {uses: x, output: text}}")
    for name in ("small", "large"):
        (tmp_path / name).mkdir()
        config = {"architectures": ["LlamaForCausalLM"]}
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def names(*references, overrides=()):
        return [each.name for each in load_pipelines(references, overrides)]

    assert names("small", "voice") == ["chat", "voice"]
    assert names("small/", "large", "chat") == ["small", "large", "chat"]
    with pytest.raises(PipelineError, match=r"--set mine\.yaml:name=NAME"):
        names("chat", "mine.yaml")
    assert names("chat", "mine.yaml", overrides=["mine.yaml:name=b"]) == ["chat", "b"]


def placed(monkeypatch, gpus, **keys):
    """Of pipelines that each have one stage, named `a`."""
    monkeypatch.setattr(machine, "visible_gpus", lambda: list(map(str, range(gpus))))
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    text = "name: %s\nstages: {a: {uses: x, output: text, %s}}"
    placements = place_served([parse_pipeline(text % each) for each in keys.items()])
    return [replica for stages in placements.values() for replica in stages["a"]]


def test_pipelines_share_the_cores_and_spread_over_the_gpus(monkeypatch):
    on_cpu = placed(monkeypatch, 0, one="replicas: 3", two="", three="")
    assert [each.env["OMP_NUM_THREADS"] for each in on_cpu] == ["2", "2", "2", "1", "1"]
    on_gpus = placed(monkeypatch, 2, one="", two="devices: 0")
    assert [(p.env["CUDA_VISIBLE_DEVICES"], p.gpu_share) for p in on_gpus] == [
        ("1", None),
        ("0", None),
    ]


def test_pipelines_share_the_memory_of_one_gpu(monkeypatch):
    most = "args: {gpu_memory_utilization: 0.6}"
    with pytest.raises(PipelineError, match=r"'one/a' takes 0\.6, 'two/a' takes 0\.6"):
        placed(monkeypatch, 1, one=most, two=most)
    with pytest.raises(PipelineError, match=r"--set two:stages\.a\.devices=auto"):
        placed(monkeypatch, 1, one="", two="devices: 1")
    monkeypatch.setattr(machine, "card", lambda gpu: None)
    vllm = "engine: vllm"
    shares = [each.gpu_share for each in placed(monkeypatch, 1, one=most, two=vllm, three=vllm)]
    assert shares == [None, 0.16, 0.16]
