"""A worker process: listen, load, serve, drain. `stagemesh serve` and `stage` start it."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import time
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

import uvloop
from grpc import StatusCode
from prometheus_client import Metric, generate_latest

from stagemesh.budget import BUDGET
from stagemesh.errors import MeshError
from stagemesh.limits import MIB
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.placement.devices import Placement
from stagemesh.process.children import Parent
from stagemesh.process.exits import flush_output, note_worker, run_until_done
from stagemesh.process.heap import give_back_when_quiet, keep_freed_memory
from stagemesh.process.server import ListenError, Server
from stagemesh.process.signals import spare_forked_children, stop_signal
from stagemesh.right_of_way import Seat, take_seat
from stagemesh.telemetry import metrics
from stagemesh.telemetry.logs import start_logging
from stagemesh.v1 import stage_pb2
from stagemesh.wire.security import Security, SecurityError
from stagemesh.wire.waiting import first_of
from stagemesh_services.worker.gpu_context import watch_gpu_context
from stagemesh_services.worker.gpu_gauges import watch_gpu_memory
from stagemesh_services.worker.loading import LoadedStage, explain, load_stage
from stagemesh_services.worker.service import Worker
from stagemesh_services.worker.watchdog import BreakdownError, Threads, Watchdog

log = logging.getLogger("stagemesh_services")

_CLOSE_SECONDS = 10
# Of the host's memory, for a stage on a GPU.
_SPARE_BYTES = 192 * MIB


class _Labelled:
    """The worker's metrics, each with the stage's name."""

    def __init__(self, stage: str) -> None:
        self._stage = stage

    def collect(self) -> Iterator[Metric]:
        for metric in metrics.WORKER.collect():
            metric.samples = [
                sample._replace(labels={"stage": self._stage, **sample.labels})
                for sample in metric.samples
            ]
            yield metric

    async def render(self) -> bytes:
        return generate_latest(self)


async def _load(parent: Parent) -> LoadedStage:
    started = time.monotonic()
    placement = Placement(env={}, **parent.settings["placement"])
    name = parent.settings["stage"]
    stage = await asyncio.to_thread(load_stage, parent.pipeline, name, placement)
    await stage.call_hook("warmup")
    # What is alive now stays alive, and scanning it all would pause requests for long.
    gc.freeze()
    give_back_when_quiet(_SPARE_BYTES if stage.device == "cuda" else 0)
    log.info("ready on %s after %.1f s", stage.device, time.monotonic() - started)
    return stage


async def _watch(stage: LoadedStage) -> None:
    """Ends only by raising, when the stage finds that it can serve no more."""
    await stage.call_hook("watch")
    await asyncio.Event().wait()


async def _work(parent: Parent) -> None:
    settings, stopping = parent.settings, stop_signal()
    security = Security(**settings["security"])
    BUDGET.set_limits([parent.pipeline.limits])
    worker = Worker(parent.pipeline, settings["stage"], security)
    metrics.prepare_to_serve(metrics.WORKER)
    metrics.WORKER_REQUESTS.set_function(lambda: worker.active_requests)
    metrics.WORKER_WAITING.set_function(lambda: worker.waiting_requests)
    if settings["placement"]["device"] == "cuda":
        watch_gpu_memory()
    if seat := settings.get("seat"):
        board, index = seat
        take_seat(Seat.on(board, index, list(parent.pipeline.stages).index(settings["stage"])))
    service = stage_pb2.DESCRIPTOR.services_by_name["StageService"]
    tokens = security.caller_tokens(settings["listen"], settings["http"])
    render = _Labelled(settings["stage"]).render
    server = Server(service, worker, render, security, tokens, security.peer_tokens())
    await server.start(settings["listen"], settings["http"])
    worker.http_address = server.http_address
    parent.tell(address=server.address)
    if not parent.is_listening:
        log.info("listening on %s", server.address)

    loading = asyncio.create_task(_load(parent))
    await first_of(asyncio.shield(loading), stopping.wait())
    if not loading.done():
        return
    stage = loading.result()
    context = worker.serve(stage)
    await server.set_ready(True)
    parent.tell(loaded=True)

    async def drain() -> None:
        await worker.drain()
        await server.delivered()

    async def serve_and_drain() -> None:
        await stopping.wait()
        await server.set_ready(False)
        await first_of(drain(), timeout=settings["grace"])

    watchdog = Watchdog(parent.pipeline.limits.stall_timeout, partial(_exit, parent))
    why, is_broken = "the replica shut down", False
    try:
        await first_of(
            serve_and_drain(),
            _watch(stage),
            watchdog.run(),
            watch_gpu_context(context.failed),
            worker.end_stalled_requests(),
        )
    except BaseException as error:
        why, is_broken = f"the replica broke down: {error}", isinstance(error, BreakdownError)
        raise
    finally:
        watchdog.end_within(2 * _CLOSE_SECONDS)
        await server.set_ready(False)
        worker.fail_requests(MeshError(StatusCode.UNAVAILABLE, why, settings["stage"]))
        await first_of(worker.drain(), timeout=1)
        await server.stop()
        # A broken stage may hang or fail here too, which must not hide or delay the cause.
        with contextlib.suppress(Exception) if is_broken else contextlib.nullcontext():
            await first_of(stage.call_hook("close"), timeout=1 if is_broken else _CLOSE_SECONDS)


async def _main() -> NoReturn:
    parent = Parent()
    start_logging(parent.settings["title"])
    if parent.settings["placement"]["device"] == "cuda":
        keep_freed_memory(_SPARE_BYTES)
    else:
        keep_freed_memory()
    note_worker()
    spare_forked_children()
    asyncio.get_running_loop().set_default_executor(Threads())
    try:
        await _work(parent)
    except (ListenError, SecurityError, BreakdownError) as error:
        _exit(parent, str(error))
    except BaseException as error:
        if not isinstance(error, MeshError | PipelineError):
            log.exception("the stage raised")
        _exit(parent, explain(error))
    _exit(parent)


def _exit(parent: Parent, error: str | None = None) -> NoReturn:
    """A normal exit would wait for threads that cannot be stopped, such as one loading a model."""
    try:
        if error is not None and parent.is_listening:
            parent.tell(error=error)
        elif error is not None:
            log.error("stage '%s' failed: %s", parent.settings["stage"], error)
        logging.shutdown()  # A stage's own handlers may buffer, and so may its C libraries.
        flush_output()
        ctypes.CDLL(None).fflush(None)
    finally:
        os._exit(int(error is not None))


if __name__ == "__main__":
    loop = uvloop.new_event_loop()
    run_until_done(loop, main := loop.create_task(_main()))
    main.result()
