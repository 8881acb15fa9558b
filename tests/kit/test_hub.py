"""Checkpoints from a mock Hub on loopback.

The Hub's client reads its settings when it is imported, so it runs in a child process.
"""

import hashlib
import json
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import transformers

import tiny
from stagemesh import MeshError
from stagemesh.pipeline import hub as client
from stagemesh.pipeline.load import load_pipeline
from stagemesh_services.kit import Checkpoint, hub_files
from stagemesh_services.models.diffusion.files import Files

REPO = "org/tiny"
FIRST, SECOND = "a" * 40, "b" * 40
WHOLE = (FIRST, tiny.CHAT_TEMPLATE, 7)
OUTAGES = {"drops": "RemoteProtocolError|ReadError", "errs": "503", "hangs": "Timeout"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if REPO not in path:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        hub.requests.append(path)
        if hub.outage == "hangs":
            self.rfile.read(1)  # until the client leaves
        if hub.outage:
            return self.reply(503, {}) if hub.outage == "errs" else None
        kind, revision, name = re.search(rf"{REPO}/?(\w*)/?([^/]*)/?(.*)", path).groups()
        commit = hub.refs.get(revision or "main", revision)
        if (files := hub.commits.get(commit)) is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit}
        hub.refs |= hub.moves
        if name and name not in files:
            return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        if name in hub.withheld:
            return self.reply(403, {})
        if kind == "resolve":
            etag = hashlib.sha1(files[name]).hexdigest()
            return self.reply(200, headers | {"ETag": etag}, files[name])
        body = {"id": REPO, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        if kind == "tree":
            body = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
        return self.reply(200, {}, json.dumps(body).encode())

    do_HEAD = do_POST = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def files_of(folder, top_k=7, **options):
    model = tiny.causal_model()
    model.generation_config.update(do_sample=True, top_k=top_k)
    model.save_pretrained(folder, **options)
    tiny.byte_tokenizer().save_pretrained(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()} | {"notes.txt": b"unread"}


def settings(home, port):
    return {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
    ):
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.home = tmp_path_factory.mktemp("home")
        hub.run = lambda *call, **options: child.submit(*call, **options).result(120)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in settings(hub.home, hub.server_port).items():
                patch.setenv(name, value)
            hub.run(os.getpid)
        yield hub
        hub.shutdown()


@pytest.fixture
def hub(server, tmp_path):
    # A new path each time, since the client remembers what it has read from one.
    (server.home / "hub").unlink(missing_ok=True)
    (server.home / "hub").symlink_to(tmp_path)
    server.commits = {FIRST: files_of(tmp_path / "1"), SECOND: files_of(tmp_path / "2", top_k=9)}
    server.refs, server.moves = {"main": FIRST, "next": SECOND}, {}
    server.requests, server.withheld, server.outage = [], (), None
    return server


def go_down(hub, outage):
    hub.outage, hub.requests = outage, []


def fetched(hub):
    return {path.split("/", 5)[5] for path in hub.requests if "/resolve/" in path}


def start(timeout=10, offline=False, **args):
    """What a chat stage reads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "_TIMEOUT_SECONDS", timeout)
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        checkpoint = Checkpoint(REPO, args=args)
        template, generation = checkpoint.tokenizer.chat_template, checkpoint.generation_config
        checkpoint.load()
    return checkpoint.commit, template, generation.top_k


def resolve():
    return load_pipeline(REPO).name


def from_pretrained(*kinds):
    for kind in kinds:
        getattr(transformers, kind).from_pretrained(REPO)


def test_every_file_is_of_one_commit_though_the_branch_moves(hub):
    hub.moves = {"main": SECOND}
    assert hub.run(start) == WHOLE
    assert all(FIRST in path for path in hub.requests[1:])


@pytest.mark.parametrize("revision", ["next", SECOND])
def test_a_revision_is_fetched_and_then_cached(hub, revision):
    assert hub.run(start, revision=revision) == (SECOND, tiny.CHAT_TEMPLATE, 9)
    go_down(hub, "errs")
    assert hub.run(start, revision=revision)[0] == SECOND


def test_an_unknown_revision_or_model_is_named(hub):
    with pytest.raises(MeshError, match=r"org/tiny.*RevisionNotFound.*typo"):
        hub.run(start, revision="typo")
    with pytest.raises(MeshError, match=r"org/other.*RepositoryNotFound"):
        hub.run(Checkpoint, "org/other")


def test_a_branch_stays_until_a_download_moves_it(hub):
    hub.run(start)
    hub.refs["main"] = SECOND
    assert hub.run(start) == WHOLE
    hub.run(huggingface_hub.hf_hub_download, REPO, "config.json")
    assert hub.run(start) == (SECOND, tiny.CHAT_TEMPLATE, 9)


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_only_the_weights_that_are_read_are_fetched(hub, tmp_path, shard_size):
    needed = files_of(tmp_path / "3", max_shard_size=shard_size)
    copies = ["consolidated.safetensors", "pytorch_model.bin", "original/model.safetensors"]
    hub.commits[FIRST] = needed | dict.fromkeys([*copies, "onnx/config.json", "code.py"], b"x")
    hub.run(start, load_format="dummy")
    assert fetched(hub) == {name for name in needed if not name.endswith(".safetensors")}
    assert hub.run(start) == WHOLE
    assert fetched(hub) == set(needed)


def test_pickled_weights_are_refused_and_no_conversion_is_asked_for(hub):
    files = hub.commits[FIRST]
    files["pytorch_model.bin"] = files.pop("model.safetensors")
    with pytest.raises(MeshError, match=r"org/tiny has no \.safetensors file"):
        hub.run(start)
    assert all(re.search("/(revision|resolve)/", path) for path in hub.requests)
    assert fetched(hub) == files.keys() - {"pytorch_model.bin"}


@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, None], ids=["chat", "base"])
@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
@pytest.mark.parametrize(
    "caching",
    [
        (start,),
        (from_pretrained, "AutoTokenizer", "GenerationConfig", "AutoModelForCausalLM"),
    ],
    ids=lambda call: call[0].__name__,
)
def test_a_cached_model_asks_the_hub_nothing(hub, tmp_path, caching, shard_size, template):
    hub.commits[FIRST] = files_of(tmp_path / "3", max_shard_size=shard_size)
    if not template:
        del hub.commits[FIRST]["chat_template.jinja"]
    hub.run(*caching)
    go_down(hub, "hangs")
    assert (hub.run(resolve), hub.run(start)) == ("chat", (FIRST, template, 7))
    assert hub.requests == []


def test_a_copy_made_by_hf_download_serves_offline(hub):
    del hub.commits[FIRST]["chat_template.jinja"], hub.commits[FIRST]["generation_config.json"]
    hub.run(huggingface_hub.snapshot_download, REPO)
    go_down(hub, "errs")
    assert hub.run(start, offline=True)[:2] == (FIRST, None)
    # As older versions leave it.
    shutil.rmtree(hub.home / "hub/models--org--tiny/trees", ignore_errors=True)
    assert hub.run(start, offline=True)[:2] == (FIRST, None)


def test_a_cache_with_no_record_is_checked_if_the_hub_answers(hub):
    hub.run(from_pretrained, "AutoTokenizer", "AutoModelForCausalLM")
    cache = hub.home / "hub/models--org--tiny"
    shutil.rmtree(cache / ".no_exist")  # As behind a mirror whose 404 names no commit.
    go_down(hub, "errs")
    (cache / "snapshots" / FIRST / "generation_config.json").rename(cache / "aside")
    with pytest.raises(MeshError, match=r"only in part.*503"):
        hub.run(start)
    (cache / "aside").rename(cache / "snapshots" / FIRST / "generation_config.json")
    (cache / "snapshots" / FIRST / "chat_template.jinja").unlink()
    go_down(hub, "hangs")
    assert hub.run(start) == (FIRST, None, 7), "it looks like a model that has no template"
    assert len(hub.requests) == 1
    hub.outage = None
    assert hub.run(start) == WHOLE


@pytest.mark.parametrize("outage", OUTAGES)
def test_a_model_that_is_not_cached_fails_after_one_request(hub, outage):
    go_down(hub, outage)
    with pytest.raises(MeshError, match=f"org/tiny is not cached.*({OUTAGES[outage]})"):
        hub.run(start, timeout=0.5 if outage == "hangs" else 10)
    assert len(hub.requests) == 1


def test_the_command_says_that_the_hub_refuses(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = subprocess.run(
            [sys.executable, "-m", "stagemesh_coordinator", "check", REPO],
            env=os.environ | settings(tmp_path, closed.getsockname()[1]),
            capture_output=True,
            text=True,
        )
    assert done.returncode and "Traceback" not in done.stderr
    assert re.search("org/tiny is not cached.*refused", done.stderr)


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "generation_config.json", "notes.txt", "model.safetensors"]
)
def test_half_a_download_is_refused_and_later_completed(hub, name):
    hub.withheld = [name]
    with pytest.raises(MeshError, match=f"org/tiny.*403.*{name}"):
        hub.run(start)
    hub.withheld = ()
    go_down(hub, "errs")
    with pytest.raises(MeshError, match=r"only in part.*503"):
        hub.run(start)
    assert len(hub.requests) == 1
    hub.outage = None
    assert hub.run(start) == WHOLE


def test_a_branch_is_looked_up_until_its_commit_has_given_weights(hub):
    hub.run(resolve)
    del hub.commits[FIRST]
    hub.refs["main"] = SECOND
    assert hub.run(start)[0] == SECOND


def test_any_cached_commit_serves_for_named_files_while_the_hub_is_down(hub):
    hub.commits[FIRST]["a"], hub.commits[SECOND]["b"] = b"a", b"b"
    first = hub.run(hub_files, REPO, "a")
    hub.refs["main"] = SECOND
    hub.run(hub_files, REPO, "b")
    go_down(hub, "errs")
    assert hub.run(hub_files, REPO, "a") == first
    with pytest.raises(MeshError, match="503"):
        hub.run(hub_files, REPO, "a", revision="main")


@pytest.mark.parametrize("kind", ["AutoConfig", "AutoTokenizer", "AutoModel"])
def test_what_another_program_cached_in_part_is_not_taken_for_whole(hub, kind):
    hub.run(from_pretrained, kind)
    go_down(hub, "errs")
    with pytest.raises(MeshError, match=r"only in part.*503"):
        hub.run(start)
    hub.outage = None
    assert hub.run(start) == WHOLE


def test_named_files_come_from_one_commit_that_has_them_all(hub):
    hub.commits[FIRST]["old/voice"] = hub.commits[SECOND]["old/voice"] = b"old"
    hub.commits[SECOND]["new/voice"] = b"new"
    (old,) = hub.run(hub_files, REPO, "old/voice")
    hub.refs["main"] = SECOND
    with pytest.raises(MeshError, match="org/tiny has no typo"):
        hub.run(hub_files, REPO, "typo")
    go_down(hub, "errs")
    assert hub.run(hub_files, REPO, "old/voice") == [old]
    hub.outage = None
    both = hub.run(hub_files, REPO, "old/voice", "new/voice")
    assert [(path.parts[-3], path.read_text()) for path in both] == [
        (SECOND, "old"),
        (SECOND, "new"),
    ]


def diffusers_repository(mark):
    parts = {"tokenizer": ["transformers", "T5Tokenizer"], "vae": ["diffusers", "AutoencoderKL"]}
    shards = {"weight_map": {"a": "shard.safetensors"}}
    return {
        "model_index.json": json.dumps({"_class_name": "ZImagePipeline", **parts}).encode(),
        "single_file.safetensors": mark,
        "tokenizer/tokenizer.json": mark,
        "vae/config.json": json.dumps({"mark": mark.decode()}).encode(),
        "vae/diffusion_pytorch_model.safetensors.index.json": json.dumps(shards).encode(),
        "vae/shard.safetensors": mark,
        "vae/diffusion_pytorch_model.fp16.safetensors": mark,
        "vae/diffusion_pytorch_model.bin": mark,
        "vae/code.py": mark,
    }


def read_vae(revision=None):
    files = Files(REPO, revision)
    assert files.fetch_weights("vae") is None
    shard = (files.part("vae") / "shard.safetensors").read_bytes()
    return {files.json("vae/config.json")["mark"].encode(), shard}


@pytest.mark.parametrize("more", [{}, {"config.json": b"{}"}])
def test_a_diffusers_stage_fetches_only_its_part(hub, more):
    hub.commits = {FIRST: diffusers_repository(b"1") | more, SECOND: diffusers_repository(b"2")}
    assert hub.run(resolve) == "diffusion"
    hub.refs["main"] = SECOND
    assert hub.run(read_vae) == {b"1"}
    assert fetched(hub) - more.keys() == {
        "model_index.json",
        "vae/config.json",
        "vae/diffusion_pytorch_model.safetensors.index.json",
        "vae/shard.safetensors",
    }
    assert hub.run(read_vae, "next") == {b"2"}
    go_down(hub, "errs")
    assert (hub.run(resolve), hub.run(read_vae), hub.requests) == ("diffusion", {b"1"}, [])
    # As a cache that diffusers has filled, with no record of the commit's files.
    shutil.rmtree(hub.home / "hub/models--org--tiny/stagemesh")
    assert hub.run(read_vae) == {b"1"}


def read_codec():
    codec = Checkpoint(REPO).part("codec")
    return codec.json("config.json")["mark"], (
        codec.with_weights() / "model.safetensors"
    ).read_text()


def with_codec(hub):
    for commit, files in hub.commits.items():
        files["codec/config.json"] = json.dumps({"mark": commit}).encode()
        files["codec/model.safetensors"] = commit.encode()


def test_a_part_is_fetched_without_the_other_weights_and_then_asks_the_hub_nothing(hub):
    with_codec(hub)
    hub.moves = {"main": SECOND}
    assert hub.run(read_codec) == (FIRST, FIRST)
    assert fetched(hub) == hub.commits[FIRST].keys() - {"model.safetensors"}
    go_down(hub, "errs")
    assert (hub.run(read_codec), hub.requests) == ((FIRST, FIRST), [])


def test_a_part_that_its_authors_package_cached_asks_the_hub_nothing(hub):
    with_codec(hub)
    hub.run(from_pretrained, "AutoTokenizer", "AutoModelForCausalLM")
    for name in ("config.json", "model.safetensors"):
        hub.run(huggingface_hub.hf_hub_download, REPO, f"codec/{name}")
    go_down(hub, "errs")
    assert (hub.run(read_codec), hub.requests) == ((FIRST, FIRST), [])
