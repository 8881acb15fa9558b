"""The contracts under buf, and the examples' clients against a live mesh that wants a token."""

import json
import os
import re
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest

from meshes import replicas, serving
from paths import ROOT

EXAMPLES = ROOT / "examples"
TOKEN = "a token for the examples"


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def run(*command, token=TOKEN, fails=False):
    env = {**os.environ, "STAGEMESH_TOKEN": token, "GOFLAGS": "-p=1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr if fails else done.stdout


def test_the_contracts_are_clean_and_keep_what_was_released():
    need("buf", "make")
    run("make", "-C", ROOT, "check-protos")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("string finish_reason = 10;", "bytes finish_reason = 10;", "changed type"),
        ("string text = 1;", "string text = 1000;", "was deleted"),
        ("// Sound.\n", "\n", "non-empty comment"),
    ],
)
def test_a_broken_contract_fails_the_check(tmp_path, old, new, complaint):
    need("buf", "make")
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    proto = tmp_path / "protos/stagemesh/v1/chunk.proto"
    proto.write_text(proto.read_text().replace(old, new))
    assert complaint in run(
        "make", "-C", tmp_path, "-f", ROOT / "Makefile", "check-protos", fails=True
    )


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAGEMESH_TOKEN", TOKEN)
        with serving(EXAMPLES / "tones.yaml") as (_, client):
            yield client


def messages(output):
    return [json.loads(each) for each in re.findall(r"^\{$.*?^\}$", output, re.M | re.S)]


def chunks(output):
    return [chunk for message in messages(output) for chunk in message.get("chunks", ())]


def test_grpcurl_needs_only_reflection(mesh):
    need("grpcurl")
    output = run(EXAMPLES / "grpcurl.sh", mesh.address)

    assert "stagemesh.v1.MeshService" in output.splitlines()
    health, described, *_, cancelled = messages(output)
    assert (health, described["name"]) == ({"status": "SERVING"}, "tones")
    said = [(chunk.get("turn", 0), chunk["text"]) for chunk in chunks(output) if "text" in chunk]
    assert said == [(0, "hello"), (0, " mesh"), (0, "first"), (1, "second")]
    assert [chunk["embeds"]["shape"] for chunk in chunks(output) if "embeds" in chunk] == [
        ["2", "3"]
    ]
    assert cancelled == {"cancelled": False}
    assert "Unauthenticated" in run(EXAMPLES / "grpcurl.sh", mesh.address, token="no", fails=True)


def test_grpcurl_calls_one_stage_and_shows_an_error_s_details(mesh):
    need("grpcurl")
    grpcurl = ("grpcurl", "-plaintext", "-H", f"authorization: Bearer {TOKEN}", "-d")
    request = {"inputs": [{"text": "hi"}], "params": {"width": {"int_value": 2}}}
    worker = replicas(mesh, "embed")[0].address
    output = run(*grpcurl, json.dumps(request), worker, "stagemesh.v1.StageService/Call")
    assert [chunk["embeds"]["shape"] for chunk in chunks(output)] == [["1", "2"]]

    request["params"] = {"embed": {"fields": {"width": {"int_value": 0}}}}
    method = "stagemesh.v1.MeshService/Generate"
    output = run(*grpcurl, json.dumps(request), mesh.address, method, fails=True)
    assert "InvalidArgument" in output
    assert '"stage": "embed"' in output


def build_go():
    need("make", "go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc")
    if not Path("/usr/share/gocode/src/google.golang.org/grpc").exists():
        pytest.skip("needs Debian's golang-google-grpc-dev")
    run("make", "-C", EXAMPLES / "go")
    return [EXAMPLES / "go/build/client"]


def build_rust():
    need("cargo", "protoc")
    manifest = ("--manifest-path", EXAMPLES / "rust/Cargo.toml")
    run("cargo", "build", "-j1", *manifest)
    return ["cargo", "run", "--quiet", *manifest, "--"]


@pytest.mark.timeout(900)  # A first build on a busy machine.
@pytest.mark.parametrize("build", [build_go, build_rust], ids=["go", "rust"])
def test_a_client_gets_text_sound_and_a_tensor_over_4_mib(mesh, tmp_path, build):
    text, count = "größer als vier MiB", 4 * 500_000
    command = (*build(), mesh.address, text, tmp_path / "speech.wav")

    assert run(*command).splitlines() == [text, f"tensor 4x500000, sum {count * (count - 1) // 2}"]
    with wave.open(str(tmp_path / "speech.wav")) as wav:
        assert wav.getparams()[:4] == (1, 2, 16000, 4 * 3200)
        sounds = np.frombuffer(wav.readframes(4 * 3200), "<i2").reshape(4, 3200)
    pitches = np.abs(np.fft.rfft(sounds)).argmax(axis=1) * 5
    assert pitches.tolist() == [200 + 40 * len(word) for word in text.split()]
    assert "the bearer token is missing or wrong" in run(*command, token="no", fails=True)
