"""The limit: a grpc.aio ring on uvloop that coalesces frames and does nothing else.

It has the mesh's processes and hops (client, hub, three stages, hub, client), and no flow control,
metrics, cancellation or errors.
"""

import asyncio
import contextlib
import itertools
import subprocess
import sys
from pathlib import Path

import grpc
import uvloop
from benchmarks.relay.workload import free_ports

sys.path.append(str(Path(__file__).parent))
pb, rpc = grpc.protos_and_services("ring.proto")


class Outbox:
    def __init__(self):
        self.frames = []
        self.ready = asyncio.Event()

    def put(self, frame):
        self.frames.append(frame)
        self.ready.set()

    async def take(self):
        await self.ready.wait()
        self.ready.clear()
        frames, self.frames = self.frames, []
        return pb.Batch(frames=frames)


class Node(rpc.RingServicer):
    def __init__(self, role):
        self.onward = Outbox()
        self.clients = {}
        self.ids = itertools.count()
        self.tasks = set()
        self.handle = {"hub": self.deliver, "source": self.start, "relay": self.onward.put}[role]

    async def Link(self, _, context):
        while (batch := await context.read()) is not grpc.aio.EOF:
            for frame in batch.frames:
                self.handle(frame)

    async def Generate(self, request, context):
        request.request = next(self.ids)
        outbox = self.clients[request.request] = Outbox()
        self.onward.put(request)
        while True:
            batch = await outbox.take()
            await context.write(batch)
            if batch.frames[-1].last:
                del self.clients[request.request]
                return

    def deliver(self, frame):
        self.clients[frame.request].put(frame)

    def start(self, frame):
        task = asyncio.create_task(self.produce(frame.request, frame.count))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def produce(self, request, count):
        for token in range(count):
            if token:
                await asyncio.sleep(0)
            self.onward.put(pb.Frame(request=request, token=token, last=token == count - 1))


async def serve(role, port, next_port):
    node, server = Node(role), grpc.aio.server()
    rpc.add_RingServicer_to_server(node, server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{next_port}")
    link = rpc.RingStub(channel).Link(wait_for_ready=True)
    while True:
        await link.write(await node.onward.take())


class Client:
    def __init__(self, port):
        self.stub = rpc.RingStub(grpc.aio.insecure_channel(f"127.0.0.1:{port}"))

    async def tokens(self, count):
        call, tokens = self.stub.Generate(pb.Frame(count=count), wait_for_ready=True), []
        while (batch := await call.read()) is not grpc.aio.EOF:
            tokens += [frame.token for frame in batch.frames]
        return tokens


@contextlib.contextmanager
def start():
    ports = free_ports(4)
    roles = zip(("hub", "source", "relay", "relay"), ports, ports[1:] + ports[:1], strict=True)
    nodes = [subprocess.Popen([sys.executable, "-m", __name__, *map(str, r)]) for r in roles]
    try:
        yield Client(ports[0])
    finally:
        for node in nodes:
            node.kill()
        for node in nodes:
            node.wait()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
