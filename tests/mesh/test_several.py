"""One coordinator with several pipelines, over HTTP and gRPC and from the commands."""

import asyncio
import json
import os
import signal
import subprocess
from types import SimpleNamespace

import grpc
import openai
import pytest
import yaml
from grpc import StatusCode

from http_kit import chromium, openai_client, post, user
from meshes import (
    Talk,
    background,
    eventually,
    failure,
    free_address,
    http_get,
    metric,
    texts,
)
from paths import SUPPORT
from stagemesh import AsyncClient, Client, MeshError, launch
from stagemesh.v1.mesh_pb2 import ConverseRequest
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub
from stagemesh_coordinator.cli import main

CODE = '''
from pathlib import Path
from stagemesh import Chunk

class Signs:
    """Adds its model to what it is told. It cannot load while a file named `broken` is there."""
    openai_tasks = ("chat",)

    def __init__(self, model, device, args):
        self.model = model
        if Path(__file__).with_name("broken").exists():
            raise OSError("no weights")

    async def __call__(self, request):
        async for chunk in request.inputs:
            yield Chunk(text=f"{chunk.text} by {self.model}")
'''
SAY = {"uses": "http_stages:say", "output": "audio"}


def write(folder, name, model, limits=None, **stages):
    """Each pipeline has a module and a stage of the same names as the others'."""
    (folder := folder / name).mkdir()
    (folder / "signing.py").write_text(CODE)
    (folder / "http_stages.py").symlink_to(SUPPORT / "http_stages.py")
    answer = {"uses": "signing:Signs", "model": model, "output": "text"}
    document = {"stages": {"answer": answer, **stages}, "limits": limits}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(document))
    return folder / f"{name}.yaml"


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    paths = [
        write(folder, "plain", "org/small", {"max_requests": 1}),
        write(folder, "talker", "org/large", say=SAY),
        write(folder, "twin", "org/large"),
    ]
    with launch(paths, overrides=["twin:limits.max_request_mb=1"]) as client:
        yield client


def chat(api, model):
    answer = api.chat.completions.create(model=model, messages=[user("hi")])
    return answer.model, answer.choices[0].message.content


def test_a_name_or_a_stages_model_chooses_over_http(mesh):
    with openai_client(mesh) as api:
        assert [model.id for model in api.models.list()] == ["plain", "talker", "twin"]
        assert chat(api, "plain") == chat(api, "org/small") == ("plain", "hi by org/small")
        assert chat(api, "twin") == ("twin", "hi by org/large")
        assert api.models.retrieve("org/small").id == "plain"
        with pytest.raises(openai.NotFoundError, match="has 'plain', 'talker', 'twin'"):
            api.models.retrieve("tts-1")


@pytest.mark.parametrize("model", ["tts-1", "org/large", None])
def test_another_name_goes_to_the_only_pipeline_that_can(mesh, model):
    with openai_client(mesh) as api:
        sound = api.audio.speech.create(model=model, input="a", voice="high", response_format="pcm")
    assert len(sound.content) == pytest.approx(24000, abs=100)


@pytest.mark.parametrize(
    ("path", "model", "code", "words"),
    [
        ("chat/completions", "gpt-4o", "model_not_found", "one of 'plain', 'talker', 'twin'"),
        ("chat/completions", None, "model_not_found", "one of 'plain', 'talker', 'twin'"),
        ("chat/completions", "org/large", "model_not_found", "one of 'talker', 'twin'"),
        ("audio/speech", "plain", "unsupported_task", "'plain' cannot read text aloud"),
        ("images/generations", "dall-e-3", "unsupported_task", "'twin' can make images"),
    ],
)
def test_where_several_can_or_none_it_is_not_found(mesh, path, model, code, words):
    body = {"model": model, "messages": [user("a")], "input": "a", "prompt": "a"}
    status, answer = post(mesh, f"/v1/{path}", body)
    assert (status, answer["error"]["code"], answer["error"]["param"]) == (404, code, "model")
    assert words in answer["error"]["message"]


