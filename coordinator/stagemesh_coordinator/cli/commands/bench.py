"""Load a mesh, and report its latency, its bottleneck, or how many callers it can speak to."""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import sys
import time
from collections.abc import Coroutine
from typing import Any

from stagemesh.client.aio import AsyncClient
from stagemesh.client.blocking import Client
from stagemesh.errors import MeshError
from stagemesh_coordinator.cli import sending
from stagemesh_coordinator.cli.bench import callers_command
from stagemesh_coordinator.cli.bench.request_report import Sample, as_text, summarize
from stagemesh_coordinator.cli.options import UsageError, client_options

_BAR_WIDTH = 30
_REQUESTS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sending.add_mesh_arguments(parser)
    sending.add_request_arguments(parser)
    sending.add_priority_argument(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--concurrency", type=int, default=1, metavar="N", help="requests in flight (default: 1)")
    add("--rate", type=float, metavar="R", help="requests a second, arriving at random")
    add("--listeners", type=int, metavar="N", help="callers who listen at once, on average")
    add = parser.add_argument
    add(
        "--requests",
        type=int,
        default=_REQUESTS,
        metavar="N",
        help="how many to send (default: 32)",
    )
    add("--json", action="store_true", help="print the report as JSON")
    callers_command.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    for flag in ("concurrency", "rate", "requests", "listeners"):
        if (value := getattr(args, flag)) is not None and not value > 0:
            raise UsageError(f"--{flag} must be above 0, got {value}")
    if callers_command.is_wanted(args):
        return _play_callers(args)
    mesh, request = sending.open_mesh(args), sending.read_request(args)
    with mesh as client:
        pipeline = sending.describe_chosen(client, args)
        types = {stage.name: stage.output for stage in pipeline.stages}
        request["model"] = pipeline.name
        # A warm-up, which also stops a request that can never succeed.
        for _ in client.generate(**request):
            pass
        report = asyncio.run(_load(_loader(client, args), request, types, args))
    print(json.dumps(report, indent=2) if args.json else as_text(report))
    return 1 if report["errors"] else 0


def _play_callers(args: argparse.Namespace) -> int:
    if args.rate or args.concurrency != 1 or args.requests != _REQUESTS:
        raise UsageError(
            "callers come for --seconds, and take no --rate, --concurrency or --requests"
        )
    mesh, questions = sending.open_mesh(args), callers_command.read_questions(args)
    with mesh as client:
        model = sending.describe_chosen(client, args).name
        return _run_fast(callers_command.run(_loader(client, args), questions, model, args))


def _run_fast(work: Coroutine[Any, Any, int]) -> int:
    try:
        from uvloop import new_event_loop
    except ImportError:  # There is none for Windows.
        return asyncio.run(work)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(work)


def _loader(client: Client, args: argparse.Namespace) -> AsyncClient:
    return AsyncClient(client.address, **(client_options(args) if args.address else {}))


async def _load(
    client: AsyncClient, request: dict[str, Any], types: dict[str, str], args: argparse.Namespace
) -> dict[str, Any]:
    samples: list[Sample] = []
    # At a rate, nothing holds a request back: a slow mesh must not slow its own load.
    slots = asyncio.Semaphore(args.requests if args.rate else args.concurrency)

    async def send() -> None:
        sample = Sample()
        try:
            stream = client.generate(**request)
            async for chunk in stream:
                sample.add(chunk, types[chunk.source])
            sample.finish(stream.summary)
        except MeshError as error:
            sample.error = error
        samples.append(sample)
        slots.release()
        _show_progress(len(samples), args.requests)

    arrivals, started = random.Random(0), time.monotonic()
    due = started
    async with client, asyncio.TaskGroup() as tasks:
        for _ in range(args.requests):
            await slots.acquire()
            if args.rate:
                await asyncio.sleep(due - time.monotonic())
                due += arrivals.expovariate(args.rate)
            tasks.create_task(send())
    # On Windows the clock ticks only every 16 ms.
    tick = time.get_clock_info("monotonic").resolution
    return summarize(samples, max(time.monotonic() - started, tick))


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        bar = "#" * (_BAR_WIDTH * done // total)
        end = "\n" if done == total else ""
        print(f"\r[{bar:{_BAR_WIDTH}}] {done}/{total}", end=end, file=sys.stderr, flush=True)
