"""What is asked of every system. A client's `tokens(n)` returns the n token ids that it got."""

import asyncio
import contextlib
import socket
import statistics
import time


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


async def checked(client, count):
    if await client.tokens(count) != list(range(count)):
        raise AssertionError("tokens were lost or out of order")


async def round_trip_ms(client):
    times = []
    for _ in range(300):
        start = time.perf_counter()
        await checked(client, 1)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


async def tokens_per_second(client):
    start = time.perf_counter()
    await asyncio.gather(*(checked(client, 256) for _ in range(64)))
    return 64 * 256 / (time.perf_counter() - start)
