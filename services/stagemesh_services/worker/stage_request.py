"""The `stagemesh.Request` that a stage's code is given."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from stagemesh.chunk import Chunk
from stagemesh.errors import unknown_name
from stagemesh.request import Kept
from stagemesh.v1.chunk_pb2 import Tensor
from stagemesh.wire import tensors
from stagemesh_services.worker.inbox import Inbox
from stagemesh_services.worker.outlet import Outlet

log = logging.getLogger(__name__)


class Ticket(NamedTuple):
    """What is the same for a request in every stage."""

    id: str
    traceparent: str = ""
    outputs: frozenset[str] = frozenset()


class Task(Protocol):
    sources: Collection[str]
    inbox: Inbox
    outlet: Outlet
    heard: dict[int, str]

    def absorb_interruption(self) -> bool: ...


class StageRequest:
    def __init__(self, task: Task) -> None:
        self.id = self.traceparent = ""
        self.outputs: frozenset[str] = frozenset()
        self.params: dict[str, Any] = {}
        self.heard = task.heard
        self.inputs: AsyncIterator[Chunk] = task.inbox
        self._task = task
        self._kept: dict[Hashable, Any] = {}

    @property
    def targets(self) -> frozenset[str]:
        return frozenset(self._task.outlet.targets)

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        torch: Any = sys.modules.get("torch")
        as_torch = torch is not None and isinstance(dtype, torch.dtype)
        own = torch.empty(shape, dtype=dtype, device="cpu") if as_torch else np.empty(shape, dtype)
        tensors.write_header(own, header := Tensor())
        # The header has no byte order, so a block would come back in the host's.
        block = self._task.outlet.lease(own.nbytes) if as_torch or own.dtype.isnative else None
        return own if block is None else tensors.from_bytes(header, block, as_torch)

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
            except BaseException:
                log.exception("closing a request's state failed")  # The request is over.

    def inputs_from(self, stage: str) -> AsyncIterator[Chunk]:
        if stage not in self._task.sources and stage not in self._task.inbox.lanes:
            raise ValueError(unknown_name("source", stage, self._task.sources))
        return self._task.inbox.read(stage)

    async def gather(self) -> dict[str, list[Chunk]]:
        return await self._task.inbox.gather()

    def interruptible(self) -> _Interruptible:
        return _Interruptible(self._task)


class _Interruptible:
    def __init__(self, task: Task) -> None:
        self._task = task

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return isinstance(error, asyncio.CancelledError) and self._task.absorb_interruption()
