"""What user code is given of a step."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, NamedTuple

from stagemesh.chunk import Chunk
from stagemesh.errors import unknown_name

if TYPE_CHECKING:
    from stagemesh_services.worker.task import StageTask


class Ticket(NamedTuple):
    """What is the same for a request in every stage."""

    id: str
    traceparent: str = ""
    outputs: frozenset[str] = frozenset()


class StageRequest:
    """A `stagemesh.Request`."""

    def __init__(self, step: StageTask, ticket: Ticket, params: dict[str, Any]) -> None:
        self.id, self.traceparent, self.outputs = ticket
        self.params = params
        self.heard = step.heard
        self.inputs: AsyncIterator[Chunk] = step.inbox
        self._step = step

    @property
    def targets(self) -> frozenset[str]:
        return frozenset(self._step.outlet.targets)

    def inputs_from(self, stage: str) -> AsyncIterator[Chunk]:
        if stage not in self._step.sources and stage not in self._step.inbox.lanes:
            raise ValueError(unknown_name("source", stage, self._step.sources))
        return self._step.inbox.read(stage)

    async def gather(self) -> dict[str, list[Chunk]]:
        return await self._step.inbox.gather()

    def interruptible(self) -> _Interruptible:
        return _Interruptible(self._step)


class _Interruptible:
    def __init__(self, step: StageTask) -> None:
        self._step = step

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return isinstance(error, asyncio.CancelledError) and self._step.absorb_interruption()
