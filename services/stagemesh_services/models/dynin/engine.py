"""Steps samplers on a thread of its own. All that are running share each forward pass."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from grpc import StatusCode

from stagemesh import MeshError
from stagemesh.errors import exhausted
from stagemesh.telemetry import metrics
from stagemesh.telemetry.meter import Meter, current_meter
from stagemesh_services.models.dynin.backbone import Backbone
from stagemesh_services.models.dynin.samplers import Sampler

# Output that has become final, and the finish reason if it is the last.
Finished = tuple[list[int], str]


@torch.inference_mode()
def step(backbone: Backbone, samplers: Sequence[Sampler]) -> list[Finished | Exception]:
    """One step of each sampler. One that fails does so alone."""
    try:
        rows = [sampler.rows() for sampler in samplers]
        hidden = iter(backbone.hidden([row for each in rows for row in each]))
    except Exception as error:
        if len(samplers) == 1:
            return [error]
    else:
        results: list[Finished | Exception] = []
        for sampler, own in zip(samplers, rows, strict=True):
            states = [(row, next(hidden)) for row in own]
            try:
                output = sampler.advance([backbone.logits(*each) for each in states])
                results.append((output, sampler.finish_reason))
            except Exception as error:
                results.append(error)
        return results
    # Nothing has changed yet, and each may fit in memory by itself.
    return [step(backbone, [sampler])[0] for sampler in samplers]


@dataclass(eq=False)
class _Job:
    sampler: Sampler
    meter: Meter = field(default_factory=current_meter)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    # The context bounds a job's whole output, so a slow reader never has to pause it.
    results: asyncio.Queue[Finished | Exception] = field(default_factory=asyncio.Queue)

    def deliver(self, result: Finished | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.results.put_nowait, result)


class Engine:
    """Jobs join and leave between steps, first come first served."""

    def __init__(self, backbone: Backbone, max_batch_size: int) -> None:
        self._backbone = backbone
        self._max_batch_size = max_batch_size
        self._waiting: list[_Job] = []
        self._running: list[_Job] = []
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="diffusion")

    async def run(self, sampler: Sampler) -> AsyncGenerator[Finished, None]:
        job = _Job(sampler)
        with self._lock:
            self._thread.submit(self._drain)
            job.meter.enter_queue()
            self._waiting.append(job)
        try:
            while True:
                result = await job.results.get()
                if isinstance(result, torch.OutOfMemoryError | MemoryError):
                    raise exhausted(f"out of memory: {result}")
                if isinstance(result, Exception):
                    raise result
                yield result
                if result[1]:
                    return
        finally:
            self._remove(job)

    def close(self) -> None:
        for job in self._waiting + self._running:
            self._remove(job)
            job.deliver(MeshError(StatusCode.UNAVAILABLE, "the engine has stopped"))
        self._thread.shutdown()

    def _remove(self, job: _Job) -> None:
        with self._lock:
            if job in self._running:
                self._running.remove(job)
            elif job in self._waiting:
                self._waiting.remove(job)
                job.meter.leave_queue()

    def _admit(self) -> list[_Job]:
        with self._lock:
            while self._waiting and len(self._running) < self._max_batch_size:
                self._running.append(self._waiting.pop(0))
                self._running[-1].meter.leave_queue()
            return list(self._running)

    def _drain(self) -> None:
        while jobs := self._admit():
            metrics.ENGINE_BATCH_SIZE.labels("diffusion").observe(len(jobs))
            with metrics.ENGINE_STEP_SECONDS.labels("diffusion").time():
                results = step(self._backbone, [job.sampler for job in jobs])
            for job, result in zip(jobs, results, strict=True):
                if isinstance(result, Exception) or result[1]:
                    self._remove(job)
                if result != ([], ""):
                    job.deliver(result)
