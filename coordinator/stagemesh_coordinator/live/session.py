"""A live session: what a caller may do, and what follows when it speaks.

It knows no protocol. A door calls these methods, which raise ApiError and then have changed
nothing, and writes out the events.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from stagemesh.media import Audio
from stagemesh.pipeline.spec import Limits
from stagemesh.wire.signal import Signal
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.live import events
from stagemesh_coordinator.live.answer import Answer
from stagemesh_coordinator.live.context import Context
from stagemesh_coordinator.live.events import Event
from stagemesh_coordinator.live.hearing import Hearing
from stagemesh_coordinator.live.items import History, Item, new_id
from stagemesh_coordinator.live.recording import LiveRecorder
from stagemesh_coordinator.live.settings import Reply, Settings
from stagemesh_coordinator.live.stages import Stages
from stagemesh_coordinator.live.turns import Turns
from stagemesh_coordinator.tasks.errors import ApiError

MAX_ASIDES = 4
# How far past an answer's end a caller may cut it, since its own count of the sound is rounded.
_ROUNDING_SECONDS = 0.1
_LAST_WORDS_SECONDS = 2


@dataclass
class _EarlyStart:
    item: Item
    answer: Answer | None = None


class Session:
    def __init__(
        self, model: str, stages: Stages, settings: Settings, limits: Limits, recorder: LiveRecorder
    ) -> None:
        self.id = new_id("sess")
        self.model = model
        self.limits = limits
        self._context = context = Context(stages, settings, recorder)
        self._history, self.emit, self.end = context.history, context.emit, context.end
        self._turns = Turns(context, self)
        self._hearing = Hearing(context)
        self._early: _EarlyStart | None = None
        self._answer: Answer | None = None
        self._asides: list[Answer] = []
        self._answer_ended = Signal()
        # When a turn ended that has to wait for the running answer.
        self._unanswered: float | None = None
        # When the caller last committed a turn that has no answer yet.
        self._committed_at: float | None = None
        self._heard_from_at = self._quiet_since = context.now()

    @property
    def settings(self) -> Settings:
        return self._context.settings

    async def serve(
        self, read: Awaitable[None], write: Callable[[Event], Awaitable[None]]
    ) -> ApiError | None:
        """Runs a door's two halves. The result is why the session ended, unless `read` returned."""
        context = self._context
        writing = asyncio.ensure_future(context.outbox.deliver(write))
        try:
            await first_of(
                read, asyncio.wait([writing]), asyncio.wait([context.ended]), self._watch()
            )
            self.end()
            await first_of(writing, timeout=_LAST_WORDS_SECONDS)
            return context.ended.result()
        finally:
            writing.cancel()
            self.end()
            self._answer_ended.notify()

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
        while (
            self._answer or self._asides or self._unanswered is not None
        ) and not self._context.ended.done():
            await self._answer_ended.wait()

    def update(self, settings: Settings) -> None:
        context, old = self._context, self.settings
        context.stages.check(settings)
        context.settings = settings
        if settings == old:
            return
        self._turns.pause_again()
        before, after = (each.detection and each.detection.params for each in (old, settings))
        if before != after:
            self._turns.detect_again()

    def append(self, audio: Audio) -> None:
        """Mono PCM, which may end in the middle of a sample."""
        self._turns.append(audio)
        self._prompt_if_idle()

    def commit(self) -> None:
        self._turns.commit()

    def clear(self) -> None:
        self._turns.clear()

    def add(self, item: Item, after: str | None = None) -> None:
        """At the end, after the item of that id, or at `items.START`."""
        self._context.stages.check_item(item)
        self._history.check(item, after, may_drop=self.settings.retention is not None)
        if item.id == self._turns.item_id:
            raise ApiError("'item.id' is that of the turn that is being spoken", "item.id")
        self._history.insert(item, after)
        self._announce(item)
        self._start_early_again()

    def get(self, item_id: str) -> Item:
        return self._history.get(item_id, "retrieve").copy()

    def delete(self, item_id: str) -> None:
        item = self._history.get(item_id, "delete")
        self._cancel_writer_of(item)
        self._history.items.remove(item)
        self._hearing.stop(item)
        self._context.playback.forget(item, self._context.now())
        self.emit(events.Deleted(item_id))
        self._start_early_again()

    def truncate(self, item_id: str, ms: int) -> None:
        """The caller knows best what it played, so this may also put back words that we cut."""
        item, playback = self._history.get(item_id, "truncate"), self._context.playback
        if (timeline := playback.timelines.get(item)) is None:
            raise ApiError("'item_id' is not of an answer that was spoken", "item_id")
        if not 0 <= ms / 1000 <= timeline.seconds + _ROUNDING_SECONDS:
            message = f"'audio_end_ms' must be from 0 to {int(timeline.seconds * 1000)}, got"
            raise ApiError(f"{message} {ms!r:.80}", "audio_end_ms")
        self._cancel_writer_of(item)
        before = item.text
        self._cut(item, ms / 1000, asked=True)
        if item.text != before:
            self._start_early_again()

    def respond(
        self,
        reply: Reply | None = None,
        *,
        items: list[Item | str] | None = None,
        aside: bool = False,
        tag: Any = None,
    ) -> None:
        """`items`, or the ids of some, take the place of the history. `tag` comes back as it is."""
        context = self._context
        if self.settings.reply is None:
            raise ApiError("a session that only transcribes gives no answers", "type")
        if reply is not None:
            context.stages.check(replace(self.settings, reply=reply))
        if aside and len(self._asides) >= MAX_ASIDES:
            raise ApiError(f"{MAX_ASIDES} answers outside the conversation are running", None, 429)
        if self._answer and not aside:
            message = f"the conversation already has an active response, {self._answer.id}"
            raise ApiError(message, code="conversation_already_has_active_response")
        given = list(self._history.items) if items is None else self._resolved(items)
        answer = Answer(context, self._hearing, given, reply or self.settings.reply, aside=aside)
        self._show(answer, tag, None if aside else self._committed_at)

    def cancel(self, answer_id: str = "") -> None:
        """With no id, the answer that writes to the conversation."""
        running = [each for each in (self._answer, *self._asides) if each]
        chosen = [a for a in running if a.id == answer_id or not (answer_id or a.aside)]
        if not chosen:
            message = "Cancellation failed: no such response is active"
            raise ApiError(message, code="response_cancel_not_active")
        if chosen[0].aside:
            chosen[0].cancel("client_cancelled")
        else:
            self._stop("client_cancelled")

    def interrupt(self) -> None:
        """As if the caller had spoken: ends the answer, and forgets what has not been played."""
        self._unanswered = None
        if self._stop("client_cancelled"):
            self._context.recorder.interruption()

    # What `Turns` reports.

    def on_speech(self, is_new: bool) -> None:
        self.on_retraction()
        if is_new and (detection := self.settings.detection) and detection.interrupts:
            self._unanswered = None
            if self._stop("turn_detected"):
                self._context.recorder.interruption()

    def on_pause(self, item: Item) -> None:
        if (detection := self.settings.detection) and detection.early_start:
            self._early = _EarlyStart(item)
            self._hearing.start(item, is_early=True)
            self._start_early_again()

    def on_retraction(self) -> None:
        if early := self._early:
            self._early = None
            if early.answer:
                early.answer.cancel()
            self._hearing.stop(early.item)
            self._context.recorder.early_start(is_used=False)

    def on_turn(self, item: Item, spoke_at: float, is_detected: bool) -> None:
        early, self._early = self._early, None
        if early:
            self._context.recorder.early_start(is_used=True)
        self._commit(item)
        if not (is_detected and self._answers_turns):
            self._committed_at = spoke_at
        elif self._answer:
            self._unanswered = spoke_at
        else:
            self._show((early and early.answer) or self._answer_to_turn(), None, spoke_at)

    @property
    def _answers_turns(self) -> bool:
        settings = self.settings
        return bool(settings.reply and settings.detection and settings.detection.answers)

    def _commit(self, item: Item) -> None:
        self._history.insert(item)
        self._quiet_since = self._context.now()
        self.emit(events.Committed(item.id, self._history.before(item)))
        self._announce(item)

    def _announce(self, item: Item) -> None:
        after = self._history.before(item)
        self.emit(events.ItemAdded(item.copy(), after))
        self.emit(events.ItemDone(item.copy(), after))
        self._hearing.start(item)

    def _resolved(self, given: list[Item | str]) -> list[Item]:
        items = History()
        for each in given:
            item = self._history.get(each, "retrieve", "input") if isinstance(each, str) else each
            self._context.stages.check_item(item)
            items.check(item, None, may_drop=False)
            items.insert(item)
        return items.items

    def _answer_to_turn(self, *more: Item) -> Answer:
        items, reply = [*self._history.items, *more], self.settings.reply
        assert reply is not None
        return Answer(self._context, self._hearing, items, reply, only_if_asked=True)

    def _start_early_again(self) -> None:
        """After any change to what an early answer has read."""
        if (early := self._early) is None:
            return
        if early.answer:
            early.answer.cancel()
        may_answer = self._answers_turns and not self._answer
        early.answer = self._answer_to_turn(early.item) if may_answer else None

    def _show(self, answer: Answer, tag: Any, spoke_at: float | None) -> None:
        if answer.aside:
            self._asides.append(answer)
        else:
            self._answer, self._committed_at, self._unanswered = answer, None, None
            self._start_early_again()
        answer.show(self._on_answer_end, tag, spoke_at)

    def _on_answer_end(self, answer: Answer) -> None:
        self._answer_ended.notify()
        self._heard_from_at = self._context.now()
        if answer.aside:
            self._asides.remove(answer)
            return
        self._answer, self._quiet_since = None, self._context.now()
        # Not at once: whoever cancelled it has yet to cut the history.
        asyncio.get_running_loop().call_soon(self._go_on)

    def _go_on(self) -> None:
        if self._unanswered is not None and self._answers_turns and not self._answer:
            self._show(self._answer_to_turn(), None, self._unanswered)
        else:
            self._unanswered = None
            self._start_early_again()
        self._answer_ended.notify()

    def _stop(self, reason: str) -> bool:
        """Says whether an answer was being made or played."""
        answer = self._answer
        if answer:
            answer.cancel(reason)
        unheard = self._context.playback.unheard(self._context.now())
        for item, seconds in unheard:
            self._cut(item, seconds, asked=False)
        if unheard:
            self._start_early_again()
        return bool(answer or unheard)

    def _cut(self, item: Item, seconds: float, asked: bool) -> None:
        item.parts[0] = self._context.playback.cut(item, seconds, self._context.now())
        self.emit(events.Truncated(item.id, round(seconds * 1000), item.text, asked))

    def _cancel_writer_of(self, item: Item) -> None:
        if self._answer and self._answer.message is item:
            self._answer.cancel("client_cancelled")

    def _prompt_if_idle(self) -> None:
        context, detection, turns = self._context, self.settings.detection, self._turns
        if not (detection and detection.idle_timeout_ms and self.settings.reply):
            return
        quiet_ms = (context.now() - max(self._quiet_since, context.playback.until)) * 1000
        if quiet_ms >= detection.idle_timeout_ms and not (self._answer or turns.item_id):
            item, end = Item("user", [Audio()], words={0: ""}), turns.position
            self.emit(events.TimedOut(item.id, max(end - round(quiet_ms), 0), end))
            self._commit(item)
            if detection.answers:
                self.respond()

    async def _watch(self) -> None:
        """Returns once the session has run out of time."""
        now, limits = self._context.now, self.limits
        over_at = now() + limits.session_timeout
        while True:
            if self._answer or self._asides:
                self._heard_from_at = now()
            idle_at = max(self._heard_from_at, self._context.playback.until)
            idle_at += limits.session_idle_timeout
            if (left := min(over_at, idle_at) - now()) <= 0:
                break
            await asyncio.sleep(left)
        why = f"lasted {limits.session_timeout:g} s (limits.session_timeout)"
        if idle_at < over_at:
            why = f"was idle for {limits.session_idle_timeout:g} s (limits.session_idle_timeout)"
        self.end(ApiError(f"the session {why}", status=504, code="session_expired"))
