"""Each answer is a request of its own to `Chat`, so a plugin's slot holds exactly one."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

from stagemesh import Chunk, Request


def one_turn(request: Request, inputs: AsyncIterator[Chunk]) -> Any:
    """Interruptions pass through it, to the caller."""
    return SimpleNamespace(
        id=request.id, params=request.params, inputs=inputs, heard={}, interruptible=nullcontext
    )
