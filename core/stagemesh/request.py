"""What a stage sees of a request."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from stagemesh.chunk import Chunk

Kept = TypeVar("Kept")


class Request(Protocol):
    """The argument of a stage or a transform. The worker makes it."""

    @property
    def id(self) -> str:
        """The request's id, the same in every stage."""

    @property
    def traceparent(self) -> str:
        """The client's W3C trace context, or "" if it sent none."""

    @property
    def params(self) -> dict[str, Any]:
        """The caller's parameters for this stage, over the pipeline's, over the declared ones."""

    @property
    def inputs(self) -> AsyncIterator[Chunk]:
        """Every inbound edge, merged in order of arrival, one turn after another."""

    @property
    def targets(self) -> frozenset[str]:
        """Who still wants the output: names of stages, and "client"."""

    @property
    def outputs(self) -> frozenset[str]:
        """The output types that the client asked for, of any stage. Empty in a direct call."""

    @property
    def heard(self) -> Mapping[int, str]:
        """For each turn that the client interrupted, the part of the answer that it says it got."""

    def interruptible(self) -> AbstractContextManager[None]:
        """An interruption ends this block, and the stage goes on after it with the next turn.

        Outside such a block, it cancels the stage, which is called again for the next turn.
        """

    def kept(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        """State that outlasts interruptions: what `make` gave when `key` was first asked for.

        If it has a `close` method, that is called when the request ends.
        """

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """An uninitialised tensor on the CPU, which can be yielded without a copy.

        It is torch's for a torch dtype, and otherwise NumPy's. It lies in memory that an outbound
        edge shares, where one does, and behaves as any other tensor either way.
        """

    def inputs_from(self, stage: str) -> AsyncIterator[Chunk]:
        """One inbound edge. The client's is "input"."""

    async def gather(self) -> dict[str, list[Chunk]]:
        """Waits for all input and returns it by source, in the order of the edges."""
