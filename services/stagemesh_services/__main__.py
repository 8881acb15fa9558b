"""A worker process: listen, load, serve, drain. `stagemesh serve` and `stage` start it."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import sys
import time
from collections.abc import Iterator

import uvloop
from prometheus_client import Metric, generate_latest

from stagemesh import metrics
from stagemesh.children import Parent
from stagemesh.errors import MeshError
from stagemesh.pipeline.errors import PipelineError
from stagemesh.serving import ListenError, Server, start_logging, stop_signal
from stagemesh.tasks import first_of
from stagemesh.v1 import stage_pb2
from stagemesh_services.loading import LoadedStage, load_stage
from stagemesh_services.worker import Worker

log = logging.getLogger("stagemesh_services")

_CLOSE_SECONDS = 10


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
    name, device = parent.settings["stage"], parent.settings["device"]
    stage = await asyncio.to_thread(load_stage, parent.pipeline, name, device)
    await stage.call_hook("warmup")
    # What is alive now stays alive, and scanning it all would pause requests for long.
    gc.freeze()
    log.info("ready on %s after %.1f s", device, time.monotonic() - started)
    return stage


async def _work(parent: Parent) -> None:
    settings, stopping = parent.settings, stop_signal()
    worker = Worker(parent.pipeline, settings["stage"])
    metrics.prepare_to_serve(metrics.WORKER)
    metrics.WORKER_REQUESTS.set_function(lambda: worker.active_requests)
    service = stage_pb2.DESCRIPTOR.services_by_name["StageService"]
    server = Server(service, worker, _Labelled(settings["stage"]).render)
    await server.start(settings["listen"], settings["http"])
    worker.http_address = server.http_address
    parent.tell(address=server.address)
    if not parent.is_listening:
        log.info("listening on %s", server.address)

    loading = asyncio.create_task(_load(parent))
    await first_of(asyncio.shield(loading), stopping.wait())
    if not loading.done():
        return
    worker.serve(loading.result())
    await server.set_ready(True)

    await stopping.wait()
    await server.set_ready(False)
    await first_of(worker.drain(), timeout=settings["grace"])
    await server.stop()
    await first_of(loading.result().call_hook("close"), timeout=_CLOSE_SECONDS)


async def _main() -> None:
    parent = Parent()
    start_logging(parent.settings["stage"])
    status = 0
    try:
        await _work(parent)
    except Exception as error:
        status = 1
        if isinstance(error, MeshError):
            message = error.message
        elif isinstance(error, PipelineError | ListenError):
            message = str(error)
        else:
            message = f"{type(error).__name__}: {error}"
            log.exception("the stage raised")
        parent.tell(error=message)
        if not parent.is_listening:
            log.error("stage '%s' failed: %s", parent.settings["stage"], message)
    sys.stdout.flush()
    sys.stderr.flush()
    # A normal exit would wait for threads that cannot be stopped, such as one loading a model.
    os._exit(status)


if __name__ == "__main__":
    uvloop.run(_main())
