"""References, overrides, `uses` and the check command."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from paths import DATA
from stagemesh.pipeline import builtins, checkpoint
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.importing import check_target, import_target, source_of
from stagemesh.pipeline.load import load_pipeline, model_location
from stagemesh_coordinator.cli.commands import check

V1 = DATA / "pipelines/v1"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """An empty working folder, no Hub, and no imports left behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(checkpoint, "hub_config", lambda name: pytest.fail(f"looked up {name}"))
    yield
    for name in [name for name in sys.modules if name.startswith("mine")]:
        del sys.modules[name]


def write(name, text):
    path = Path(name).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def python(code, **env):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True
    )
    return done.stdout + done.stderr


@pytest.mark.parametrize("name", builtins.builtin_pipelines())
def test_builtin_pipelines_load_even_beside_a_folder_of_their_name(name):
    Path(name).mkdir()
    pipeline = load_pipeline(name)
    assert pipeline.name == name
    assert check.run(argparse.Namespace(load=lambda: pipeline, json=False)) == 0


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("voce", "did you mean 'voice'"),
        ("voice.yaml", "the pipeline named 'voice'"),
        ("local", "did you mean 'local.yaml'"),
        ("pipes/mine.yml", "did you mean 'pipes/mine.yaml'"),
        ("pipes/mine", "did you mean 'pipes/mine.yaml'"),
        ("absent/mine.yaml", "no such file"),
        ("./absent", "no such file"),
        (Path("absent/model"), "no such file"),
        ("pipes", "no config.json"),
        ("", "unknown pipeline"),
        ("a" * 5000 + "/b/c", "no such file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_typo_is_refused_without_the_hub(reference, message):
    write("pipes/mine.yaml", "")
    write("local.yaml", "")
    with pytest.raises(PipelineError, match=message):
        load_pipeline(reference)


def test_a_causal_checkpoint_is_served_by_chat():
    config = write("tiny/config.json", '{"architectures": ["NewForCausalLM"]}')
    pipeline = load_pipeline("tiny")
    assert pipeline.name == "chat"
    assert [stage.model for stage in pipeline.stages.values()] == [str(config.parent)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"model_type": "odd"}', r"\(odd\); supported.*ForCausalLM"),
        ('{"architectures": 3}', "no model_type"),
        ("[]", "JSON object"),
        ("{", "cannot read"),
    ],
)
def test_a_checkpoint_that_nothing_serves(config, message):
    write("tiny/config.json", config)
    with pytest.raises(PipelineError, match=message):
        load_pipeline("tiny")


def test_a_hub_id_is_read_from_the_cache(tmp_path):
    pytest.importorskip("huggingface_hub")
    write("hub/models--org--tiny/refs/main", "0" * 40)
    config = '{"architectures": ["GPT2LMHeadModel"]}'
    write(f"hub/models--org--tiny/snapshots/{'0' * 40}/config.json", config)
    output = python(
        "from stagemesh.pipeline.load import load_pipeline\n"
        "print([stage.model for stage in load_pipeline('org/tiny').stages.values()])\n"
        "load_pipeline('org/absent')",
        HF_HUB_CACHE=str(tmp_path / "hub"),
        HF_HUB_OFFLINE="1",
    )
    assert output.startswith("['org/tiny']")
    assert "PipelineError: org/absent: no such file, and the Hub" in output


def test_a_package_registers_stages_pipelines_and_checkpoints(tmp_path):
    file = write(
        "site/talk.yaml",
        "stages:\n"
        "  think: {uses: echo, model: org/omni, output: text}\n"
        "  talk: {uses: echo, model: org/omni, output: data}\n"
        "  codec: {uses: echo, model: org/codec, output: audio}\n"
        "  plain: {uses: echo, output: data}\n",
    )
    write("site/mine.py", f"TALK = {str(file)!r}\ndef echo(): return 'echo'")
    write("site/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    write(
        "site/mine-1.dist-info/entry_points.txt",
        "[stagemesh.stages]\necho = mine:echo\ndetector = mine:echo\nchat = mine:echo\n"
        "[stagemesh.pipelines]\ntalk = mine:TALK\nbroken = mine:echo\n"
        "[stagemesh.checkpoints]\nomni = mine:TALK\n",
    )
    sys.path.append(str(tmp_path / "site"))
    config = write("ckpt/config.json", '{"model_type": "omni", "architectures": ["AForCausalLM"]}')

    assert import_target("echo", None)() == "echo"
    # A name that we took after a release stays with a package that has it.
    assert import_target("detector", None) is import_target("echo", None)
    assert source_of("chat", None)[0].match("models/chat/stage.py")
    assert load_pipeline("talk").stages["think"].model == "org/omni"
    models = [stage.model for stage in load_pipeline("ckpt").stages.values()]
    assert models == [str(config.parent), str(config.parent), "org/codec", None]
    with pytest.raises(PipelineError, match="must be the path of a pipeline file"):
        load_pipeline("broken")


def test_a_model_beside_the_file_is_found_and_the_folder_is_not_fingerprinted(tmp_path):
    text = "stages: {a: {uses: x, model: org/weights, output: text}}"
    write("here/p.yaml", text)
    write("here/org/weights/config.json", "{}")
    here, there = load_pipeline("here/p.yaml"), load_pipeline(write("there/p.yaml", text))
    os.chdir("/")
    assert model_location(here, here.stages["a"]) == str(tmp_path / "here/org/weights")
    assert model_location(there, "a") == "org/weights"
    assert fingerprint(here, "a") == fingerprint(there, "a")


