"""Waiting for a client for as long as it is getting anywhere."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from stagemesh.wire.waiting import first_of

_STILL_SECONDS = 2


async def while_moving(wait: Awaitable[Any], progress: Callable[[], int], most: float) -> None:
    """Gives up once `progress` has stood still for 2 s, or after `most` seconds."""

    async def stands_still() -> None:
        before = None
        while before != (before := progress()):
            await asyncio.sleep(_STILL_SECONDS)

    await first_of(wait, stands_still(), timeout=max(most, _STILL_SECONDS))
