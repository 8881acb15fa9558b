"""What is asked of every system, and what its stages do.

A system's module has `start()`, an async context manager that yields a client with two methods:
`tokens(take, count, start, interval)` calls `take` with the token ids of each arrival, and
`tensor(size)` returns what `read_tensor` returned in the last stage.
"""

import asyncio
import functools
import os
import statistics
import time

import numpy as np
from benchmarks.relay.processes import cpu_seconds

TENSOR_BYTES = 16 << 20
BULK_BYTES = 100_000_000
_TIMER_RESOLUTION = 0.001
_INDEX_BITS = 16


async def next_token(index, start, interval):
    """The source's work. A paced token has the time at which it was made above its index."""
    if not interval:
        if index:
            await asyncio.sleep(0)  # Requests take turns, as they do in a model's batch.
        return index
    due = start + index * interval
    await asyncio.sleep(due - time.monotonic())
    # A source that the system holds up is late too. Only the timer's coarseness is forgiven.
    made = min(time.monotonic(), due + _TIMER_RESOLUTION)
    return int(made * 1e6) << _INDEX_BITS | index


@functools.cache
def _counting(size):
    return np.arange(size // 8, dtype=np.int64)


_reused = functools.cache(np.empty)


def make_tensor(size, empty=_reused):
    """Its first element is the time at which the source handed it over.

    Every source writes it for each request, into memory from `empty`: a buffer that it uses
    again, unless its system offers some. A bulk tensor is written once, or that would hold up the
    tokens.
    """
    tensor = _counting(size)
    if size == TENSOR_BYTES:
        np.copyto(tensor := empty(size // 8, np.int64), _counting(size))
    tensor[0] = time.monotonic_ns()
    return tensor


def read_tensor(tensor):
    """The nanoseconds from the source until all was read, or -1 for a damaged tensor."""
    # Of a bulk tensor one element a page, or the reading itself would hold up the tokens.
    step = {TENSOR_BYTES: 1, BULK_BYTES: 512}.get(tensor.nbytes)
    if not step:
        return -1
    sample = tensor[step::step]
    intact = sample.sum() == step * len(sample) * (len(sample) + 1) // 2
    return time.monotonic_ns() - int(tensor[0]) if intact else -1


def _check(indices, count):
    if indices != list(range(count)):
        raise AssertionError(f"tokens were lost or out of order: {len(indices)} of {count} came")


async def _request(client, count):
    tokens = []
    await client.tokens(tokens.extend, count, 0.0, 0.0)
    _check(tokens, count)


async def _tensor_ms(client, size):
    nanoseconds = await client.tensor(size)
    if nanoseconds < 0:
        raise AssertionError("the tensor arrived damaged")
    return nanoseconds / 1e6


async def warm_up(client):
    await asyncio.gather(*(_request(client, 8) for _ in range(64)))
    for _ in range(3):
        await _tensor_ms(client, TENSOR_BYTES)


async def round_trip(client):
    times = []
    for _ in range(300):
        start = time.perf_counter()
        await _request(client, 1)
        times.append(time.perf_counter() - start)
    return {"round trip, ms": statistics.median(times) * 1000}


async def tokens(client, streams=64):
    start = time.perf_counter()
    await asyncio.gather(*(_request(client, 256) for _ in range(streams)))
    return {"tokens/s": streams * 256 / (time.perf_counter() - start)}


async def paced(client, streams=64, count=100, interval=1 / 50):
    """The streams are evenly out of step, so that a system has the least to send together."""

    async def stream(start):
        arrivals = []
        await client.tokens(
            lambda ids: arrivals.append((time.monotonic(), ids)), count, start, interval
        )
        return arrivals

    cpu = cpu_seconds(os.getpid())
    first = time.monotonic() + 0.5  # By then every request is open.
    results = await asyncio.gather(
        *(stream(first + interval * n / streams) for n in range(streams))
    )
    cpu = cpu_seconds(os.getpid()) - cpu
    delays = []
    for arrivals in results:
        _check([token % (1 << _INDEX_BITS) for _, ids in arrivals for token in ids], count)
        delays += [at - (token >> _INDEX_BITS) / 1e6 for at, ids in arrivals for token in ids]
    return {
        "paced: CPU per token, µs": cpu / len(delays) * 1e6,
        "paced: p50 delay, ms": np.percentile(delays, 50) * 1000,
        "paced: p99 delay, ms": np.percentile(delays, 99) * 1000,
    }


async def tensor(client):
    times, requests = [], []
    for _ in range(15):
        start = time.perf_counter()
        times.append(await _tensor_ms(client, TENSOR_BYTES))
        requests.append((time.perf_counter() - start) * 1000)
    return {
        "16 MiB tensor, ms": statistics.median(times),
        "16 MiB tensor, the whole request, ms": statistics.median(requests),
    }


async def bulk(client):
    """Paced streams alone, then while 100 MB tensors follow one another along the same links."""
    await _tensor_ms(client, BULK_BYTES)
    quiet = await paced(client)
    streams = asyncio.create_task(paced(client))
    while not streams.done():
        await _tensor_ms(client, BULK_BYTES)
    return {
        "p99 delay when quiet, ms": quiet["paced: p99 delay, ms"],
        "p99 delay beside 100 MB tensors, ms": streams.result()["paced: p99 delay, ms"],
    }


async def scale(client):
    """At full speed, so that every case has as much to send together as it can use."""
    figures = {}
    for streams in (64, 640) if client.stages == 3 else (64,):
        cpu = cpu_seconds(os.getpid())
        await tokens(client, streams)
        cpu = cpu_seconds(os.getpid()) - cpu
        hops = client.stages + 1  # The last is from the coordinator to the client.
        figures[f"CPU per token and hop, {streams} streams, µs"] = (
            cpu / (streams * 256 * hops) * 1e6
        )
    return figures


async def footprint(client):
    return await client.footprint()


MEASURES = {
    each.__name__: each for each in (round_trip, tokens, paced, tensor, bulk, scale, footprint)
}