def test_overrides_act_as_if_in_the_file_and_do_not_leak_through_anchors():
    pipeline = load_pipeline(
        V1 / "diamond.yaml",
        [
            "stages.on.args.rate=1e-2",
            "stages.on.params.prompt.system=a=b, c",
            "stages.split.replicas=2",
            "stages.split.model=",
            "edges.0.stream=off",
            "edges.4={from: input, to: join}",
        ],
    )
    stages = pipeline.stages
    assert (stages["on"].args["rate"], stages["no"].args["rate"]) == (0.01, 0.0001)
    assert stages["on"].params == {"prompt": {"system": "a=b, c"}}
    assert (stages["split"].devices, stages["split"].model) == (("auto", "auto"), None)
    assert pipeline.edges[0].stream is False
    assert [edge.target for edge in pipeline.edges_from("input")] == ["join", "split"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.think.replicas", "expected KEY=VALUE"),
        ("stages..replicas=1", "expected KEY=VALUE"),
        ("stages.think.replica=2", "did you mean 'replicas'"),
        ("stages.thnk.replicas=2", "did you mean stage 'think'"),
        ("stage.think.replicas=2", "did you mean 'stages'"),
        ("stages.think.replicas=two", "whole number"),
        ("stages.think.uses.x=1", "is a single value"),
        ("edges.9.stream=false", "a list of 4"),
        ("edges.0.only=[txt]", "did you mean 'text'"),
        ("name=[", "not valid YAML"),
        ("name=a\nb: c", "expected one value"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(PipelineError, match=message) as raised:
        load_pipeline(V1 / "voice.yaml", [override])
    assert str(raised.value).startswith(f"--set {override}: ")


def test_code_beside_the_file_is_checked_without_running_and_then_imported(tmp_path):
    write("mine/__init__.py", "open('ran', 'w').close()")
    write("mine/deep/parts.py", "class Outer:\n    def inner(): return 7")
    check_target("mine.deep.parts:Outer.inner", tmp_path)
    assert not Path("ran").exists()
    assert import_target("mine.deep.parts:Outer.inner", tmp_path)() == 7


@pytest.mark.parametrize("find", [check_target, import_target])
@pytest.mark.parametrize(
    ("uses", "message"),
    [
        ("wisper", "did you mean 'whisper'"),
        ("mine_absent:shout", "no module 'mine_absent'"),
        ("mine:shot", "did you mean 'shout'"),
        ("mine.py:shout", "leave out .py"),
        ("mine_broken:shout", "SyntaxError.*line 2"),
        ("json:loads", "the module name 'json' is taken"),
    ],
)
def test_code_that_is_not_there(tmp_path, find, uses, message):
    write("mine.py", "def shout(): ...")
    write("mine_broken.py", "\ndef shout(:")
    write("json.py", "def loads(): ...")
    with pytest.raises(PipelineError, match=message):
        find(uses, tmp_path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nimport mine_dependency", r"No module named 'mine_dependency' \(.*mine.py, line 2\)"),
        ("1 / 0", "ZeroDivisionError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("shout = 3", "not a function or a class"),
    ],
)
def test_an_import_that_fails_shows_its_cause(tmp_path, source, message):
    write("mine.py", source)
    with pytest.raises(PipelineError, match=message):
        import_target("mine:shout", tmp_path)


def test_without_torch_check_passes_and_a_builtin_names_its_extra():
    output = python(
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None\n"
        "from stagemesh.pipeline.importing import check_target, import_target\n"
        "check_target('whisper', None); print('checked'); import_target('whisper', None)"
    )
    assert output.startswith("checked")
    assert "pip install 'stagemesh[models]'" in output


def run_check(capsys, path, *overrides, as_json=False):
    code = check.run(argparse.Namespace(load=lambda: load_pipeline(path, overrides), json=as_json))
    return code, *capsys.readouterr()


def test_check_draws_the_graph_whatever_gpus_there_are(capsys):
    code, out, _ = run_check(capsys, V1 / "voice.yaml", "stages.speak.devices=[70, 71]")
    assert code == 0
    assert "  --> speak   send sentences\n" in out
    assert out.endswith("uses piper, 2 replicas, devices 70 | 71\n  --> client  output audio\n")


def test_check_as_json(capsys):
    overrides = "stages.speak.uses=stages:Doubler", "stages.speak.args.x=.inf"
    code, out, _ = run_check(capsys, V1 / "voice.yaml", *overrides, as_json=True)
    result = json.loads(out, parse_constant=pytest.fail)
    assert (code, list(result["stages"])) == (0, ["listen", "think", "speak"])
    assert result["edges"][3]["send"] == {"uses": "sentences", "args": {}}

    code, out, _ = run_check(capsys, V1 / "minimal.yaml", as_json=True)
    result = json.loads(out)
    assert (code, result["valid"], result["line"]) == (2, False, 2)
    assert "no module 'my_stages'" in result["error"]


def test_check_wants_the_code_of_local_stages_only(capsys):
    typo = "edges.3.send=sentence"
    code, out, err = run_check(capsys, V1 / "voice.yaml", typo)
    assert (code, out) == (2, "")
    assert "did you mean 'sentences'" in err
    code, _, err = run_check(capsys, V1 / "voice.yaml", typo, "stages.think.address=think:1")
    assert code == 0
    assert err.startswith("warning: ")
