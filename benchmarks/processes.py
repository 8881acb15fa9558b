"""python benchmarks/processes.py: how load spreads over a coordinator's processes, and its cost.

The stages do nothing. Clients and stages share the machine with the coordinator, so its CPU time
says more than the rate that it reaches here. The meshes take turns, and each figure is a median.
"""

import argparse
import asyncio
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from stagemesh import AsyncClient, Audio, Chunk

PIPELINE = """
limits: {max_wait: 5}
stages:
  text: {uses: "processes:relay", output: text}
  sound: {uses: "processes:speak", output: audio}
"""
# Only a request for sound involves the hub, where the gate is.
KINDS = ("text", "sound")
_SECOND = Chunk(audio=Audio(pcm=bytes(16_000), sample_rate=8000))


async def relay(request):
    async for chunk in request.inputs:
        yield chunk


async def speak(request):
    async for _ in request.inputs:
        yield _SECOND


@contextlib.contextmanager
def mesh(path, processes):
    """Its gRPC and HTTP addresses."""
    command = [sys.executable, "-m", "stagemesh_coordinator", "serve", path, "--cpu"]
    flags = ["--listen=127.0.0.1:0", "--http=127.0.0.1:0", f"--processes={processes}"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            words = next(line for line in server.stderr if "ready: gRPC" in line).split()
            yield words[-4].rstrip(","), words[-1]
        finally:
            server.kill()


def cpu_seconds(http):
    """By process. The hub is "0", and a coordinator of one process has no label."""
    with urllib.request.urlopen(f"http://{http}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = next(each for each in families if each.name == "process_cpu_seconds").samples
    return {each.labels.get("process", "1"): each.value for each in samples}


async def one_round(address, http, kind, args):
    """Each process's CPU seconds for one request, over new connections."""
    done = 0

    async def call(client, until):
        nonlocal done
        while time.monotonic() < until:
            async for _ in client.generate("hello", outputs=[kind]):
                done += 1

    async with contextlib.AsyncExitStack() as stack:
        # A gRPC call for each request, as clients in other languages make.
        clients = [AsyncClient(address, shared_stream=False) for _ in range(args.connections)]
        for client in clients:
            await (await stack.enter_async_context(client)).describe()
        before, until = cpu_seconds(http), time.monotonic() + args.seconds
        await asyncio.gather(*(call(client, until) for client in clients))
        return {name: (used - before[name]) / done for name, used in cpu_seconds(http).items()}


def report(kind, processes, rounds, alone):
    total = statistics.median(sum(each.values()) for each in rounds)
    hub = statistics.median(each.get("0", 0) for each in rounds)
    fronts = [[cost for name, cost in each.items() if name != "0"] for each in rounds]
    busiest = statistics.median(max(each) / sum(each) for each in fronts)
    ratio = total / statistics.median(sum(each.values()) for each in alone)
    print(
        f"{kind:5}  {processes:9}  {total * 1e6:12,.0f}  {ratio:11.2f}"
        f"  {hub * 1e6:13,.0f}  {busiest:15.0%}"
    )


async def main(args):
    rounds = defaultdict(list)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "processes.py").symlink_to(Path(__file__).resolve())
        (path := folder / "pipeline.yaml").write_text(PIPELINE)
        meshes = {count: stack.enter_context(mesh(path, count)) for count in (1, *args.processes)}
        for _ in range(args.rounds):
            for kind in KINDS:
                for count, addresses in meshes.items():
                    rounds[kind, count].append(await one_round(*addresses, kind, args))
    print("kind   processes  us a request  against one  us in the hub  busiest's share")
    for (kind, count), its_rounds in rounds.items():
        report(kind, count, its_rounds, rounds[kind, 1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--connections", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    uvloop.run(main(parser.parse_args()))
