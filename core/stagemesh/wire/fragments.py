"""Packs serialized chunks into messages: small ones together, large ones in slices."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from stagemesh.errors import MeshError, exhausted, invalid
from stagemesh.limits import KIB, MAX_CHUNK_BYTES
from stagemesh.v1.chunk_pb2 import Fragment

# Larger slices move no more data, and tokens on the same stream wait behind each one.
FRAGMENT_BYTES = 256 * KIB


def check_chunk_size(size: int) -> None:
    if size > MAX_CHUNK_BYTES:
        raise exhausted(f"a chunk has {size} bytes; the limit is {MAX_CHUNK_BYTES}")


class Packer:
    """A queue of serialized chunks that leave a message at a time."""

    def __init__(self) -> None:
        self.queue: deque[Any] = deque()
        self._offset = 0

    def take(self) -> tuple[list[bytes], Fragment | None]:
        """What fits in one message: whole chunks, then at most one slice of a large one."""
        queue = self.queue
        chunks: list[bytes] = []
        size = 0
        while queue and size < FRAGMENT_BYTES:
            if len(queue[0]) > FRAGMENT_BYTES:
                return chunks, self._slice()
            chunks.append(bytes(queue.popleft()))
            size += len(chunks[-1]) + 4
        return chunks, None

    def _slice(self) -> Fragment:
        payload, start = self.queue[0], self._offset
        self._offset += FRAGMENT_BYTES
        fragment = Fragment(total_size=len(payload), data=bytes(payload[start : self._offset]))
        if self._offset >= len(payload):
            self.queue.popleft()
            self._offset = 0
        return fragment

    def rewrite(self, function: Callable[[Any], Any]) -> None:
        """Replaces, or with None drops, each chunk that has not begun to leave."""
        begun = [self.queue.popleft()] if self._offset else []
        self.queue = deque([*begun, *(new for new in map(function, self.queue) if new is not None)])

    def clear(self) -> None:
        self.queue.clear()
        self._offset = 0


class Assembler:
    """Joins fragments. What a fragment claims takes address space, and what arrives, memory."""

    def __init__(self) -> None:
        self._whole = memoryview(b"")
        self._filled = 0

    def add(self, fragment: Fragment) -> memoryview | None:
        """The serialized chunk, once this fragment completes it."""
        check_chunk_size(fragment.total_size)
        if not self._whole:
            # NumPy asks for huge pages, which are far quicker to fill and to free.
            self._whole = np.empty(fragment.total_size, np.uint8).data
        elif fragment.total_size != len(self._whole):
            raise invalid("the fragments of one chunk disagree on its total_size")
        data = fragment.data
        start, self._filled = self._filled, self._filled + len(data)
        if self._filled > len(self._whole):
            raise invalid("the fragments of a chunk hold more than its total_size")
        self._whole[start : self._filled] = data
        if self._filled < len(self._whole):
            return None
        whole = self._whole
        self.clear()
        return whole

    @property
    def held(self) -> int:
        """What has arrived of the chunk that is not whole yet."""
        return self._filled

    @property
    def is_inside_chunk(self) -> bool:
        return bool(self._whole)

    def clear(self) -> None:
        self._whole, self._filled = memoryview(b""), 0

    def cut_short(self) -> MeshError:
        return invalid(f"a chunk stopped after {self._filled} of its {len(self._whole)} bytes")
