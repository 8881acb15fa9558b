"""Calls that are on their way as a coordinator begins to drain."""

import asyncio
import contextlib
import signal
import socketserver
import struct
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from cable import Cable
from caps import capped
from connection_kit import METADATA, TOKEN, served, with_params
from meshes import eventually, failure, replicas, texts
from stagemesh import AsyncClient, Client, MeshError
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub

pytestmark = pytest.mark.slow


def test_calls_that_a_busy_coordinator_has_yet_to_take_are_served(tmp_path):
    with served(tmp_path) as mesh, capped(mesh.pid, 100), grpc.insecure_channel(mesh.grpc) as line:
        generate = MeshServiceStub(line).Generate
        list(generate(with_params(), metadata=METADATA))
        mesh.process.send_signal(signal.SIGSTOP)
        calls = [generate(with_params(), metadata=METADATA) for _ in range(40)]
        mesh.process.terminate()
        mesh.process.send_signal(signal.SIGCONT)
        assert all(list(call)[-1].HasField("summary") for call in calls)


def keep_asking(address, is_over):
    with Client(address, token=TOKEN) as client:
        outcomes = Counter()
        while not is_over.is_set():
            try:
                outcomes[texts(client.generate("whole"))[0]] += 1
            except MeshError as error:
                outcomes[str(error)] += 1
        return outcomes


async def keep_asking_at_once(address, is_over, shared_stream):
    async def lane():
        while not is_over.is_set():
            try:
                outcomes.update([chunk.text async for chunk in client.generate("whole")])
            except MeshError as error:
                outcomes[str(error)] += 1

    outcomes = Counter()
    async with AsyncClient(address, token=TOKEN, shared_stream=shared_stream) as client:
        await asyncio.gather(*(lane() for _ in range(8)))
    return outcomes


def test_clients_that_never_pause_lose_no_request(tmp_path_factory):
    async def both():
        return await asyncio.gather(*(keep_asking_at_once(*asking, each) for each in (True, False)))

    with (
        served(tmp_path_factory.mktemp("old")) as old,
        served(tmp_path_factory.mktemp("new")) as new,
        capped(old.pid, 100),
        # Slow, so that calls are sure to cross the GOAWAY.
        contextlib.closing(Cable(old.grpc, rate=200_000)) as balancer,
        ThreadPoolExecutor(5) as pool,
    ):
        asking = balancer.address, threading.Event()
        try:
            blocking = [pool.submit(keep_asking, *asking) for _ in range(4)]
            others = pool.submit(asyncio.run, both())
            eventually(lambda: len(balancer.cuts) >= 6)
            time.sleep(0.5)  # For the shared stream to come up.
            balancer.target = ("127.0.0.1", int(new.grpc.rpartition(":")[2]))
            old.process.terminate()
            assert old.process.wait(60) == 0
        finally:
            asking[1].set()
        for outcomes in (*(each.result() for each in blocking), *others.result()):
            assert set(outcomes) == {"whole"}, outcomes


@contextlib.contextmanager
def dropping():
    """A server that cancels every call as gRPC's core does, with no status of its own."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            seen.append(details.method.rpartition("/")[2])
            return grpc.stream_stream_rpc_method_handler(drop)

    def drop(_, context):
        times_left.append(context.time_remaining())
        time.sleep(0.2)
        context.cancel()
        yield from ()

    seen, times_left, server = [], [], grpc.server(ThreadPoolExecutor(2), [Handler()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}", seen, times_left
    finally:
        server.stop(0).wait()


def test_only_a_whole_request_is_sent_again_and_not_for_ever():
    with dropping() as (address, seen, times_left), Client(address) as client:
        for inputs in ("whole", iter(["streamed"])):
            error = failure(client.generate(inputs, timeout=9))
            assert error.code is grpc.StatusCode.UNAVAILABLE and "again" in error.message
        assert seen == ["Generate"] * 4 + ["Converse"]
        assert times_left[3] < 8.6


@pytest.mark.parametrize(("last_taken", "calls"), [(0, 4), (1, 1)])
def test_a_call_is_sent_again_only_if_the_goaway_says_that_it_was_not_taken(last_taken, calls):
    headers, settings, goaway, seen = 1, 4, 7, []

    class Leaving(socketserver.StreamRequestHandler):
        def send(self, kind, body):
            self.wfile.write(len(body).to_bytes(3) + struct.pack(">BBI", kind, 0, 0) + body)

        def handle(self):
            self.rfile.read(24)  # HTTP/2's preface
            self.send(settings, b"")
            while head := self.rfile.read(9):
                self.rfile.read(int.from_bytes(head[:3]))
                if head[3] == headers:
                    seen.append(head)
                    self.send(goaway, struct.pack(">II", last_taken, 0) + b"Server shutdown")
                    if last_taken:
                        return

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Leaving) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with Client(f"127.0.0.1:{server.server_address[1]}") as client:
            error = failure(client.generate("whole", timeout=60))
        server.shutdown()
    assert (error.code, len(seen)) == (grpc.StatusCode.UNAVAILABLE, calls), error


def test_a_closed_client_sends_nothing_again():
    with dropping() as (address, seen, _):
        with Client(address) as client:
            stream = client.generate("whole")
            eventually(stream._call.done)
        assert failure(stream).code is grpc.StatusCode.UNAVAILABLE
        assert seen == ["Generate"]


def test_a_request_that_is_cancelled_by_its_id_is_not_sent_again(tmp_path):
    with served(tmp_path) as mesh:
        stream = mesh.client.generate("", params={"a": {"do": "sleep", "seconds": 60}})
        eventually(lambda: replicas(mesh.client)[0].active_requests)
        assert mesh.client.cancel(stream.request_id)
        assert failure(stream).code is grpc.StatusCode.CANCELLED