def test_model_chooses_in_every_kind_of_call(mesh):
    assert texts(mesh.generate("a", model="plain")) == ["a by org/small"]
    assert texts(mesh.generate(iter("a"), model="twin")) == ["a by org/large"]

    async def shared():
        async with AsyncClient(mesh.address) as client:
            assert (await client.describe(model="twin")).name == "twin"
            while not (client._shared._link and client._shared._link.greeted.is_set()):
                [chunk async for chunk in client.generate("a", model="twin")]
            with pytest.raises(MeshError, match="NOT_FOUND"):
                await anext(client.generate("a"))
            streams = [client.generate("a", model=name) for name in ("org/small", "twin")]
            return [chunk.text for stream in streams async for chunk in stream]

    assert asyncio.run(shared()) == ["a by org/small", "a by org/large"]


def test_over_grpc_the_job_is_what_the_request_names(mesh):
    for job in ({"outputs": ["audio"]}, {"entry": "say"}, {"params": {"say": {"speed": 2}}}):
        assert any(chunk.audio for chunk in mesh.generate("a", model="tts-1", **job))
    several = failure(mesh.generate("a", model="gpt-4o", outputs=["text"]))
    assert (several.code, several.param) == (StatusCode.NOT_FOUND, "model")
    assert several.message.endswith("one of 'plain', 'talker', 'twin'")
    for model in ("", "plain"):
        none = failure(mesh.generate("a", model=model, outputs=["image" if not model else "audio"]))
        assert (none.code, none.param) == (StatusCode.INVALID_ARGUMENT, "outputs")


