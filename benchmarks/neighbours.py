"""python -m benchmarks.neighbours: a well-behaved client's p99 beside each badly behaved one.

The good client sends on a schedule, by gRPC and HTTP in turn, and a request's time counts from when
it was due. The bad one repeats itself without a pause, in a process of low priority, since it
stands for another machine. The mesh has its default limits and 1,024 descriptors. Linux only.
"""

import argparse
import asyncio
import gc
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import uvloop
from benchmarks.soak.fleet import running
from benchmarks.soak.nuisances import NUISANCES
from benchmarks.soak.requests import Requests

RATE = 100
DOORS = ("shared stream", "HTTP")
BY_NAME = {each.__name__: each for each in NUISANCES}


def misbehave(name, front, is_ready):
    async def repeat():
        is_ready.set()
        while True:
            await BY_NAME[name](front)

    os.nice(19)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(repeat())


async def p99_ms(requests, seconds, outcomes):
    async def timed(number, due):
        outcomes[await requests.send(DOORS[number % 2], f"n{number}", words=2)] += 1
        return time.monotonic() - due

    began, sending = time.monotonic(), []
    for number in range(int(seconds * RATE)):
        due = began + number / RATE
        await asyncio.sleep(due - time.monotonic())
        sending.append(asyncio.create_task(timed(number, due)))
    return np.percentile(await asyncio.gather(*sending), 99) * 1000


async def beside(name, fleet, requests, seconds, outcomes):
    spawning = multiprocessing.get_context("spawn")
    front, is_ready = (
        SimpleNamespace(grpc=fleet.front.grpc, http=fleet.front.http),
        spawning.Event(),
    )
    process = spawning.Process(target=misbehave, args=(name, front, is_ready))
    process.start()
    try:
        await asyncio.to_thread(is_ready.wait, 60)
        p99 = await p99_ms(requests, seconds, outcomes)
        if not process.is_alive():
            raise AssertionError(f"{name} was given what it should not have been")
        return p99
    finally:
        process.kill()
        process.join()
        await asyncio.sleep(1)


async def measure(names, rounds, seconds):
    figures, outcomes = defaultdict(list), defaultdict(Counter)
    with tempfile.TemporaryDirectory() as folder:
        async with running(folder, 1, {}) as fleet:
            requests = Requests(fleet)
            await p99_ms(requests, 2, Counter())
            gc.freeze()  # Or this process's own collections would count as the mesh's delays.
            for _ in range(rounds):
                for at, name in enumerate(names):
                    if not at % 4:
                        figures["quiet"].append(await p99_ms(requests, seconds, outcomes["quiet"]))
                    figures[name].append(
                        await beside(name, fleet, requests, seconds, outcomes[name])
                    )
            await requests.close()
    return figures, outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=BY_NAME, default=list(BY_NAME))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="of each measurement")
    args = parser.parse_args()
    os.environ.setdefault("STAGEMESH_LOG_LEVEL", "error")
    figures, outcomes = uvloop.run(measure(args.clients, args.rounds, args.seconds))
    quiet = statistics.median(figures["quiet"])
    for name, values in figures.items():
        median, spread = statistics.median(values), f"({min(values):.1f}-{max(values):.1f})"
        times = f"{median / quiet:5.1f} times"
        print(f"{name:22} p99 {median:7.1f} ms {spread:16} {times}  {dict(outcomes[name])}")


if __name__ == "__main__":
    main()
