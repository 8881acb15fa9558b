"""A live session: what a caller may do, and for how long.

It knows no protocol. A door calls these methods, which raise ApiError and then have changed
nothing, and writes out the events.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from stagemesh.budget import read_nothing
from stagemesh.media import Audio
from stagemesh.pipeline.spec import Limits
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.live.context import Context
from stagemesh_coordinator.live.dialogue import Dialogue
from stagemesh_coordinator.live.events import Event
from stagemesh_coordinator.live.hearing import Hearing
from stagemesh_coordinator.live.items import Item, check_input, new_id, no_room
from stagemesh_coordinator.live.outbox import STEP_BYTES, AtOnce
from stagemesh_coordinator.live.recording import LiveRecorder
from stagemesh_coordinator.live.settings import Reply, Settings
from stagemesh_coordinator.live.stages import Stages
from stagemesh_coordinator.live.turns import Turns
from stagemesh_coordinator.tasks.bulk import size_of
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.patience import while_moving

# How far past an answer's end a caller may cut it, since its own count of the sound is rounded.
_ROUNDING_SECONDS = 0.1
# What grows fast is counted at once. The rest, and what has been freed, is counted this often.
_COUNT_SECONDS = 1


class Session:
    def __init__(
        self, model: str, stages: Stages, settings: Settings, limits: Limits, recorder: LiveRecorder
    ) -> None:
        self.id = new_id("sess")
        self.model = model
        self.limits = limits
        self._context = context = Context(stages, settings, recorder)
        self._history, self.emit, self.end = context.history, context.emit, context.end
        self._hearing = Hearing(context)
        self._dialogue = Dialogue(context, self._hearing)
        self._turns = Turns(context, self._dialogue)
        self._heard_from_at = context.now()

    @property
    def settings(self) -> Settings:
        return self._context.settings

    async def serve(
        self,
        read: Awaitable[None],
        write: Callable[[Event], Awaitable[None]],
        taken: Callable[[], int] = lambda: 0,
        at_once: AtOnce | None = None,
    ) -> ApiError | None:
        """Runs a door's two halves. The result is why the session ended, unless `read` returned.

        `taken` grows while the caller reads, for a door that can tell before a write returns.
        """

        def progress() -> int:
            return context.outbox.delivered + taken()

        context = self._context
        context.holdings.set("session", STEP_BYTES)
        context.holdings.open()
        writing = asyncio.ensure_future(context.outbox.deliver(write, at_once))
        try:
            await first_of(
                read,
                asyncio.wait([writing]),
                asyncio.wait([context.ended]),
                self._watch(),
                self._keep_count(progress),
            )
            self.end()
            if error := context.ended.result():
                self._dialogue.close(error)
            context.outbox.close()
            self._forget()
            await while_moving(writing, progress, self.limits.stall_timeout)
            return error
        finally:
            writing.cancel()
            self.end()
            context.outbox.discard()
            self._forget()
            context.holdings.close()

    async def ready(self) -> None:
        """A door awaits this after each message, so that a caller cannot outrun the stages."""
        self._heard_from_at = self._context.now()
        await self._turns.caught_up()
        await self._hearing.wait()

    async def finish(self) -> None:
        """For a caller that will send no more: waits for all that its input leads to."""
        await self._turns.finish()
        await self.answered()
        await self._hearing.wait(most=0)
        await self._context.outbox.read()

    async def answered(self) -> None:
        await self._dialogue.answered()

    async def check_voice(self, settings: Settings) -> None:
        """A door awaits this before `update`, so that a wrong name fails there and not later."""
        if settings.reply and settings.reply.spoken:
            await self._context.stages.check_voice(settings.reply)

    def update(self, settings: Settings) -> None:
        context, old = self._context, self.settings
        context.stages.check(settings)
        context.settings = settings
        if settings == old:
            return
        context.holdings.set("settings", size_of(settings))
        self._turns.pause_again()
        before, after = (each.detection and each.detection.params for each in (old, settings))
        if before != after:
            self._turns.detect_again()

    def append(self, audio: Audio) -> None:
        """Mono PCM, which may end in the middle of a sample."""
        self._turns.append(audio)
        self._context.holdings.set("microphone", self._turns.held)
        if not self._turns.item_id:
            self._dialogue.prompt_if_idle(self._turns.position)

    def commit(self) -> None:
        self._turns.commit()
        self._context.holdings.set("microphone", self._turns.held)

    def clear(self) -> None:
        self._turns.clear()

    def add(self, item: Item, after: str | None = None) -> None:
        """At the end, after the item of that id, or at `items.START`."""
        self._context.stages.check_item(item)
        self._history.check(item, after)
        if item.id == self._turns.item_id:
            raise ApiError("'item.id' is that of the turn that is being spoken", "item.id")
        if not self._context.has_room(item):
            raise no_room()
        self._dialogue.add(item, after)

    def get(self, item_id: str) -> Item:
        return self._history.get(item_id, "retrieve").copy()

    def delete(self, item_id: str) -> None:
        self._dialogue.delete(self._history.get(item_id, "delete"))

    def truncate(self, item_id: str, ms: int) -> None:
        """The caller knows best what it played, so this may also put back words that we cut."""
        item = self._history.get(item_id, "truncate")
        if (timeline := self._context.playback.timelines.get(item)) is None:
            raise ApiError("'item_id' is not of an answer that was spoken", "item_id")
        if not 0 <= ms / 1000 <= timeline.seconds + _ROUNDING_SECONDS:
            message = f"'audio_end_ms' must be from 0 to {int(timeline.seconds * 1000)}, got"
            raise ApiError(f"{message} {ms!r:.80}", "audio_end_ms")
        self._dialogue.truncate(item, ms / 1000)

    def respond(
        self,
        reply: Reply | None = None,
        *,
        items: list[Item | str] | None = None,
        aside: bool = False,
        tag: Any = None,
    ) -> None:
        """`items`, or the ids of some, take the place of the history. `tag` comes back as it is."""
        if self.settings.reply is None:
            raise ApiError("a session that only transcribes gives no answers", "type")
        if reply is not None:
            self._context.stages.check(replace(self.settings, reply=reply))
        given = None if items is None else self._resolved(items)
        self._dialogue.respond(reply or self.settings.reply, given, aside, tag)
        new = (each for each in items or () if isinstance(each, Item))
        self._context.holdings.add("items", sum(each.memory for each in new))

    def cancel(self, answer_id: str = "") -> None:
        """With no id, the answer that writes to the conversation."""
        self._dialogue.cancel(answer_id)

    def interrupt(self) -> None:
        """As if the caller had spoken: ends the answer, and forgets what has not been played."""
        self._dialogue.interrupt("client_cancelled")

    def _resolved(self, given: list[Item | str]) -> list[Item]:
        get = self._history.get
        items = check_input(get(e, "retrieve", "input") if isinstance(e, str) else e for e in given)
        for item in items:
            self._context.stages.check_item(item)
        return items

    def _forget(self) -> None:
        """Its parts and its door refer to each other, so the sound would wait for the next GC."""
        self._dialogue.close()
        self._turns.clear()
        self._history.items.clear()
        self._count()

    def _count(self) -> None:
        holdings = self._context.holdings
        holdings.set("microphone", self._turns.held)
        holdings.set("items", sum(each.memory for each in self._dialogue.items))

    async def _keep_count(self, progress: Callable[[], int]) -> None:
        """Returns once the caller has left its events unread for too long."""
        context, limit = self._context, self.limits.stall_timeout
        seen, moved_at = progress(), context.now()
        while context.now() - moved_at <= limit:
            await asyncio.sleep(_COUNT_SECONDS)
            self._count()
            if context.outbox.is_empty or seen != (seen := progress()):
                moved_at = context.now()
        context.outbox.discard()
        self.end(ApiError.of(read_nothing(limit)))

    async def _watch(self) -> None:
        """Returns once the session has run out of time."""
        context, limits = self._context, self.limits
        over_at = context.now() + limits.session_timeout
        while True:
            active_at = max(self._heard_from_at, self._dialogue.answered_at, context.playback.until)
            idle_at = active_at + limits.session_idle_timeout
            if (left := min(over_at, idle_at) - context.now()) <= 0:
                break
            await asyncio.sleep(left)
        why = f"lasted {limits.session_timeout:g} s (limits.session_timeout)"
        if idle_at < over_at:
            why = f"was idle for {limits.session_idle_timeout:g} s (limits.session_idle_timeout)"
        self.end(ApiError(f"the session {why}", status=504, code="session_expired"))
