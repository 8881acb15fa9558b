"""Numbers and flags in quotes: what `check` passes, `serve` serves, with the values meant."""

import json

import pytest

from meshes import serving
from param_stages import Model
from paths import ROOT, SUPPORT
from stagemesh.pipeline.load import load_pipeline
from stagemesh_coordinator.cli import main
from stagemesh_services.worker.loading import checked_args
from vllm_on_cpu import needs_vllm

QUOTED = """
version: "1"
x-values: &values {whole: "3", real: "1e-1", flag: "False", label: "7"}
limits: {max_requests: "1_000", stall_timeout: "90.5"}
stages:
  a:
    uses: param_stages:Model
    replicas: "1"
    args: *values
    params: {<<: *values, strength: " 2 "}
    plugin: {uses: "param_stages:Plugin", args: *values}
  b: {uses: "param_stages:send", params: *values, output: data}
edges:
  - from: a
    to: b
    stream: "false"
    send: {uses: "param_stages:send", args: *values}
    receive: {uses: "param_stages:Receiver", args: *values}
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "param_stages.py").symlink_to(SUPPORT / "param_stages.py")
    (tmp_path / "quoted.yaml").write_text(QUOTED)
    return tmp_path / "quoted.yaml"


@pytest.mark.models
def test_a_voice_at_a_quoted_speed():
    case = ROOT / "tests/data/cases/quoted-number.yaml"
    assert main(["check", str(case)]) == 0
    with serving(case) as (_, client):
        [speed] = [each for each in client.describe().stages[0].params if each.name == "speed"]
        assert speed.default_value.double_value == 1.25
        assert sum(len(chunk.audio.pcm) for chunk in client.generate("Hello there.")) > 10_000


def test_every_place_that_takes_a_value(path):
    flags = ["--set", 'stages.a.args.whole="4.0"', "--set", "stages.a.args.flag=yes"]
    assert main(["check", str(path), *flags]) == 0
    limits = load_pipeline(path).limits
    assert (limits.max_requests, limits.stall_timeout) == (1000, 90.5)
    with serving(path, "--cpu", *flags) as (_, client):
        [chunk] = client.generate("a")
    meant = {"whole": 3, "real": 0.1, "flag": False, "label": "7"}
    expected = dict.fromkeys(["plugin", "send", "receive"], meant) | {
        "args": meant | {"whole": 4, "flag": True, "engine": "auto"},
        "params": meant | {"strength": 2.0},
    }
    # As JSON, where 4.0 is not 4 and 0 is not false.
    assert json.dumps(chunk.data, sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ('stages.a.args.whole="1.5"', "must be int"),
        ('stages.a.args.real="true"', "must be float"),
        ('limits.stall_timeout=".nan"', "a number of seconds"),
        ("stages.a.uses=param_stages:Bare", "unknown parameter 'whole'"),
    ],
)
def test_check_refuses_what_a_worker_would(path, capfd, override, words):
    assert main(["check", str(path), "--set", override]) == 2
    assert words in capfd.readouterr().err


@needs_vllm
def test_arguments_of_vllm_are_read_by_its_own_types():
    given = {
        "enable_prefix_caching": "false",
        "max_num_seqs": "8",
        "gpu_memory_utilization": "0.5",
        "tokenizer_revision": "1234567",
    }
    args = checked_args(Model, {"engine": "vllm", **given})
    assert [args[name] for name in given] == [False, 8, 0.5, "1234567"]
