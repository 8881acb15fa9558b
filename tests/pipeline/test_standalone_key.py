"""The `standalone` key in a file. mesh/test_standalone.py runs such stages."""

import pytest

from stagemesh.pipeline.builtins import builtin_pipelines
from stagemesh.pipeline.dump import dump_pipeline
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.load import load_pipeline, parse_pipeline
from stagemesh.pipeline.placement import machine
from stagemesh.pipeline.placement.devices import place
from stagemesh_coordinator.cli import main

PLAIN = "stages:\n  a: {uses: x, output: text, devices: cpu}\n"
BOTH = PLAIN + "  side: {uses: y, output: data, devices: cpu, standalone: yes}\n"


def test_the_rest_of_the_pipeline_is_as_it_was(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    plain, both = parse_pipeline(PLAIN), parse_pipeline(BOTH)
    assert (both.edges, both.graph_stages) == (plain.edges, plain.stages)
    assert fingerprint(both, "a") == fingerprint(plain, "a")
    assert place(both, both.stages)["a"] == place(plain, plain.stages)["a"]
    assert place(both, ["side"])["side"][0].env["OMP_NUM_THREADS"] == "8"
    assert parse_pipeline(dump_pipeline(both)) == both


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOTH + "edges: [{from: a, to: side}]", "'side' is `standalone`, so it can have no edges"),
        (BOTH + "edges: [{from: side, to: a}]", "'side' is `standalone`, so it can have no edges"),
        (BOTH + "edges: [{from: input, to: side}]", "so it can have no edges"),
        (BOTH.replace("output: data, ", ""), ":3: stage 'side' is `standalone`, so it needs an"),
        (BOTH.replace(PLAIN, "stages:\n"), "no stage that is not `standalone` has an `output`"),
        (BOTH.replace("yes", "maybe"), "`standalone` must be"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(PipelineError) as caught:
        parse_pipeline(text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("a", "side", "expected"),
    [(None, None, None), (None, "o/s", "o/s"), ("o/a", "o/s", "o/s"), ("o/a", "o/a", "o/new")],
)
def test_a_checkpoint_replaces_only_the_graphs_own_model(tmp_path, a, side, expected):
    (path := tmp_path / "p.yaml").write_text(
        f"stages:\n  side: {{uses: y, output: data, standalone: true, model: {side or '~'}}}\n"
        f"  a: {{uses: x, output: text, model: {a or '~'}}}\n"
    )
    stages = load_pipeline(path, model="o/new").stages
    assert (stages["a"].model, stages["side"].model) == ("o/new", expected)


def test_the_built_ins_that_take_speech_have_a_detector(capsys):
    having = {name for name in builtin_pipelines() if "detect" in load_pipeline(name).stages}
    assert having == {"voice", "voice-gpu", "transcribe", "qwen3-omni", "qwen3-omni-text", "dynin"}
    assert main(["check", "voice"]) == 0
    assert "uses detector, standalone, devices cpu" in capsys.readouterr().out
