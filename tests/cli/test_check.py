"""`stagemesh check` on the `args` and `params` of stages."""

import json
import subprocess

import pytest

import stagemesh
from meshes import cli, failure
from stagemesh import MeshError
from stagemesh_coordinator.cli import main
from stagemesh_coordinator.cli.commands import check as command
from vllm_on_cpu import needs_vllm

CODE = """
from stagemesh import Chunk, Param

class Model:
    args = {
        "size": Param(int, 1, minimum=1),
        "fast": Param(bool, False),
        "label": Param(str, ""),
        "revision": Param(str, None),
        "engine": Param(str, "auto", choices=("auto", "torch", "vllm")),
        "plugin": Param(dict, None),
    }
    params = {"speed": Param(float, 1.0)}

    def __init__(self, model, device, args):
        assert model != "weights", "it was loaded"
        self.given = {name: args[name] for name in ("size", "fast", "label", "revision")}

    async def __call__(self, request):
        yield Chunk(data={**self.given, **request.params})

class Plugin:
    args = {"layer": Param(int, 0)}
    params = {"strength": Param(float, 0.0)}

class Grown(Model):
    def __init__(self, model, device, args):
        self.params = {**self.params, "voice": Param(str, "")}

class Filter:
    args = {"width": Param(int, 1)}

async def cut(request):
    yield Chunk()

cut.params = {"length": Param(int, 1)}
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "checked.py").write_text(CODE)

    def save(*keys, uses="checked:Model", more=""):
        """The first of the keys is on line 5."""
        lines = ["stages:", "  a:", f"    uses: {uses}", "    output: data"]
        (tmp_path / "p.yaml").write_text("\n".join([*lines, *(f"    {k}" for k in keys), more]))
        return tmp_path / "p.yaml"

    return save


@pytest.fixture
def check(capfd):
    def run(*args):
        status = main(["check", *map(str, args), "--json"])
        report = json.loads(capfd.readouterr().out)
        assert status == (0 if report["valid"] else 2)
        return report

    return run


def test_every_mistake_is_named_with_its_line(write, check):
    edges = (
        "  b: {uses: checked:cut, output: data, model: m}\n"
        "edges:\n"
        "- from: a\n"
        "  to: b\n"
        "  send: {uses: checked:cut, args: {lenght: 2}}\n"
        "  receive: {uses: checked:Filter, args: {width: wide}}\n"
    )
    path = write(
        "model: weights",
        "params: {sped: 2, strength: 1}",
        "args:",
        "  sise: 2",
        "  fast: perhaps",
        "plugin: {uses: checked:Plugin, args: {layers: 1}}",
        more=edges,
    )
    errors = [
        "6: stage 'a': unknown parameter 'sped'; did you mean 'speed'?",
        "8: stage 'a': unknown argument 'sise'; did you mean 'size'?",
        "9: stage 'a': argument 'fast' must be bool, got 'perhaps'",
        "10: stage 'a': unknown argument 'layers'; did you mean 'layer'?",
        "15: stage 'a': unknown parameter 'lenght'; did you mean 'length'?",
        "11: stage 'b': 'checked:cut' is a function, so nothing would read its model, revision, "
        "engine, plugin or args; use params, or make it a class",
        "16: stage 'b': argument 'width' must be int, got 'wide'",
    ]
    report = check(path, "--cpu")
    assert (report["source"], report["line"]) == (str(path), 6)
    assert report["error"].splitlines() == [f"{path}:{each}" for each in errors]
    text = cli("check", path, "--cpu")
    assert text.stderr.splitlines() == [f"error: {path}:{each}" for each in errors]


def test_an_override_is_named(write, check):
    report = check(write(), "--set", "stages.a.args.size=0")
    assert report["error"].startswith("--set stages.a.args.size=0: stage 'a': argument 'size' must")


def test_a_file_may_quote_numbers_and_flags_and_a_request_may_not(write, check):
    path = write('args: {size: "3", fast: "true", label: "7"}', 'params: {speed: "1.25"}')
    assert check(path)["warnings"] == []
    with stagemesh.launch(path) as client:
        [chunk] = client.generate("x")
        refused = failure(client.generate("x", params={"a": {"speed": "2"}}))
    assert chunk.data == {"size": 3, "fast": True, "label": "7", "speed": 1.25, "revision": None}
    assert "must be float" in refused.message
    assert json.loads(cli("verify", path, "--json").stdout)["result"] == "match"


@pytest.mark.parametrize(
    "keys",
    [
        ['args: {size: "1.5"}'],
        ['params: {speed: "null"}'],
        ["revision: v1", "args: {revision: v2}"],
    ],
)
def test_check_and_launch_refuse_in_the_same_words(write, check, keys):
    path = write(*keys)
    with pytest.raises(MeshError) as caught, stagemesh.launch(path):
        pass
    words = caught.value.message.removeprefix("it failed to load: ")
    assert check(path)["error"] == f"{path}:{4 + len(keys)}: stage 'a': {words}"


def test_a_revision_reaches_the_stage(write, check):
    path = write("revision: v1")
    assert check(path)["stages"]["a"]["revision"] == "v1"
    with stagemesh.launch(path) as client:
        assert [chunk.data["revision"] for chunk in client.generate("x")] == ["v1"]


def test_params_that_only_an_instance_knows_are_not_refused(write, check):
    [warning] = check(write("params: {voice: low}", uses="checked:Grown"))["warnings"]
    assert "not checked: the class sets `params`" in warning


@pytest.mark.parametrize(
    ("keys", "warnings"),
    [("engine: vllm", 0), ("devices: '0,1'", 1), ("devices: auto", 1), ("address: far:1", 1)],
)
def test_arguments_of_vllm_pass_and_typos_do_not(write, check, keys, warnings):
    assert len(check(write(keys, "args: {max_num_seqs: 2}"))["warnings"]) == warnings
    assert "did you mean 'label'" in check(write(keys, "args: {labell: x}"))["error"]
    assert "must be int" in check(write(keys, "args: {size: x}"))["error"]


@needs_vllm
def test_an_argument_that_neither_engine_has_is_refused(write, check):
    assert "unknown vLLM argument 'bogus'" in check(write("args: {bogus: 2}"))["error"]


@pytest.mark.parametrize("keys", ["engine: torch", "devices: cpu"])
def test_arguments_of_vllm_are_refused_where_it_cannot_run(write, check, keys):
    assert "unknown argument 'swap_space'" in check(write(keys, "args: {swap_space: 2}"))["error"]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("raise SystemExit(0)", "SystemExit"),
        ("os._exit(0)", "importing it ended the process"),
        ("time.sleep(1000)", "importing it took over 3 s"),
    ],
)
def test_a_stage_that_does_not_import_is_a_warning(write, check, monkeypatch, code, words):
    monkeypatch.setattr(command, "_IMPORT_SECONDS", 3)
    path = write(uses="unsound:stage", more="  b: {uses: checked:Model, output: data}")
    source = f"import os, time\nprint('{{', flush=True)\nbreakpoint()\n{code}\nstage = print"
    path.with_name("unsound.py").write_text(source)
    [warning] = check(path)["warnings"]
    assert warning.startswith(f"{path}:3: stage 'a': not checked") and words in warning
    assert "stage 'b'" in check(path, "--set", "stages.b.params.sped=1")["error"]


def test_a_built_in_that_is_given_nothing_is_not_imported(check, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    assert check("voice")["valid"]


def test_a_built_in(write, check):
    path = write('params: {speed: "1.25", sped: 1}', "args: {revison: main}", uses="piper")
    assert check(path)["error"].splitlines() == [
        f"{path}:5: stage 'a': unknown parameter 'sped'; did you mean 'speed'?",
        f"{path}:6: stage 'a': unknown argument 'revison'; did you mean 'revision'?",
    ]
