"""A ping that waits behind data is no sign of a dead peer, and silence still is."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from cable import Cable
from caps import MIB, capped
from connection_kit import METADATA, TOKEN, served, with_params
from meshes import Talk, events, eventually, failure, replicas, texts
from stagemesh import AsyncClient, Client
from stagemesh.v1.mesh_pb2 import ConverseRequest
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub
from stagemesh.v1.stage_pb2 import CallRequest
from stagemesh.v1.stage_pb2_grpc import StageServiceStub
from stagemesh.wire.channels import CHANNEL_OPTIONS
from stagemesh.wire.values import Encoder

pytestmark = pytest.mark.slow

RATE = 125_000
# Twelve seconds' worth.
ANSWER = {"do": "count", "n": 15, "size": 100_000}
SIZE = ANSWER["n"] * ANSWER["size"]


def ours_reads(address):
    with Client(address, token=TOKEN) as client:
        return len("".join(texts(client.generate("", params={"a": ANSWER})))) == SIZE


def ours_reads_its_shared_stream(address):
    async def read():
        async with AsyncClient(address, token=TOKEN) as client:
            for _ in range(5):  # Until the stream is up.
                [chunk async for chunk in client.generate("")]
            stream = client.generate("", params={"a": ANSWER})
            return sum([len(chunk.text) async for chunk in stream]) == SIZE

    return asyncio.run(read())


def plain_reads(address):
    with grpc.insecure_channel(address) as channel:
        call = MeshServiceStub(channel).Generate(with_params(**ANSWER), metadata=METADATA)
        return sum(len(chunk.text) for response in call for chunk in response.chunks) == SIZE


def plain_reads_a_worker(address):
    request = CallRequest(inputs=[{}])
    for name, value in ANSWER.items():
        Encoder().value(value, request.params[name])
    with grpc.insecure_channel(address) as channel:
        call = StageServiceStub(channel).Call(request, metadata=METADATA)
        return sum(len(chunk.text) for response in call for chunk in response.chunks) == SIZE


def ours_sends(address, size=SIZE):
    with Client(address, token=TOKEN) as client:
        params = {"a": {"do": "one_by_one", "order": ["input"]}}
        [chunk] = client.generate("x" * size, params=params)
        return chunk.data["input"] == size


def the_release_sends(address):
    """Its client has the settings of a mesh process."""
    messages = [ConverseRequest(inputs=[{"text": "x" * 250_000}]) for _ in range(12)]
    with_params(messages[0], do="one_by_one", order=["input"])
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        return bool(list(MeshServiceStub(channel).Converse(iter(messages), metadata=METADATA)))


def test_slow_clients_are_served_and_cut_ones_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEMESH_SAME_HOST", "0")
    with served(tmp_path) as mesh, capped(mesh.pid, 150), contextlib.ExitStack() as stack:

        def cable(target=mesh.grpc, rate=RATE):
            return stack.enter_context(contextlib.closing(Cable(target, rate, 4 * MIB)))

        pool = stack.enter_context(ThreadPoolExecutor(8))
        clients = (ours_reads, ours_reads_its_shared_stream, plain_reads, ours_sends)
        slow = [pool.submit(each, cable().address) for each in clients]
        slow.append(pool.submit(ours_sends, cable().address, 900_000))  # It goes as one message.
        # Its own ping has five seconds, of which a window and a message take four at RATE.
        slow.append(pool.submit(the_release_sends, cable(rate=2 * RATE).address))
        worker = replicas(mesh.client)[0].address
        slow.append(pool.submit(plain_reads_a_worker, cable(worker).address))

        cut, talk, log = cable(rate=None), Talk(), tmp_path / "events"
        client = stack.enter_context(Client(cut.address, token=TOKEN))
        talk.say("one")
        stream = client.generate(talk, params={"a": {"log": str(log)}}, timeout=30)
        next(stream)
        cut.cuts[0].set()
        assert failure(stream).code is grpc.StatusCode.UNAVAILABLE
        eventually(lambda: events(log) == ["start", "cancelled"], 10)
        assert [each.result() for each in slow] == [True] * len(slow)
