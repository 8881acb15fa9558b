"""What a request, a token, a second of speech and a replica cost a coordinator, and so a cluster.

The stages do nothing, and links go through gRPC as between machines. Clients and stages share the
machine with the coordinator, so its own CPU time says more than the rate that it reaches here.

With --against, other versions' coordinators take turns with this one, before the same workers and
clients. Each door is compared with the first of them that has it.
"""

import argparse
import asyncio
import contextlib
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import grpc
import psutil
import uvloop
from coordinator_doors import DOORS, SILENT_DOORS
from coordinator_stages import RATE

from stagemesh import AsyncClient
from stagemesh.v1.mesh_pb2 import DescribeRequest
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub

CALLERS = 64
REPLICAS = 16
SCRAPE_SECONDS = 15
SETTLE_SECONDS = 0.2

# The cluster to size, and how busy a coordinator's process may be.
GPUS, STREAMS_PER_GPU, TOKENS_PER_SECOND, TOKENS_PER_REQUEST = 1000, 32, 50, 250
SPOKEN_SECONDS_PER_REQUEST = 10
UTILISATION = 0.7

CHAIN = """
stages:
  a: {uses: "coordinator_stages:relay"}
  b: {uses: "coordinator_stages:relay"}
  c: {uses: "coordinator_stages:relay", output: text}
edges: [{from: a, to: b}, {from: b, to: c}]
"""
DECODERS = 'stages: {a: {uses: "coordinator_stages:decode", output: text}}'
VOICE = """
stages:
  think: {uses: "coordinator_stages:answer", output: text}
  speak: {uses: "coordinator_stages:speak", output: audio}
edges: [{from: think, to: speak}]
"""


@dataclass(eq=False)
class Mesh:
    coordinator: psutil.Process
    stub: MeshServiceStub
    client: AsyncClient
    web: aiohttp.ClientSession
    # The cores that its links take when they carry nothing.
    idle: float = 0

    def cpu_seconds(self):
        if sys.platform == "linux":  # The process's own clock, which is finer than 10 ms.
            return time.clock_gettime(~self.coordinator.pid << 3 | 2)
        return sum(self.coordinator.cpu_times()[:2])

    async def has(self, door):
        if door not in ("responses", "realtime"):
            return True
        async with self.web.get(f"/v1/{door}") as response:
            return response.status != 404


@contextlib.contextmanager
def running(python, *arguments):
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    command = [python, "-m", "stagemesh_coordinator", *arguments]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def address_of(worker):
    return next(line.split()[-1] for line in worker.stderr if "listening on" in line)


@contextlib.asynccontextmanager
async def start(pythons, text, **replicas):
    """The stages are started apart, or the coordinator would also spend time supervising them."""

    async def coordinate(python):
        address, http = free_address(), free_address()
        command = "coordinator", path, *flags, "--listen", address, "--http", http
        process = psutil.Process(stack.enter_context(running(python, *command)).pid)
        options = [("grpc.max_reconnect_backoff_ms", 200)]
        stub = MeshServiceStub(await enter(grpc.aio.insecure_channel(address, options)))
        states = []
        while states != ["ready"] * sum(replicas.values()):
            await asyncio.sleep(0.2)
            described = await stub.Describe(DescribeRequest(), wait_for_ready=True, timeout=60)
            states = [replica.state for stage in described.stages for replica in stage.replicas]
        web = aiohttp.ClientSession(f"http://{http}", connector=aiohttp.TCPConnector(limit=0))
        return Mesh(process, stub, await enter(AsyncClient(address)), await enter(web))

    async with contextlib.AsyncExitStack() as stack:
        enter, flags = stack.enter_async_context, []
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pipeline.yaml")
        path.write_text(text)
        for name, count in replicas.items():
            stage = (sys.executable, "stage", path, name, "--cpu", "--listen", "127.0.0.1:0")
            workers = [stack.enter_context(running(*stage)) for _ in range(count)]
            flags += "--set", f"stages.{name}.address={list(map(address_of, workers))}"
        yield await asyncio.gather(*map(coordinate, pythons))


async def measure(mesh, door, callers, seconds, note, spoken=False):
    """What `note` made of each piece, the seconds in which they came, and the CPU seconds."""
    notes, waiting, all_served = [], set(range(callers)), asyncio.Event()

    async def call(number):
        while True:
            async with contextlib.aclosing(DOORS[door](mesh, spoken)) as pieces:
                async for piece in pieces:
                    if piece:
                        notes.append(note(piece))
                        waiting.discard(number)
                    if not waiting:
                        all_served.set()

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(call(number)) for number in range(callers)]
        await all_served.wait()
        await asyncio.sleep(SETTLE_SECONDS)
        notes.clear()
        cpu, began = mesh.cpu_seconds(), time.monotonic()
        await asyncio.sleep(seconds)
        cpu, took, in_time = mesh.cpu_seconds() - cpu, time.monotonic() - began, notes[:]
        for task in tasks:
            task.cancel()
    await asyncio.sleep(SETTLE_SECONDS)
    return in_time, took, cpu - mesh.idle * took


