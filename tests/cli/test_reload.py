"""`serve --reload`."""

import contextlib
import os
from functools import partial

import pytest

from http_kit import openai_client, user
from meshes import background, eventually, is_alive, replicas, serving, texts, write_pipeline
from stagemesh import MeshError
from stagemesh.pipeline.load import load_pipeline
from stagemesh_coordinator.replicas.sources import Sources

STAGE = """
from stagemesh import Chunk

async def say(request):
    {}
    yield Chunk(text=word)
"""


def says(client, word):
    with contextlib.suppress(MeshError):
        return texts(client.generate("x")) == [word]


def test_only_the_changed_stage_restarts_and_a_broken_save_is_survived(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    code, log = tmp_path / "mine.py", tmp_path / "log"
    code.write_text(STAGE.format("word = 'one'"))
    path = write_pipeline(tmp_path, {"a": {"uses": "mine:say"}, "b": {"output": "text"}}, ["a b"])
    with log.open("w") as errors, serving(path, "--reload", stderr=errors) as (serve, client):
        a, b = (each.pid for each in replicas(client))
        assert says(client, "one")

        # The same size in the same second, which Python's bytecode cache takes for no change.
        stamp, saved = code.stat().st_mtime_ns ^ 1, tmp_path / "saved"
        saved.write_text(STAGE.format("word = 'two'"))
        os.utime(saved, ns=(stamp, stamp))
        saved.replace(code)
        eventually(lambda: says(client, "two"))
        assert not is_alive(a)

        code.write_text("def broken(:")
        eventually(lambda: "SyntaxError" in log.read_text())
        code.write_text("import words" + STAGE.format("word = words.WORD"))
        eventually(lambda: "No module named 'words'" in log.read_text())
        (tmp_path / "words.py").write_text("WORD = 'three'")
        eventually(lambda: says(client, "three"))
        assert serve.poll() is None and [each.pid for each in replicas(client, "b")] == [b]


def test_a_stage_that_is_broken_at_the_start_waits_for_a_save(tmp_path):
    code, log = tmp_path / "mine.py", tmp_path / "log"
    code.write_text("def broken(:")
    path = write_pipeline(tmp_path, {"a": {"uses": "mine:say", "output": "text"}})
    flags = ("--reload", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")
    with log.open("w") as errors, background("serve", path, *flags, stderr=errors) as serve:
        eventually(lambda: "waits for the next save" in log.read_text())
        code.write_text(STAGE.format("word = 'one'"))
        eventually(lambda: "test is ready" in log.read_text())
        serve.terminate()
        assert serve.wait(30) == 0


FILES = {
    "pack/__init__.py": ("", "a"),
    "pack/first.py": ("from . import near\ndef f():\n    import lazy.inner", "a"),
    "pack/near.py": ("from .deep.er import x\nfrom both import y", "a"),
    "pack/deep/er.py": ("from ..first import f", "a"),
    "pack/unused.py": ("", ""),
    "lazy/inner.py": ("", "a"),
    "steer.py": ("", "a"),
    "out.py": ("", "a"),
    "into.py": ("", "b"),
    "second.py": ("import both", "b"),
    "both.py": ("", "ab"),
    "elsewhere/installed.py": ("", "c"),
}


@pytest.mark.parametrize("file", FILES)
def test_a_file_belongs_to_the_stages_that_import_it(tmp_path, monkeypatch, file):
    for name, (text, _) in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    stages = {
        "a": {"uses": "pack.first:f", "plugin": "steer:Plugin"},
        "b": {"uses": "second:f", "output": "text"},
        "c": {"uses": "installed:f", "output": "text"},
    }
    edge = {"from": "a", "to": "b", "send": "out:f", "receive": "into:f"}
    pipeline = load_pipeline(write_pipeline(tmp_path, stages, [edge]))
    watched = {name: Sources(pipeline, name) for name in stages}
    os.utime(tmp_path / file, (1, 1))
    assert "".join(name for name in stages if watched[name].changed()) == FILES[file][1]


def test_http_takes_a_parameter_that_a_save_has_added(tmp_path):
    code = tmp_path / "mine.py"
    code.write_text(source := STAGE.format("word = request.params.get('word', 'none')"))
    path = write_pipeline(tmp_path, {"a": {"uses": "mine:say", "output": "text"}})
    with serving(path, "--reload") as (_, client):
        ask = partial(
            openai_client(client).chat.completions.create, model="test", messages=[user("x")]
        )
        assert ask().choices[0].message.content == "none"
        code.write_text(
            source + "from stagemesh import Param\nsay.params = {'word': Param(str, 'a')}"
        )
        eventually(lambda: says(client, "a"))
        assert ask(extra_body={"word": "b"}).choices[0].message.content == "b"
