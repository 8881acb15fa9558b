"""python -m benchmarks.overload: latency at ten times the admission limit, against at the limit.

Each caller sends one request after another. One that is refused tries again after about the time
that a request takes, so ten times the callers offer ten times the load.
"""

import asyncio
import random
import statistics
import time
from pathlib import Path

import uvloop
from grpc import StatusCode

import stagemesh
from stagemesh import AsyncClient, MeshError

LIMIT = 16
SECONDS = 10


async def measure(client, callers):
    latencies, refusals, end = [], [], time.monotonic() + SECONDS

    async def call():
        await asyncio.sleep(random.random() * 0.1)
        while (start := time.monotonic()) < end:
            try:
                assert [chunk.text async for chunk in client.generate("x")] == ["x"]
                latencies.append((time.monotonic() - start) * 1000)
            except MeshError as error:
                assert error.code is StatusCode.RESOURCE_EXHAUSTED
                refusals.append((time.monotonic() - start) * 1000)
                await asyncio.sleep(random.uniform(0.05, 0.15))

    await asyncio.gather(*(call() for _ in range(callers)))
    median, p99 = statistics.median(latencies), statistics.quantiles(latencies, n=100)[-1]
    print(
        f"{callers:4} callers: {len(latencies) / SECONDS:.0f} served/s, median {median:.0f} ms, "
        f"p99 {p99:.0f} ms; {len(refusals) / SECONDS:.0f} refused/s, "
        f"in {statistics.median(refusals or [0]):.1f} ms"
    )
    return median, p99


async def main(address):
    async with AsyncClient(address) as client:
        usual, overloaded = await measure(client, LIMIT), await measure(client, 10 * LIMIT)
    median, p99 = (high / low for high, low in zip(overloaded, usual, strict=True))
    print(f"overloaded against usual: median {median:.2f}x, p99 {p99:.2f}x (target: under 2x)")


if __name__ == "__main__":
    with stagemesh.launch(Path(__file__).with_name("overload.yaml")) as mesh:
        uvloop.run(main(mesh.address))
