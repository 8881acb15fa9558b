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
from typing import Any, TypeVar

from stagemesh.limits import KIB

Result = TypeVar("Result")

# About a millisecond's work, which is done on the loop.
_SMALL_BYTES = 64 * KIB
# A place in a list or a dict, with a number in it.
VALUE_BYTES = 40
_SLICE_SECONDS = 0.0005
# All the threads together have the GIL for one part in this many.
_PARTS = 3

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
    for each in inner:
        if size > most:
            break
        if each is not None and not _is_number(each):
            size += size_of(each, most - size)
    return size


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and value.bit_length() <= 64)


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
    used, due = time.thread_time(), time.perf_counter() + 2 * _SLICE_SECONDS

    def on_call(*_: Any) -> None:
        nonlocal used, due
        if time.perf_counter() > due:
            if is_unwanted.wait((time.thread_time() - used) * (_PARTS * len(_working) - 1)):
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
