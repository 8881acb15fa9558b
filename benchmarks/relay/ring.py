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
import numpy as np
import uvloop
from benchmarks.relay.processes import free_ports
from benchmarks.relay.workload import make_tensor, next_token, read_tensor

sys.path.append(str(Path(__file__).parent))
pb, rpc = grpc.protos_and_services("ring.proto")
ANY_SIZE = [("grpc.max_receive_message_length", -1)]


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
    def __init__(self, role, following):
        self.role, self.following = role, following
        self.onward = Outbox()
        self.clients = {}
        self.ids = itertools.count()
        self.tasks = set()
        self.handle = {"hub": self.deliver, "source": self.start}.get(role, self.onward.put)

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

    async def Carry(self, tensor, context):
        if self.role == "source":
            tensor = pb.Tensor(data=make_tensor(tensor.size).tobytes())
        elif self.role == "last":
            return pb.Frame(token=read_tensor(np.frombuffer(tensor.data, np.int64)))
        return await self.following.Carry(tensor)

    def deliver(self, frame):
        self.clients[frame.request].put(frame)

    def start(self, frame):
        task = asyncio.create_task(
            self.produce(frame.request, frame.count, frame.start, frame.interval)
        )
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def produce(self, request, count, start, interval):
        for index in range(count):
            # Unpaced, this is next_token without the cost of calling it.
            if index and not interval:
                await asyncio.sleep(0)
            token = await next_token(index, start, interval) if interval else index
            self.onward.put(pb.Frame(request=request, token=token, last=index == count - 1))


async def serve(role, port, next_port):
    following = rpc.RingStub(grpc.aio.insecure_channel(f"127.0.0.1:{next_port}"))
    node, server = Node(role, following), grpc.aio.server(options=ANY_SIZE)
    rpc.add_RingServicer_to_server(node, server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    link = following.Link(wait_for_ready=True)
    while True:
        await link.write(await node.onward.take())


class Client:
    def __init__(self, port):
        self.stub = rpc.RingStub(grpc.aio.insecure_channel(f"127.0.0.1:{port}"))

    async def tokens(self, take, count, start, interval):
        request = pb.Frame(count=count, start=start, interval=interval)
        call = self.stub.Generate(request, wait_for_ready=True)
        while (batch := await call.read()) is not grpc.aio.EOF:
            take([frame.token for frame in batch.frames])

    async def tensor(self, size):
        return (await self.stub.Carry(pb.Tensor(size=size))).token


@contextlib.asynccontextmanager
async def start():
    ports = free_ports(4)
    roles = zip(("hub", "source", "middle", "last"), ports, ports[1:] + ports[:1], strict=True)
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
