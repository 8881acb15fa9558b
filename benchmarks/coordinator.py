"""python benchmarks/coordinator.py: what one coordinator can carry, and how many a cluster needs.

The stages do nothing, and links go through gRPC as between machines. Clients and stages share the
machine with the coordinator, so its own CPU time says more than the rate that it reaches here.
"""

import asyncio
import contextlib
import math
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import uvloop

import stagemesh
from stagemesh import AsyncClient, Chunk

SECONDS = 15
CALLERS = 64
REPLICAS = 16
STEP_SECONDS = 0.02

# The cluster to size, and how busy a coordinator may be.
GPUS, STREAMS_PER_GPU, TOKENS_PER_SECOND, TOKENS_PER_REQUEST = 1000, 32, 50, 250
UTILISATION = 0.7

CHAIN = """
stages:
  a: {uses: "coordinator:relay"}
  b: {uses: "coordinator:relay"}
  c: {uses: "coordinator:relay", output: text}
edges: [{from: a, to: b}, {from: b, to: c}]
"""
DECODERS = 'stages: {a: {uses: "coordinator:decode", output: text}}'


async def relay(request):
    async for chunk in request.inputs:
        yield chunk


async def decode(request):
    """A replica's requests step together, as a batch does, and out of step with other replicas."""
    step, phase = request.params["step"], os.getpid() * 0.618 % 1
    while True:
        yield Chunk(text=" word", token_ids=[1234])
        await asyncio.sleep(step - (time.monotonic() + phase * step) % step + 0.001)


@contextlib.asynccontextmanager
async def mesh(text, **replicas):
    """The stages are started apart, or the coordinator would also spend time supervising them."""
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pipeline.yaml")
        path.write_text(text)
        overrides = []
        for name, count in replicas.items():
            addresses = [stack.enter_context(stage(path, name)) for _ in range(count)]
            overrides.append(f"stages.{name}.address={addresses}")
        launched = stack.enter_context(stagemesh.launch(path, overrides=overrides))
        while any(r.state != "ready" for s in launched.describe().stages for r in s.replicas):
            await asyncio.sleep(0.5)
        # A gRPC call for each request, as clients in other languages make.
        async with AsyncClient(launched.address, shared_stream=False) as client:
            yield client, launched.describe().http_address


@contextlib.contextmanager
def stage(path, name):
    command = [sys.executable, "-m", "stagemesh_coordinator", "stage", path, name]
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    flags = ["--cpu", "--listen", "127.0.0.1:0"]
    with subprocess.Popen([*command, *flags], env=env, stderr=subprocess.PIPE, text=True) as worker:
        try:
            yield next(line.split()[-1] for line in worker.stderr if "listening on" in line)
        finally:
            worker.kill()


def cpu_seconds(http):
    with urllib.request.urlopen(f"http://{http}/metrics") as page:
        return float(re.search(rb"^process_cpu_seconds_total (.+)", page.read(), re.M)[1])


async def measure(client, http, callers, **params):
    """Chunks a second, and the coordinator's cores, with one scrape's cost among them."""
    chunks = 0

    async def call():
        nonlocal chunks
        while True:
            async for _ in client.generate("hello", params={"a": params}):
                chunks += 1

    async def reading():
        return await asyncio.to_thread(cpu_seconds, http), chunks, time.monotonic()

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(call()) for _ in range(callers)]
        await asyncio.sleep(3)
        first = await reading()
        await asyncio.sleep(SECONDS)
        cpu, count, seconds = (b - a for a, b in zip(first, await reading(), strict=True))
        for task in tasks:
            task.cancel()
    return count / seconds, cpu / seconds


async def main():
    os.environ["STAGEMESH_SAME_HOST"] = "0"
    async with mesh(CHAIN, a=1, b=1, c=1) as running:
        rate, cores = await measure(*running, CALLERS)
    request = cores / rate
    print(f"{rate:,.0f} requests/s through three stages, on {cores:.2f} of a core")
    print(f"{request * 1e6:,.0f} us a request, or {1 / request:,.0f} requests/s on a whole core")

    async with mesh(DECODERS, a=REPLICAS) as running:
        _, idle = await measure(*running, REPLICAS, step=3600)
        print(f"{idle / REPLICAS * 1e6:,.0f} us a second for each replica")
        costs = []
        for streams in (1, 8):
            rate, cores = await measure(*running, streams * REPLICAS, step=STEP_SECONDS)
            costs.append((cores - idle) / rate)
            print(f"{costs[-1] * 1e6:,.0f} us a token at {rate:,.0f}/s, {streams} per replica")

    # Spread over many coordinators, a replica's batch leaves each of them about one stream.
    tokens = GPUS * STREAMS_PER_GPU * TOKENS_PER_SECOND
    work = tokens * costs[0] + tokens / TOKENS_PER_REQUEST * request
    print(f"{GPUS:,} GPUs that stream {tokens:,} tokens/s take {work:,.0f} cores of coordinators:")
    for meshes in (1, 10):
        room = UTILISATION - idle / REPLICAS * GPUS / meshes
        needed = f"{math.ceil(work / meshes / room) * meshes:,}" if room > 0 else "no number of"
        print(f"  {needed} coordinators in {meshes} mesh(es) of {GPUS // meshes:,} replicas")


if __name__ == "__main__":
    uvloop.run(main())
