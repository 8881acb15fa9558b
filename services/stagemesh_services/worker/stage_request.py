"""What user code is given of a step."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from stagemesh.chunk import Chunk
from stagemesh.errors import unknown_name
from stagemesh.request import Kept

if TYPE_CHECKING:
    from stagemesh_services.worker.task import StageTask

log = logging.getLogger(__name__)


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
        self._kept: dict[Hashable, Any] = {}

    @property
    def targets(self) -> frozenset[str]:
        return frozenset(self._step.outlet.targets)

    def kept(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def close(self) -> None:
        while self._kept:
            _, state = self._kept.popitem()
            try:
                if hasattr(state, "close"):
                    state.close()
            except Exception:
                log.exception("closing a request's state failed")  # The request is over.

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
