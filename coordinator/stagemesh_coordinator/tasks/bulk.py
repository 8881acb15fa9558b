"""What a client's values weigh, and how work on very many of them leaves the event loop free.

`stagemesh.pacing` needs the work as a generator. Reading a body is dozens of plain functions
that call each other, so here it runs on a thread, which is made to rest between their calls.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

from stagemesh import pacing
from stagemesh.limits import KIB

Result = TypeVar("Result")

# About a millisecond's work for one call, which keeps the GIL throughout.
_SMALL_BYTES = 128 * KIB
# A long chat or a large set of tools. A thread would double its cost, so it is read on the loop,
# in its turn with other long work.
_ORDINARY_BYTES = 1024 * KIB
# A place in a list or a dict, with a number in it.
VALUE_BYTES = 40
_LIST_BYTES = sys.getsizeof([])
_SCALARS = (int, float, bool, type(None))
_BATCH = 512
_SLICE_SECONDS = 0.0005
# A request with pictures or sound takes less. Such work rests only right after others have run.
_LONG_SECONDS = 0.05
# While the process has other work, all the long jobs together get one part in this many.
_PARTS = 3
_GLANCE_SECONDS, _SHARED_SECONDS = 0.00005, 0.02

_threads = ThreadPoolExecutor(16, "bulk")
# Held by a job until it ends or proves long, so that only one such competes with the loop.
_first_turn = threading.Lock()
_long: set[threading.Event] = set()


def size_of(value: Any, most: float = math.inf) -> int:
    """About the memory that JSON, or dataclasses of it, take. It stops once it is past `most`."""
    size, levels = 0, [iter([value])]
    while levels and size <= most:
        if batch := list(islice(levels[-1], _BATCH)):
            own, inner = _open(batch)
            size += own + VALUE_BYTES * sum(map(len, inner))
            levels.append(chain.from_iterable(inner))
        else:
            levels.pop()
    return size


def _open(items: list[Any]) -> tuple[int, list[Any]]:
    """Their own size, and what is in them. A call for each item would be slow on a thread."""
    size, inner = 0, list[Any]()
    for each in items:
        kind = type(each)
        if kind is str or (kind is int and each.bit_length() > 64):
            size += each.__sizeof__()
        elif kind in _SCALARS:
            pass
        elif isinstance(each, dict):
            size += sys.getsizeof(each) - VALUE_BYTES * len(each)  # A name has no place of its own.
            inner += each, each.values()
        elif isinstance(each, (list, tuple)):
            size += _LIST_BYTES
            inner.append(each)
        elif names := getattr(each, "__dataclass_fields__", None):
            inner.append([getattr(each, name) for name in names])
        else:
            size += sys.getsizeof(each)
    return size, inner


def is_small(subject: Any) -> bool:
    return size_of(subject, _SMALL_BYTES) <= _SMALL_BYTES


async def gently(work: Callable[[], Result], subject: Any) -> Result:
    """Does `work`, which must not touch the loop or a Hold, on a thread if `subject` is large."""
    return await by_size(work, size_of(subject, _ORDINARY_BYTES))


async def by_size(work: Callable[[], Result], size: int) -> Result:
    if size > _ORDINARY_BYTES:
        return await on_thread(work)
    if size > _SMALL_BYTES:
        await pacing.rest()
    return work()


async def on_thread(work: Callable[[], Result]) -> Result:
    is_unwanted, context = threading.Event(), contextvars.copy_context()
    try:
        return await asyncio.wrap_future(_threads.submit(context.run, _resting, work, is_unwanted))
    finally:
        is_unwanted.set()


def _resting(work: Callable[[], Result], is_unwanted: threading.Event) -> Result:
    """Left to itself, a thread keeps the GIL for 5 ms each time that the loop asks for it."""
    _first_turn.acquire()
    used, others, shared_until = time.thread_time(), _time_of_others(), 0.0
    due, long_from = time.perf_counter() + 2 * _SLICE_SECONDS, used + _LONG_SECONDS

    def on_call(*_: Any) -> None:
        nonlocal used, others, shared_until, due
        if time.perf_counter() < due:
            return
        worked = time.thread_time() - used
        if time.perf_counter() > shared_until:  # A glance tells whether anyone else has work.
            time.sleep(_GLANCE_SECONDS)
        before, others = others, _time_of_others()
        is_shared = others - before > _GLANCE_SECONDS
        if used > long_from and is_unwanted not in _long:
            _long.add(is_unwanted)
            _first_turn.release()
        rest = _SLICE_SECONDS
        if is_unwanted in _long:
            rest = worked * (_PARTS * len(_long) - 1)
            if is_shared:
                shared_until = time.perf_counter() + _SHARED_SECONDS
        if is_unwanted.wait(rest if is_shared or time.perf_counter() < shared_until else 0):
            raise asyncio.CancelledError
        used, due = time.thread_time(), time.perf_counter() + _SLICE_SECONDS

    sys.settrace(on_call)
    try:
        result = work()
        on_call()
        return result
    finally:
        sys.settrace(None)
        if is_unwanted in _long:
            _long.remove(is_unwanted)
        else:
            _first_turn.release()


def _time_of_others() -> float:
    return time.process_time() - time.thread_time()
