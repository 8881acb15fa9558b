"""A session's part of the process's budget."""

from __future__ import annotations

from collections.abc import Callable

from stagemesh.budget import Hold
from stagemesh.errors import MeshError
from stagemesh_coordinator.tasks.errors import ApiError


class Holdings:
    """The sizes of a session's parts, by name. They count between `open` and `close`."""

    def __init__(self, on_evicted: Callable[[ApiError], None]) -> None:
        self._on_evicted = on_evicted
        self._sizes: dict[str, int] = {}
        self._hold: Hold | None = None

    def open(self) -> None:
        self._hold = Hold(self._evict)
        self._count()

    def close(self) -> None:
        if self._hold is not None:
            self._hold.close()
            self._hold = None

    def set(self, part: str, size: int) -> None:
        self._sizes[part] = size
        self._count()

    def add(self, part: str, size: int) -> None:
        self.set(part, self._sizes.get(part, 0) + size)

    def _count(self) -> None:
        if self._hold is not None:
            self._hold.resize_or_evict(sum(self._sizes.values()))

    def _evict(self, error: MeshError) -> None:
        self._on_evicted(ApiError.of(error))
