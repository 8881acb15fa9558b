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
from itertools import islice
from typing import Any, TypeVar

from stagemesh.limits import KIB

Result = TypeVar("Result")

# A few milliseconds' work at most, which is done on the loop.
_SMALL_BYTES = 128 * KIB
# A place in a list or a dict, with a number in it.
VALUE_BYTES = 40
_SCALARS = (int, float, bool, type(None))
_BATCH = 512
_SLICE_SECONDS = 0.0005
# While the process has other work, all the threads together get one part in this many.
_PARTS = 3
_GLANCE_SECONDS, _SHARED_SECONDS = 0.00005, 0.02

_threads = ThreadPoolExecutor(16, "bulk")
_working: set[threading.Event] = set()


def size_of(value: Any, most: float = math.inf) -> int:
    """About the memory that JSON, or dataclasses of it, take. It stops once it is past `most`."""
    if isinstance(value, dict):
        inner: Any = value.values()
        size = sys.getsizeof(value) + (sum(map(sys.getsizeof, value)) if len(value) < most else 0)
    elif isinstance(value, list | tuple):
        inner, size = value, sys.getsizeof([])
    elif names := getattr(value, "__dataclass_fields__", None):
        inner, size = [getattr(value, name) for name in names], 0
    else:
        return sys.getsizeof(value)
    size += VALUE_BYTES * len(inner)
    items = iter(inner)
    while size <= most and (batch := list(islice(items, _BATCH))):
        size += _size_of_items(batch, most - size)
    return size


def _size_of_items(items: list[Any], most: float) -> int:
    size = 0
    for each in items:
        kind = type(each)
        if kind is str or (kind is int and each.bit_length() > 64):
            size += sys.getsizeof(each)
        elif kind not in _SCALARS and size <= most:
            size += size_of(each, most - size)
    return size


def is_small(subject: Any) -> bool:
    return size_of(subject, _SMALL_BYTES) <= _SMALL_BYTES


async def gently(work: Callable[[], Result], subject: Any) -> Result:
    """Does `work`, which must not touch the loop or a Hold, on a thread if `subject` is large."""
    return work() if is_small(subject) else await on_thread(work)


async def on_thread(work: Callable[[], Result]) -> Result:
    is_unwanted, context = threading.Event(), contextvars.copy_context()
    try:
        return await asyncio.wrap_future(_threads.submit(context.run, _resting, work, is_unwanted))
    finally:
        is_unwanted.set()


def _resting(work: Callable[[], Result], is_unwanted: threading.Event) -> Result:
    """Left to itself, a thread keeps the GIL for 5 ms each time that the loop asks for it."""
    used, others, shared_until = time.thread_time(), _time_of_others(), 0.0
    due = time.perf_counter() + 2 * _SLICE_SECONDS

    def on_call(*_: Any) -> None:
        nonlocal used, others, shared_until, due
        if time.perf_counter() < due:
            return
        rest = (time.thread_time() - used) * (_PARTS * len(_working) - 1)
        if time.perf_counter() > shared_until:  # A glance tells whether anyone else has work.
            time.sleep(_GLANCE_SECONDS)
        before, others = others, _time_of_others()
        if others - before > _GLANCE_SECONDS:
            shared_until = time.perf_counter() + _SHARED_SECONDS
        if is_unwanted.wait(rest if time.perf_counter() < shared_until else 0):
            raise asyncio.CancelledError
        used, due = time.thread_time(), time.perf_counter() + _SLICE_SECONDS

    _working.add(is_unwanted)
    sys.settrace(on_call)
    try:
        result = work()
        on_call()
        return result
    finally:
        sys.settrace(None)
        _working.remove(is_unwanted)


def _time_of_others() -> float:
    return time.process_time() - time.thread_time()
