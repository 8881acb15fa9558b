"""Who speaks when: the early start, the answers that are running, and what interrupts them."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import Any

from stagemesh.media import Audio
from stagemesh.wire.signal import Signal
from stagemesh_coordinator.live import events
from stagemesh_coordinator.live.answer import Answer
from stagemesh_coordinator.live.context import Context
from stagemesh_coordinator.live.hearing import Hearing
from stagemesh_coordinator.live.items import Item, no_room
from stagemesh_coordinator.live.settings import Reply
from stagemesh_coordinator.tasks.errors import ApiError

MAX_ASIDES = 4


@dataclass
class _EarlyStart:
    item: Item
    answer: Answer | None = None


class Dialogue:
    def __init__(self, context: Context, hearing: Hearing) -> None:
        self._context, self._hearing = context, hearing
        self._early: _EarlyStart | None = None
        self._answer: Answer | None = None
        self._asides: list[Answer] = []
        self._changed = Signal()
        # When a turn ended that has to wait for the running answer.
        self._unanswered: float | None = None
        # When the caller last committed a turn that has no answer yet.
        self._committed_at: float | None = None
        # When a turn or its answer last ended, and when any answer did.
        self._quiet_since = self._answered_at = context.now()

    @property
    def answered_at(self) -> float:
        """When an answer last ran."""
        return self._context.now() if self._running else self._answered_at

    @property
    def items(self) -> set[Item]:
        """Those of the history, of the turn that may have ended, and of every answer."""
        items, answers = set(self._context.history.items), self._running
        if early := self._early:
            items.add(early.item)
            answers += [early.answer] if early.answer else []
        return items.union(*(each.items for each in answers))

    async def answered(self) -> None:
        while self._running or self._unanswered is not None:
            await self._changed.wait()

    def close(self, error: ApiError | None = None) -> None:
        """Ends every answer: as failed if there is an error, or else as cancelled."""
        self._unanswered = None
        self.on_retraction()
        for answer in self._running:
            answer.cancel("" if error else "client_cancelled", error)
        self._changed.notify()

    def add(self, item: Item, after: str | None) -> None:
        self._context.insert(item, after)
        self._announce(item)
        self._start_early_again()

    def delete(self, item: Item) -> None:
        context = self._context
        self._cancel_writer_of(item)
        context.history.items.remove(item)
        self._hearing.stop(item)
        context.playback.forget(item, context.now())
        context.emit(events.Deleted(item.id))
        self._start_early_again()

    def truncate(self, item: Item, seconds: float) -> None:
        self._cancel_writer_of(item)
        before = item.text
        self._cut(item, seconds, asked=True)
        if item.text != before:
            self._start_early_again()

    def respond(self, reply: Reply, items: list[Item] | None, aside: bool, tag: Any) -> None:
        if aside and len(self._asides) >= MAX_ASIDES:
            raise ApiError(f"{MAX_ASIDES} answers outside the conversation are running", None, 429)
        if self._answer and not aside:
            message = f"the conversation already has an active response, {self._answer.id}"
            raise ApiError(message, code="conversation_already_has_active_response")
        if not (aside or self._context.has_room(Item("assistant"))):
            raise no_room()
        answer = Answer(self._context, self._hearing, reply, items=items, aside=aside)
        self._show(answer, tag, None if aside else self._committed_at)

    def cancel(self, answer_id: str) -> None:
        chosen = [a for a in self._running if a.id == answer_id or not (answer_id or a.aside)]
        if not chosen:
            message = "Cancellation failed: no such response is active"
            raise ApiError(message, code="response_cancel_not_active")
        if chosen[0].aside:
            chosen[0].cancel("client_cancelled")
        else:
            self._stop("client_cancelled")

    def interrupt(self, reason: str) -> None:
        self._unanswered = None
        if self._stop(reason):
            self._context.recorder.interruption()

    def prompt_if_idle(self, position: int) -> None:
        """While no turn is being spoken. `position` is how far the microphone has come, in ms."""
        context = self._context
        detection, reply = context.settings.detection, context.settings.reply
        if self._answer or not (detection and detection.idle_timeout_ms and reply):
            return
        quiet_ms = (context.now() - max(self._quiet_since, context.playback.until)) * 1000
        if quiet_ms < detection.idle_timeout_ms:
            return
        item, self._quiet_since = Item("user", [Audio()], words={0: ""}), context.now()
        if context.has_room(item):
            context.emit(events.TimedOut(item.id, max(position - round(quiet_ms), 0), position))
            self._commit(item)
            if detection.answers:
                self._show(Answer(context, self._hearing, reply), None, None)

    # What `Turns` reports.

    def on_speech(self, is_new: bool) -> None:
        self.on_retraction()
        if is_new and (detection := self._context.settings.detection) and detection.interrupts:
            self.interrupt("turn_detected")

    def on_pause(self, item: Item) -> None:
        if (detection := self._context.settings.detection) and detection.early_start:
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
        if not self._context.has_room(item):
            self.on_retraction()
            return self._context.emit(events.Problem(no_room()))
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
    def _running(self) -> list[Answer]:
        return [each for each in (self._answer, *self._asides) if each]

    @property
    def _answers_turns(self) -> bool:
        settings = self._context.settings
        return bool(settings.reply and settings.detection and settings.detection.answers)

    def _commit(self, item: Item) -> None:
        context = self._context
        context.insert(item)
        self._quiet_since = context.now()
        context.emit(events.Committed(item.id, context.history.before(item)))
        self._announce(item)

    def _announce(self, item: Item) -> None:
        after = self._context.history.before(item)
        self._context.emit(events.ItemAdded(item.copy(), after))
        self._context.emit(events.ItemDone(item.copy(), after))
        self._hearing.start(item)

    def _answer_to_turn(self, coming: Item | None = None) -> Answer:
        reply = self._context.settings.reply
        assert reply is not None
        return Answer(self._context, self._hearing, reply, coming=coming, only_if_asked=True)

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
        self._changed.notify()
        self._answered_at = self._context.now()
        if answer.aside:
            self._asides.remove(answer)
            return
        self._answer, self._quiet_since = None, self._context.now()
        # Not at once: whoever cancelled it has yet to cut the history.
        asyncio.get_running_loop().call_soon(self._go_on)

    def _go_on(self) -> None:
        if self._answer:  # Another has begun meanwhile, and its end will bring us back.
            return
        spoke_at, self._unanswered = self._unanswered, None
        if spoke_at is not None and self._answers_turns:
            self._show(self._answer_to_turn(), None, spoke_at)
        else:
            self._start_early_again()
        self._changed.notify()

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
        self._context.emit(events.Truncated(item.id, round(seconds * 1000), item.text, asked))

    def _cancel_writer_of(self, item: Item) -> None:
        if self._answer and self._answer.message is item:
            self._answer.cancel("client_cancelled")
