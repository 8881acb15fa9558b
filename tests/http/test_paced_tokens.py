"""A token that comes alone takes a shorter way than those of a burst, and no client can tell."""

import asyncio
import contextlib
import json
import re
import socket

import grpc
import pytest
from websockets.sync.client import connect

from http_kit import address_of, post, posted, working
from meshes import eventually, mesh_fixture
from paced_stages import SAID
from realtime_kit import message, validated
from stagemesh import AsyncClient, MeshError
from stagemesh.v1.mesh_pb2 import GenerateRequest
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub

running, mesh = mesh_fixture(
    {"a": {"uses": "paced_stages:recite", "output": "text"}}, limits={"stall_timeout": 1}
)

BODIES = {
    "/v1/chat/completions": lambda how: {"messages": [{"role": "user", "content": how}]},
    "/v1/completions": lambda how: {"prompt": how},
    "/v1/responses": lambda how: {"input": how},
}


def without_ids(text):
    return re.sub(r'[0-9a-f]{24,}|"created(_at)?": \d+', "", text)


def streamed(mesh, path, how):
    with posted(mesh, path, BODIES[path](how) | {"stream": True}) as link:
        return link.getresponse().read().decode()


def text_in(stream):
    def of(event):
        if choices := event.get("choices"):
            return choices[0].get("text") or choices[0].get("delta", {}).get("content", "")
        return event["delta"] if event.get("type") == "response.output_text.delta" else ""

    return "".join(of(json.loads(each)) for each in re.findall(r"^data: (\{.*)", stream, re.M))


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(("end", "last"), [("", "!"), ("fail", "")])
def test_events_are_the_same_byte_for_byte(mesh, path, end, last):
    paced, burst = (streamed(mesh, path, f"{how} {end}") for how in ("paced", "burst"))
    assert text_in(paced) == SAID + last
    assert ("as asked" in paced) == bool(end)
    assert without_ids(paced) == without_ids(burst)


@pytest.mark.parametrize("path", BODIES)
def test_a_whole_answer_is_the_same(mesh, path):
    paced, burst = (json.dumps(post(mesh, path, BODIES[path](how))) for how in ("paced", "burst"))
    assert json.dumps(SAID[:40_000])[1:-1] in paced
    assert without_ids(paced) == without_ids(burst)


def test_a_client_of_http_1_0_gets_no_chunk_lengths(mesh):
    path, (host, port) = "/v1/completions", address_of(mesh).split(":")
    body = json.dumps({"prompt": "paced", "stream": True})
    head = f"POST {path} HTTP/1.0\r\nHost: {host}\r\nContent-Type: application/json\r\n"
    with socket.create_connection((host, port), 30) as link, link.makefile("rb") as answer:
        link.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        events = answer.read().decode().partition("\r\n\r\n")[2]
    assert without_ids(events) == without_ids(streamed(mesh, path, "burst"))


def test_realtime_events_are_the_same_and_each_has_its_own_id(mesh):
    def frames(how):
        with connect(f"ws://{address_of(mesh)}/v1/realtime", proxy=None) as line:
            line.recv()
            line.send(json.dumps({"type": "conversation.item.create", "item": message(how)}))
            line.send(json.dumps({"type": "response.create"}))
            got = [line.recv(30)]
            while validated(got[-1])["type"] != "response.done":
                got.append(line.recv(30))
        return got[2:]

    paced, burst = frames("paced"), frames("burst")
    events = list(map(json.loads, paced))
    assert "".join(each.get("delta", "") for each in events) == SAID + "!"
    assert len({each["event_id"] for each in events}) == len(events)
    assert list(map(without_ids, paced)) == list(map(without_ids, burst))


@pytest.mark.parametrize("shared_stream", [False, True])
def test_a_failure_follows_all_the_tokens_before_it(mesh, shared_stream):
    async def main():
        texts = []
        async with AsyncClient(mesh.address, shared_stream=shared_stream) as client:
            [chunk async for chunk in client.generate("burst")]
            with pytest.raises(MeshError, match="as asked"):
                async for chunk in client.generate("paced fail"):
                    texts.append(chunk.text)
        return "".join(texts)

    assert asyncio.run(main()) == SAID


def test_clients_that_read_nothing_hold_their_stage_back_and_are_dropped(mesh, tmp_path):
    counts = {name: tmp_path / name for name in ("grpc", "http")}
    with contextlib.ExitStack() as stack:
        channel = stack.enter_context(
            grpc.insecure_channel(mesh.address, [("grpc.http2.bdp_probe", 0)])
        )
        call = MeshServiceStub(channel).Generate(
            GenerateRequest(inputs=[{"text": str(counts["grpc"])}])
        )
        stack.enter_context(
            posted(mesh, "/v1/completions", {"prompt": str(counts["http"]), "stream": True})
        )
        eventually(lambda: all(each.exists() for each in counts.values()))
        eventually(lambda: not working(mesh))
        assert all(int(each.read_text()) < 300 for each in counts.values())
        with pytest.raises(grpc.RpcError, match="stall_timeout"):
            list(call)
