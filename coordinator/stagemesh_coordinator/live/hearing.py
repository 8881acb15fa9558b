"""Gets the words of a session's recordings, for the caller and for a model that cannot hear."""

from __future__ import annotations

import asyncio

from stagemesh.media import Audio
from stagemesh_coordinator.live.context import Context
from stagemesh_coordinator.live.events import Transcribed
from stagemesh_coordinator.live.items import Item, seconds_of
from stagemesh_coordinator.live.stages import copy_of, is_passing
from stagemesh_coordinator.tasks.errors import ApiError

# A caller who commits faster than they are heard is held back.
_MOST_AT_ONCE = 4


class Hearing:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tasks: dict[Item, asyncio.Task[ApiError | None]] = {}
        # The events of a turn that may yet go on.
        self._held: dict[Item, list[Transcribed]] = {}
        self._turnstile = asyncio.Semaphore(_MOST_AT_ONCE)

    def start(self, item: Item, is_early: bool = False) -> None:
        """Again once an early turn has become an item. A failure until then does not count."""
        context = self._context
        for event in self._held.pop(item, ()):
            if not event.error:
                context.emit(event)
        if is_early:
            self._held[item] = []
        if context.settings.transcription is not None or not context.stages.hears:
            self._task(item)

    def stop(self, item: Item) -> None:
        self._held.pop(item, None)
        if task := self._tasks.pop(item, None):
            task.cancel()

    async def wait(self, most: int = _MOST_AT_ONCE) -> None:
        while len(self._tasks) > most:
            await asyncio.wait(self._tasks.values(), return_when=asyncio.FIRST_COMPLETED)

    def has_failed(self, items: list[Item]) -> bool:
        """Whether `words` would try a recording again."""
        return any(item.unheard() and item not in self._tasks for item in items)

    async def words(self, items: list[Item]) -> None:
        """Only the newest recording can fail an answer. An older one that is refused is let go."""
        tasks = {item: task for item in items if (task := self._task(item))}
        for item, task in tasks.items():
            await asyncio.wait([task])  # A cancelled answer leaves it running.
            if not task.cancelled() and (error := task.result()):
                if not any(each.kind == "user" for each in items[items.index(item) + 1 :]):
                    raise copy_of(error)
                if not is_passing(error):
                    item.forget(Audio)

    def _task(self, item: Item) -> asyncio.Task[ApiError | None] | None:
        if item not in self._tasks and item.unheard():
            self._tasks[item] = self._context.spawn(self._hear(item))
        return self._tasks.get(item)

    async def _hear(self, item: Item) -> ApiError | None:
        context, failure = self._context, None
        try:
            async with self._turnstile:
                for at in item.unheard():
                    failure = await self._hear_part(item, at) or failure
        finally:
            if self._tasks.get(item) is asyncio.current_task():
                del self._tasks[item]
        if not (failure or (context.stages.hears and context.settings.reply)):
            item.forget(Audio)
        return failure

    async def _hear_part(self, item: Item, at: int) -> ApiError | None:
        context, audio, error = self._context, item.parts[at], None
        assert isinstance(audio, Audio)
        if at not in item.unheard():  # It was dropped while an earlier part was heard.
            return None
        settings = context.settings
        try:
            words = await context.stages.transcribe(audio, settings.transcriber_fields)
            item.words[at] = words.strip()
        except ApiError as caught:
            error = copy_of(caught)
        if settings.transcription is not None:
            event = Transcribed(item.id, at, item.words.get(at, ""), seconds_of(audio), error)
            if item in self._held:
                self._held[item].append(event)
            elif item in context.history.items:
                context.emit(event)
        return error
