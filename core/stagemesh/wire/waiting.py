"""Running coroutines side by side."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Any


async def first_of(*waits: Awaitable[Any], timeout: float | None = None) -> None:
    """Waits until one has finished, raising what it raised, and cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in waits]
    try:
        done, _ = await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
            # Marks a loser's exception as seen, which asyncio would otherwise log.
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
