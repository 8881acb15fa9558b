"""What a mesh's processes and its GPU did during a stretch of time."""

from __future__ import annotations

import asyncio
import contextlib
import json
import shutil
import subprocess
import time
import urllib.request
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from statistics import mean
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_CPU, _STEP = "process_cpu_seconds_total", "stagemesh_engine_step_seconds"
_BATCH, _FIRST = "stagemesh_engine_batch_size", "stagemesh_stage_first_chunk_seconds"
_SMI = "nvidia-smi --query-gpu=utilization.gpu --format=csv,noheader,nounits -lms 200"

# Each process's stages and its page of metrics, by its address.
Pages = dict[str, tuple[list[str], str]]


def _get(address: str, path: str) -> str:
    with _OPENER.open(f"http://{address}{path}", timeout=10) as response:
        return response.read().decode()


def _scrape(http_address: str) -> Pages:
    pages: Pages = {}
    for group in json.loads(_get(http_address, "/targets")):
        if (address := group["targets"][0]) not in pages:
            pages[address] = [], _get(address, "/metrics")
        pages[address][0].append(group["labels"].get("stage", "coordinator"))
    return pages


def _totals(pages: Pages) -> Counter[tuple[str, str]]:
    totals: Counter[tuple[str, str]] = Counter()
    for stages, page in pages.values():
        for family in text_string_to_metric_families(page):
            for name, labels, value, *_ in family.samples:
                if name == _CPU:
                    totals[name, "+".join(stages)] += value
                elif family.name in (_STEP, _BATCH):
                    totals[name, f"{labels['stage']}.{labels['engine']}"] += value
                elif family.name == _FIRST:
                    totals[name, labels["stage"]] += value
    return totals


@contextlib.contextmanager
def _gpu_use() -> Iterator[list[int]]:
    """The list is filled on leaving."""
    readings: list[int] = []
    if not shutil.which("nvidia-smi"):
        yield readings
        return
    with subprocess.Popen(_SMI.split(), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield readings
        finally:
            process.terminate()
            readings += [int(each) for each in process.communicate()[0].split() if each.isdigit()]


class Profiler:
    def __init__(self, http_address: str) -> None:
        self._address = http_address

    @contextlib.asynccontextmanager
    async def watch(self) -> AsyncIterator[None]:
        """Pages are parsed later, since that would hold up the callers."""
        self._before = await asyncio.to_thread(_scrape, self._address)
        start, cpu = time.monotonic(), time.process_time()
        gpu = contextlib.ExitStack()
        self._gpu = await asyncio.to_thread(gpu.enter_context, _gpu_use())
        try:
            yield
            self._after = await asyncio.to_thread(_scrape, self._address)
            self._seconds, self._cpu = time.monotonic() - start, time.process_time() - cpu
        finally:
            await asyncio.to_thread(gpu.close)

    def last(self) -> dict[str, Any]:
        spent, seconds = _totals(self._after) - _totals(self._before), self._seconds
        steps = {
            engine: {
                "per_second": round(count / seconds, 1),
                "ms": round(1e3 * spent[f"{_STEP}_sum", engine] / count, 1),
                "batch": round(spent[f"{_BATCH}_sum", engine] / batches, 1) if batches else 0,
            }
            for (name, engine), count in spent.items()
            if name == f"{_STEP}_count"
            for batches in [spent[f"{_BATCH}_count", engine]]
        }
        cpu = {process: used for (name, process), used in spent.items() if name == _CPU}
        cpu["client"] = self._cpu
        return {
            "steps": steps,
            "first_chunk_ms": {
                stage: round(1e3 * spent[f"{_FIRST}_sum", stage] / count, 1)
                for (name, stage), count in spent.items()
                if name == f"{_FIRST}_count"
            },
            "cpu_percent": {name: round(100 * used / seconds) for name, used in cpu.items()},
            "gpu_percent": round(mean(self._gpu)) if self._gpu else None,
        }


def as_lines(profile: dict[str, Any]) -> list[str]:
    steps = (
        f"{engine} {each['per_second']:g} {each['ms']:g} {each['batch']:g}"
        for engine, each in profile["steps"].items()
    )
    use = [f"{name} {used}" for name, used in profile["cpu_percent"].items()]
    gpu = "" if profile["gpu_percent"] is None else f"; GPU {profile['gpu_percent']}%"
    firsts = (f"{stage} {ms:g}" for stage, ms in profile["first_chunk_ms"].items())
    return [
        "steps/s, ms, batch: " + "; ".join(steps),
        "mean ms from first input to first chunk: " + ", ".join(firsts),
        "CPU %: " + ", ".join(use) + gpu,
    ]