async def rest(mesh, seconds=3.5):
    """Notes its `idle` cores, and gives those with the scrapes' share."""
    idle, scrapes = [], []
    for _ in range(5):  # The first ones have work that a process does only once.
        before = mesh.cpu_seconds()
        await asyncio.sleep(seconds)
        idle.append(((quiet := mesh.cpu_seconds()) - before) / seconds)
        async with mesh.web.get("/metrics", raise_for_status=True) as response:
            await response.read()
        scrapes.append(mesh.cpu_seconds() - quiet)
    mesh.idle = statistics.median(idle)
    return mesh.idle + statistics.median(scrapes) / SCRAPE_SECONDS


async def compare(meshes, door, callers, args, spoken=False):
    """Prints a line for each version. Gives this one's CPU seconds for a token or spoken second."""
    pair = [mesh for mesh in meshes if await mesh.has(door)][:2]
    costs, rates, delays = defaultdict(list), defaultdict(list), defaultdict(list)
    note = len if spoken else lambda text: time.monotonic() - float(text)
    for turn in range(args.rounds):
        for mesh in pair[:: -1 if turn % 2 else 1]:
            notes, took, cpu = await measure(mesh, door, callers, args.seconds, note, spoken)
            amount = sum(notes) / (2 * RATE) if spoken else len(notes)
            costs[mesh].append(cpu / amount)
            rates[mesh].append(amount / took)
            delays[mesh] += notes
    for mesh in pair:
        version = f"other {number}" if (number := meshes.index(mesh)) else "this"
        line = f"{door:10}{callers:7}  {version:8}{statistics.median(rates[mesh]):9,.0f}"
        line += f"{statistics.median(costs[mesh]) * 1e6:8,.0f}"
        late = statistics.quantiles(delays[mesh], n=100)
        line += " " * 16 if spoken else f"{late[49] * 1e3:8.2f}{late[98] * 1e3:8.2f}"
        if not number and len(pair) > 1:
            ratios = [a / b for a, b in zip(*(costs[each] for each in pair), strict=True)]
            line += f"  {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(line, flush=True)
    return statistics.median(costs[pair[0]])


def print_sizing(what, work, replica):
    """Each process of a coordinator has its own links, so it counts as one coordinator would."""
    needs = []
    for meshes in (1, 10):
        room = UTILISATION - replica * GPUS / meshes
        needed = f"{math.ceil(work / meshes / room) * meshes:,}" if room > 0 else "no number of"
        needs.append(f"{needed} processes in {meshes} mesh(es)")
    print(f"  {what}: {work:,.0f} cores; {', or '.join(needs)}")


async def main(args):
    os.environ["STAGEMESH_SAME_HOST"] = str(int(args.same_host))
    pythons, tokens, speech = [sys.executable, *args.against], {}, {}
    head = "door      streams  version   a second     CPU  median     p99  CPU over the other's"
    if "tokens" in args.parts:
        async with start(pythons, DECODERS, a=REPLICAS) as meshes:
            resting, *_ = await asyncio.gather(*map(rest, meshes))
            print(f"A token's CPU time in us, and its delay from stage to client in ms\n{head}")
            for door in args.doors:
                # Spread over many processes, a replica's batch leaves each about one stream.
                tokens[door] = await compare(meshes, door, REPLICAS, args)
                await compare(meshes, door, 8 * REPLICAS, args)
    if "speech" in args.parts:
        async with start(pythons, VOICE, think=1, speak=2) as meshes:
            print(f"The CPU time in us of a second of speech, in frames of 80 ms\n{head}")
            for door in (each for each in args.doors if each not in SILENT_DOORS):
                speech[door] = await compare(meshes, door, CALLERS, args, spoken=True)
    if "requests" in args.parts:
        async with start(pythons[:1], CHAIN, a=1, b=1, c=1) as (mesh,):
            resting_with_three = await rest(mesh)
            answers, took, cpu = await measure(mesh, "grpc", CALLERS, 3 * args.seconds, len)
        rate, request = len(answers) / took, cpu / len(answers)
        print(f"{rate:,.0f} requests/s through three stages, on {cpu / took:.2f} of a core")
        print(f"{request * 1e6:,.0f} us a request, or {1 / request:,.0f} a second on a whole core")
    if {"tokens", "requests"} <= set(args.parts):
        replica = (resting - resting_with_three) / (REPLICAS - 3)
        print(
            f"{resting * 1e6:,.0f} us a second at rest, {replica * 1e6:,.0f} for each replica more"
        )
        streams = GPUS * STREAMS_PER_GPU
        print(f"{GPUS:,} GPUs with {streams:,} streams, at {UTILISATION:.0%} of a core a process:")
        for door, cost in tokens.items():
            work = streams * TOKENS_PER_SECOND * (cost + request / TOKENS_PER_REQUEST)
            print_sizing(f"{TOKENS_PER_SECOND} tokens/s each by {door}", work, replica)
        for door, cost in speech.items():
            work = streams * (cost + request / SPOKEN_SECONDS_PER_REQUEST)
            print_sizing(f"speech by {door}", work, replica)


if __name__ == "__main__":
    parts = ["tokens", "speech", "requests"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", default=[], metavar="PYTHON")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--doors", nargs="+", choices=list(DOORS), default=list(DOORS))
    parser.add_argument("--same-host", action="store_true", help="let links use Unix sockets")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="of each measurement")
    uvloop.run(main(parser.parse_args()))