def test_a_conversation_cannot_change_its_pipeline(mesh):
    messages = [ConverseRequest(model="twin"), ConverseRequest(model="plain")]
    with grpc.insecure_channel(mesh.address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(MeshServiceStub(channel).Converse(iter(messages)))
    assert caught.value.details() == "only the first message may set model"


def test_describe_lists_the_names(mesh):
    first, chosen = mesh.describe(), mesh.describe(model="talker")
    assert first.pipelines == chosen.pipelines == ["plain", "talker", "twin"]
    assert (first.name, [stage.name for stage in chosen.stages]) == ("plain", ["answer", "say"])
    [voice] = [param for param in chosen.stages[1].params if param.name == "voice"]
    assert [each.string_value for each in voice.choices] == ["plain", "high"]
    with pytest.raises(MeshError, match=r"NOT_FOUND.*'plain', 'talker', 'twin'"):
        mesh.describe(model="other")


def test_limits_are_each_pipelines_own_and_ids_are_shared(mesh):
    def reports():
        return metric(mesh, "stagemesh_stage_duration_seconds_count", pipeline="plain")

    talk, before = Talk(), reports()
    held = mesh.generate(talk, model="plain", request_id="held")
    talk.say("a")
    next(held)
    assert failure(mesh.generate("a", model="plain")).code is StatusCode.RESOURCE_EXHAUSTED
    assert texts(mesh.generate("a", model="twin")) == ["a by org/large"]
    assert "max_request_mb" in failure(mesh.generate("a" * 2**21, model="twin")).message
    assert texts(mesh.generate("a" * 2**21, model="talker", outputs=["answer"]))
    twice = failure(mesh.generate("a", model="twin", request_id="held"))
    assert twice.code is StatusCode.ALREADY_EXISTS
    in_flight = "stagemesh_requests_in_flight"
    assert [metric(mesh, in_flight, pipeline=name) for name in ("plain", "twin")] == [1, 0]
    assert mesh.cancel("held")
    assert failure(held).code is StatusCode.CANCELLED
    talk.end()
    # A cancelled stage reports after the client has its status, and another test counts reports.
    eventually(lambda: reports() == before + 1)


def test_the_series_of_two_pipelines_stay_apart(mesh):
    def counts():
        return [
            metric(mesh, name, pipeline=pipeline)
            for pipeline in ("plain", "twin")
            for name in ("stagemesh_requests_total", "stagemesh_stage_duration_seconds_count")
        ]

    before = counts()
    list(mesh.generate("a", model="twin"))
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [0, 0, 1, 1]
    targets = json.loads(http_get(mesh.describe().http_address, "/targets"))
    assert [(each["labels"].get("pipeline"), each["labels"].get("stage")) for each in targets] == [
        (None, None),
        ("plain", "answer"),
        ("talker", "answer"),
        ("talker", "say"),
        ("twin", "answer"),
    ]


def test_the_commands_choose_with_model(mesh, capsys):
    def command(*args, status=0):
        assert main([*args, "--address", mesh.address]) == status
        return capsys.readouterr()

    assert command("run", "--text=a", "--model=org/small").out == "a by org/small\n"
    assert "one of: plain, talker, twin" in command("run", "--text=a", status=2).err
    assert not json.loads(command("bench", "--text=a", "--model=twin", "--json").out)["errors"]
    rows = [line.split()[0] for line in command("status").out.splitlines()]
    assert rows == ["stage", "plain/answer", "talker/answer", "talker/say", "twin/answer"]
    shown = json.loads(command("status", "--json", "--model=talker").out)
    assert [list(each["stages"]) for each in shown["pipelines"]] == [["answer", "say"]]


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def test_the_console_chooses_a_pipeline(mesh, browser):
    from playwright.sync_api import expect

    with browser.new_page() as page:
        page.goto(f"http://{mesh.describe().http_address}/")
        for name, stages, answer in [
            ("talker", ["answer", "say"], "hi by org/large"),
            ("plain", ["answer"], "hi by org/small"),
        ]:
            page.select_option("#pipeline", name)
            expect(page.locator(".stage strong")).to_have_text(stages, timeout=30_000)
            page.fill("#text", "hi")
            page.press("#text", "Enter")
            expect(page.locator("article .text")).to_have_text([answer], timeout=30_000)


def test_a_pipeline_alone_takes_any_name_and_labels_nothing(tmp_path):
    with launch(write(tmp_path, "alone", "m")) as client, openai_client(client) as api:
        assert chat(api, "gpt-4o") == ("alone", "hi by m")
        assert texts(client.generate("a", model="gpt-4o")) == ["a by m"]
        exposed = http_get(client.describe().http_address, "/metrics")
    assert 'stagemesh_requests_total{code="OK"} 2.0' in exposed
    assert "pipeline=" not in exposed


def test_a_stage_that_fails_to_load_stops_all_and_names_its_pipeline(tmp_path):
    paths = [write(tmp_path, "good", "a"), write(tmp_path, "bad", "b")]
    (tmp_path / "bad" / "broken").touch()
    words = "stage 'answer': it failed to load in the pipeline 'bad': OSError: no weights"
    with pytest.raises(MeshError, match=words), launch(paths):
        pass


def test_an_outage_moves_no_request_and_spares_the_other_pipeline(tmp_path):
    paths = [write(tmp_path, "up", "a"), write(tmp_path, "shaky", "b", say=SAY)]
    broken, code = tmp_path / "shaky" / "broken", tmp_path / "shaky" / "signing.py"
    broken.touch()
    address, log = free_address(), tmp_path / "log"
    flags = ("--reload", "--listen", address, "--http", "127.0.0.1:0")

    def state(model):
        return [r.state for r in client.describe(model=model).stages[0].replicas]

    def statuses():
        bodies = [{"model": model, "messages": [user("a")]} for model in ("up", "shaky", "gpt-4o")]
        return [post(known, "/v1/chat/completions", body)[0] for body in bodies]

    with (
        log.open("w") as errors,
        background("serve", *paths, *flags, stdout=subprocess.DEVNULL, stderr=errors) as server,
        Client(address) as client,
    ):
        eventually(lambda: "shaky/answer failed to load" in log.read_text(), 60)
        eventually(lambda: state("up") == ["ready"], 60)
        # Asked once, since a Describe that crosses the GOAWAY of the drain below would fail.
        described = client.describe()
        known = SimpleNamespace(describe=lambda: described)
        assert statuses() == [200, 503, 503], "what `shaky` can do is not known yet"
        broken.unlink()
        code.write_text(CODE + "\n")
        eventually(lambda: "up, shaky are ready" in log.read_text(), 60)
        assert "reloading up/" not in log.read_text()

        broken.touch()
        os.kill(client.describe(model="shaky").stages[0].replicas[0].pid, signal.SIGKILL)
        eventually(lambda: "ready" not in state("shaky"))
        assert statuses() == [200, 503, 404]
        assert failure(client.generate("a")).code is StatusCode.NOT_FOUND
        assert (
            post(client, "/v1/chat/completions", {"model": "b", "messages": [user("a")]})[0] == 503
        )
        with pytest.raises(OSError, match="503"):
            http_get(client.describe().http_address, "/readyz")

        talk = Talk()
        running = client.generate(talk, model="up")
        talk.say("1")
        next(running)
        server.terminate()
        eventually(lambda: statuses()[0] == 503)
        talk.say("2")
        talk.end()
        assert texts(running) == ["2 by a"]
        assert server.wait(60) == 0
