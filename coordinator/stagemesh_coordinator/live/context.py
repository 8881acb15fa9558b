"""What the parts of one session share."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar

from stagemesh_coordinator.live.events import Deleted
from stagemesh_coordinator.live.holdings import Holdings
from stagemesh_coordinator.live.items import History, Item
from stagemesh_coordinator.live.outbox import MAX_UNREAD_MIB, Outbox
from stagemesh_coordinator.live.playback import Playback
from stagemesh_coordinator.live.recording import LiveRecorder
from stagemesh_coordinator.live.settings import Settings
from stagemesh_coordinator.live.stages import Stages
from stagemesh_coordinator.tasks.errors import ApiError

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Context:
    def __init__(self, stages: Stages, settings: Settings, recorder: LiveRecorder) -> None:
        loop = asyncio.get_running_loop()
        self.stages = stages
        self.settings = settings
        self.recorder = recorder
        self.history = History()
        self.playback = Playback()
        self.holdings = Holdings(self._on_evicted)
        self.outbox = Outbox(self._on_unread, partial(self.holdings.set, "outbox"))
        self.emit = self.outbox.put
        self.now = loop.time
        # Why the session is over, once it is. None is the caller's own wish.
        self.ended: asyncio.Future[ApiError | None] = loop.create_future()
        self._tasks: set[asyncio.Task[Any]] = set()

    def has_room(self, item: Item) -> bool:
        return self.settings.retention is not None or self.history.has_room(item)

    def insert(self, item: Item, after: str | None = None) -> None:
        """Callers keep a copy of the history, so they are told what had to make room."""
        self.history.insert(item, after)
        size = item.memory
        if self.settings.retention is not None:
            for removed in self.history.make_room(item):
                self.emit(Deleted(removed.id))
                size -= removed.memory
        self.holdings.add("items", size)

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """A task that ends with the session."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        if self.ended.done():
            task.cancel()
        return task

    def end(self, error: ApiError | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)
        for task in self._tasks:
            task.cancel()

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a live session failed", exc_info=error)
            self.end(ApiError("the server failed; its log has the cause", status=500))

    def _on_evicted(self, error: ApiError) -> None:
        self.outbox.discard()
        self.end(error)

    def _on_unread(self) -> None:
        message = f"the client left over {MAX_UNREAD_MIB} MiB of events unread"
        self.end(ApiError(message, status=429, code="output_unread"))
