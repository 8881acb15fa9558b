"""Tells work that never awaits when it has kept the event loop for long enough."""

from __future__ import annotations

import asyncio

# How long a stage may keep the event loop from the other requests.
TURN_SECONDS = 0.002


def loop_turn() -> list[bool]:
    """A list that is empty once the event loop has gone round."""
    turn = [True]
    asyncio.get_running_loop().call_soon(turn.clear)
    return turn
