"""The batch engine: gathers waiting calls into one, on a thread of its own."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Generic, TypeVar

from stagemesh.telemetry import metrics
from stagemesh.telemetry.meter import Meter, current_meter

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """`await batcher(item)` runs `fn([item, ...])` with whatever else is waiting.

    `fn` returns one result per item, in order. No timer is involved: a batch is what queued while
    the last one ran. When `fn` raises, its items are tried one by one, so a bad item fails alone.
    """

    def __init__(
        self, fn: Callable[[list[Item]], Sequence[Result]], max_batch_size: int = 8
    ) -> None:
        if max_batch_size < 1:
            raise ValueError(f"max_batch_size must be at least 1, got {max_batch_size}")
        self._fn = fn
        self._max_batch_size = max_batch_size
        self._waiting: dict[asyncio.Future[Result], tuple[Item, Meter]] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="batcher")
        self._draining: asyncio.Task[None] | None = None

    async def __call__(self, item: Item) -> Result:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        meter = current_meter()
        meter.enter_queue()
        self._waiting[future] = (item, meter)
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        try:
            return await future
        finally:
            if future in self._waiting:
                self._take(future)

    def _take(self, future: asyncio.Future[Result]) -> Item:
        item, meter = self._waiting.pop(future)
        meter.leave_queue()
        return item

    async def _drain(self) -> None:
        while self._waiting:
            futures = list(islice(self._waiting, self._max_batch_size))
            await self._run({future: self._take(future) for future in futures})

    async def _run(self, batch: dict[asyncio.Future[Result], Item]) -> None:
        batch = {future: item for future, item in batch.items() if not future.done()}
        if not batch:
            return
        loop = asyncio.get_running_loop()
        try:
            results = await loop.run_in_executor(self._thread, self._call, list(batch.values()))
        except Exception as error:
            for future, item in batch.items():
                if len(batch) > 1:
                    await self._run({future: item})
                elif not future.done():
                    future.set_exception(error)
        else:
            for future, result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)

    def _call(self, items: list[Item]) -> list[Result]:
        metrics.ENGINE_BATCH_SIZE.labels("batch").observe(len(items))
        try:
            with metrics.ENGINE_STEP_SECONDS.labels("batch").time():
                results = list(self._fn(items))
        except (StopIteration, SystemExit) as error:
            # A future cannot carry the first, and the second would end the event loop.
            raise RuntimeError(f"the batch function raised {error!r}") from error
        if len(results) != len(items):
            raise ValueError(
                f"the batch function returned {len(results)} results for {len(items)} items"
            )
        return results
