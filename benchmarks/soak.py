"""python -m benchmarks.soak: many requests, a tenth cancelled, while workers are being killed.

One replica of each stage is spared, so that there are workers old enough to show a leak.
"""

import argparse
import asyncio
import contextlib
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import uvloop
from grpc import StatusCode

import stagemesh
from stagemesh import AsyncClient, MeshError

CONCURRENCY = 32
# Far above any honest latency, so a request that reaches it has hung.
DEADLINE_SECONDS = 60
GOOD = {"whole", "cancelled", "unavailable"}
ALLOWED_GROWTH = {"MB": 8, "descriptors": 0}


async def one_request(client, number):
    rng = random.Random(number)
    first, count = number * 100, rng.randint(1, 16)
    params = {"first": first, "count": count, "size": 30_000 if rng.random() < 0.1 else 0}
    stream = client.generate("", params={"source": params}, timeout=DEADLINE_SECONDS)
    expected, got, outcome = list(range(first, first + count)), [], "whole"
    cancel_after = rng.randrange(count) if rng.random() < 0.1 else None
    try:
        if cancel_after == 0:
            await asyncio.sleep(rng.random() * 0.02)
            stream.cancel()
        async for chunk in stream:
            got += chunk.token_ids
            if len(got) == cancel_after:
                stream.cancel()
    except MeshError as error:
        outcome = "unavailable" if error.code is StatusCode.UNAVAILABLE else error.code.name
    if outcome == "whole" and cancel_after is not None:
        outcome = "cancelled"
    return outcome if got == (expected if outcome == "whole" else expected[: len(got)]) else "wrong"


async def ready_replicas(client):
    stages = (await client.describe()).stages
    return [replica for stage in stages for replica in stage.replicas if replica.state == "ready"]


async def kill_workers(client, spared, every, killed):
    while True:
        await asyncio.sleep(every)
        if pids := [each.pid for each in await ready_replicas(client) if each.pid not in spared]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(random.choice(pids), signal.SIGKILL)
                killed.append(1)


async def settle(client, replicas, use):
    """Waits for every replica, uses every link, and returns the requests that are still held."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while len(await ready_replicas(client)) < replicas and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    await use()
    await asyncio.sleep(1)
    return sum(replica.active_requests for replica in await ready_replicas(client))


async def drive(client, numbers):
    outcomes, numbers = Counter(), iter(numbers)

    async def loop():
        for number in numbers:
            outcome = await one_request(client, number)
            outcomes[outcome] += 1

    await asyncio.gather(*(loop() for _ in range(CONCURRENCY)))
    return outcomes


def status_field(pid, name):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def usage(pid):
    memory = (status_field(pid, "RssAnon") + status_field(pid, "RssShmem")) / 1000
    return {"MB": round(memory), "descriptors": len(os.listdir(f"/proc/{pid}/fd"))}


async def soak(address, requests, kill_every, drive, settle, parts=5):
    """Returns the outcomes, the kills, the requests left, and usage after each part of the way."""
    outcomes, killed, left = Counter(), [], 0
    async with AsyncClient(address) as client:
        pids = {stage.name: stage.replicas[0].pid for stage in (await client.describe()).stages}
        pids["coordinator"] = status_field(next(iter(pids.values())), "PPid")
        history = {name: [] for name in pids}
        for part in range(parts):
            killer = asyncio.create_task(kill_workers(client, pids.values(), kill_every, killed))
            outcomes += await drive(client, range(part, requests, parts))
            killer.cancel()
            left += await settle(client)
            for name, pid in pids.items():
                history[name].append(usage(pid))
    return outcomes, len(killed), left, history


def run(requests, kill_every):
    def settled(client):
        return settle(client, 6, lambda: drive(client, range(1000)))

    with stagemesh.launch(Path(__file__).with_name("soak.yaml")) as client:
        return uvloop.run(soak(client.address, requests, kill_every, drive, settled))


def report(outcomes, kills, left, history, good_outcomes):
    print(f"{dict(outcomes)}; {kills} workers killed; {left} requests left in stages")
    good = outcomes.keys() <= good_outcomes and not left
    for name, samples in history.items():
        for unit, allowed in ALLOWED_GROWTH.items():
            values = [sample[unit] for sample in samples]
            flat = values[-1] - max(values[:2]) <= allowed
            print(f"{name:12} {unit:12} {values}  {'flat' if flat else 'GROWING'}")
            good &= flat
    sys.exit(0 if good else 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    os.environ.setdefault("STAGEMESH_LOG_LEVEL", "error")
    report(*run(parser.parse_args().requests, kill_every=3), GOOD)


if __name__ == "__main__":
    main()
