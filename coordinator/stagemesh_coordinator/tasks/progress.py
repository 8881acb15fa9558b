"""Reads the steps that a stage reports as `data["progress"]`."""

from __future__ import annotations

from stagemesh.chunk import Chunk


def steps_of(chunk: Chunk) -> tuple[int, int] | None:
    """The step and the number of steps. A stage may mean something else by that key."""
    progress = chunk.data.get("progress")
    if not isinstance(progress, dict):
        return None
    step, steps = progress.get("step"), progress.get("steps")
    return (step, steps) if type(step) is int and type(steps) is int and 0 < step <= steps else None
