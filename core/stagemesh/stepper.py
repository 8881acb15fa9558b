"""The stepping engine: runs jobs of many steps together, on a thread of its own."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from stagemesh import progress
from stagemesh.errors import stopped_error
from stagemesh.process.exits import end_if_forked
from stagemesh.right_of_way import RightOfWay
from stagemesh.telemetry import metrics
from stagemesh.telemetry.meter import Meter, current_meter
from stagemesh.urgency import Rank, Urgency

Job = TypeVar("Job")
Output = TypeVar("Output")
# What a step gave one job: any output and whether it is the last, or why the job failed.
_Outcome = tuple[Any, bool] | Exception

_MOST_UNREAD = 64


@dataclass(eq=False)
class _Entry:
    job: Any
    size: int
    meter: Meter = field(default_factory=current_meter)
    outcomes: deque[_Outcome] = field(default_factory=deque)
    # What the reader awaits. A cancel shows here at once, before the reader runs again.
    ready: asyncio.Future[None] = field(default_factory=asyncio.Future)
    paused: bool = False
    # Its place in line and its age, where those are not its request's.
    behind: tuple[int, float] | None = None

    def rank(self, now: float) -> Rank:
        rank = self.meter.urgency.rank(now)
        return (*rank[:2], *self.behind) if self.behind else rank


class Stepper(Generic[Job, Output]):
    """`async for output in stepper(job)` steps `job` together with whatever else is running.

    A step calls `forward(jobs)`, which returns one result for each and changes none: when it
    raises, they are tried one by one. Then `advance(job, result)` changes the job, and returns its
    output, or None, and whether it is done. So a job that fails in either does so alone.

    Jobs join and leave between steps, and each step takes the most urgent. One whose reader is far
    behind gives up its place until the reader has caught up. A job takes `size(job)` of the
    `max_batch_size` places, or all of them. `name` is the metrics' `engine` label.
    """

    def __init__(
        self,
        forward: Callable[[list[Job]], Sequence[Any]],
        advance: Callable[[Job, Any], tuple[Output | None, bool]],
        max_batch_size: int = 8,
        *,
        name: str = "stepper",
        size: Callable[[Job], int] = lambda job: 1,
    ) -> None:
        if max_batch_size < 1:
            raise ValueError(f"max_batch_size must be at least 1, got {max_batch_size}")
        self._forward, self._advance = forward, advance
        self._max_batch_size, self._name, self._size = max_batch_size, name, size
        self._waiting: dict[_Entry, None] = {}
        self._running: dict[_Entry, None] = {}
        self._served: WeakSet[Urgency] = WeakSet()
        self._closed = self._draining = False
        self._right_of_way = RightOfWay()
        self._lock = threading.RLock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._steps, self._given_up_behind = 0, -1
        progress.watch(f"the engine '{name}'", self._work_in_hand)

    async def __call__(self, job: Job, input_tokens: int = 0) -> AsyncGenerator[Output, None]:
        """Closing it ends the job. The request is charged `input_tokens`, and its time in line."""
        entry, done = _Entry(job, min(self._size(job), self._max_batch_size)), False
        entry.meter.input_tokens += input_tokens
        self._take_turn(entry)
        self._enqueue(entry)
        try:
            while not done:
                while not entry.outcomes:
                    await entry.ready
                    entry.ready = asyncio.Future()
                with self._lock:
                    if isinstance(outcome := entry.outcomes.popleft(), Exception):
                        raise outcome
                    if entry.paused and not entry.outcomes:
                        self._enqueue(entry)
                output, done = outcome
                if output is not None:
                    yield output
        finally:
            if entry in self._waiting:
                self._given_up_behind = self._steps
            self._remove(entry)

    def close(self) -> None:
        """Fails every job, and waits for the step in progress."""
        with self._lock:
            self._closed = True
            self._deliver({entry: stopped_error() for entry in self._running | self._waiting})
        self._thread.shutdown()

    def _work_in_hand(self) -> progress.Work | None:
        """A step may take any time while a request wants it, and none has given up behind it."""
        is_excused = bool(self._running) and self._given_up_behind != self._steps
        return progress.Work(self._steps, is_excused) if self._draining else None

    def _take_turn(self, entry: _Entry) -> None:
        """A request that comes back goes behind the next newcomer, so long ones starve none."""
        with self._lock:
            if (urgency := entry.meter.urgency) in self._served:
                places = (each.meter.urgency.place for each in self._waiting if not each.behind)
                entry.behind = max(urgency.place, min(places, default=0)), time.monotonic()

    def _enqueue(self, entry: _Entry) -> None:
        with self._lock:
            if self._closed:
                raise stopped_error()
            entry.paused = False
            entry.meter.enter_queue()
            self._waiting[entry] = None
        # Not at once, so that jobs which come together share their first step.
        entry.ready.get_loop().call_soon(self._wake)

    def _wake(self) -> None:
        with self._lock:
            if self._waiting and not self._draining:
                self._draining = True
                self._thread.submit(self._drain)

    def _remove(self, entry: _Entry) -> None:
        with self._lock:
            self._running.pop(entry, None)
            if entry in self._waiting:
                del self._waiting[entry]
                entry.meter.leave_queue()

    def _admit(self) -> list[_Entry]:
        with self._lock:
            for entry in [each for each in self._waiting if each.ready.cancelled()]:
                self._remove(entry)
            chosen = _most_urgent([*self._running, *self._waiting], self._max_batch_size)
            for entry in self._running.keys() - chosen:
                entry.meter.enter_queue()
                self._waiting[entry] = None
            for entry in chosen:
                self._remove(entry)
                self._served.add(entry.meter.urgency)
            self._running = dict.fromkeys(chosen)
            self._draining = bool(self._running)
            return list(self._running)

    def _drain(self) -> None:
        while entries := self._admit():
            began, waiting = time.monotonic(), len(self._waiting)
            urgencies = (each.meter.urgency for each in entries)
            if not self._right_of_way.give_way(urgencies, partial(self._has_more_than, waiting)):
                self._step(entries)
                self._right_of_way.stepped(time.monotonic() - began)
        self._right_of_way.rest()

    def _has_more_than(self, waiting: int) -> bool:
        return len(self._waiting) > waiting

    def _step(self, entries: list[_Entry]) -> None:
        self._steps += 1
        metrics.ENGINE_BATCH_SIZE.labels(self._name).observe(len(entries))
        with metrics.ENGINE_STEP_SECONDS.labels(self._name).time():
            results = _caught(self._results, [entry.job for entry in entries])
            if isinstance(results, Exception):
                outcomes = {entries[0]: results} if len(entries) == 1 else {}
            else:
                pairs = zip(entries, results, strict=True)
                outcomes = {each: _caught(self._outcome, each.job, got) for each, got in pairs}
        del results  # A failed pass's traceback holds its memory, which a retry may need.
        self._deliver(outcomes)
        for entry in () if outcomes else entries:
            if entry in self._running:
                self._step([entry])

    def _results(self, jobs: list[Job]) -> list[Any]:
        if len(results := list(self._forward(jobs))) != len(jobs):
            counts = f"{len(results)} results for {len(jobs)} items"
            raise ValueError(f"the batch function returned {counts}")
        return results

    def _outcome(self, job: Job, result: Any) -> _Outcome:
        output, done = self._advance(job, result)
        return output, bool(done)

    def _deliver(self, outcomes: Mapping[_Entry, _Outcome]) -> None:
        by_loop = defaultdict(list)
        with self._lock:
            for entry, outcome in outcomes.items():
                if isinstance(outcome, Exception) or outcome[1]:
                    self._remove(entry)
                elif outcome[0] is None:
                    continue
                elif len(entry.outcomes) + 1 >= _MOST_UNREAD:
                    self._remove(entry)
                    entry.paused = True
                entry.outcomes.append(outcome)
                by_loop[entry.ready.get_loop()].append(entry)
        # All at once, so that callers who come straight back share a step again.
        for loop, entries in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_wake_readers, entries)


def _most_urgent(entries: list[_Entry], room: int) -> list[_Entry]:
    now, chosen = time.monotonic(), []
    for entry in sorted(entries, key=lambda each: each.rank(now)):
        if (room := room - entry.size) < 0:
            break
        chosen.append(entry)
    return chosen


def _wake_readers(entries: list[_Entry]) -> None:
    for entry in entries:
        if not entry.ready.done():
            entry.ready.set_result(None)


def _caught(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except BaseException as error:
        end_if_forked(error)
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            return error
        # A generator cannot raise StopIteration, and SystemExit would end the event loop.
        wrapped = RuntimeError(f"the batch function raised {error!r}")
        wrapped.__cause__ = error
        return wrapped
