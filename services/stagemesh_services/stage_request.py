"""What user code is given of a step."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from stagemesh.chunk import Chunk
from stagemesh.errors import unknown_name
from stagemesh.v1.stage_pb2 import Open

if TYPE_CHECKING:
    from stagemesh_services.step import Step


class StageRequest:
    """A `stagemesh.Request`."""

    def __init__(self, step: Step, opening: Open, params: dict[str, Any]) -> None:
        self.id = opening.request_id
        self.traceparent = opening.traceparent
        self.params = params
        self.heard = step.heard
        self.inputs: AsyncIterator[Chunk] = step.inbox
        self._route = opening.route
        self._step = step

    @property
    def targets(self) -> frozenset[str]:
        return frozenset(self._step.outlet.targets)

    @property
    def outputs(self) -> frozenset[str]:
        return frozenset(self._step.output_types[hop.stage] for hop in self._route if hop.output)

    def inputs_from(self, stage: str) -> AsyncIterator[Chunk]:
        if stage not in self._step.sources and stage not in self._step.inbox.lanes:
            raise ValueError(unknown_name("source", stage, self._step.sources))
        return self._step.inbox.read(stage)

    async def gather(self) -> dict[str, list[Chunk]]:
        return await self._step.inbox.gather()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            if not self._step.absorb_interruption():
                raise
