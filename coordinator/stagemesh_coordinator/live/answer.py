"""One answer: its request, and the items and events that come of it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from stagemesh.limits import MIB
from stagemesh_coordinator.live import events
from stagemesh_coordinator.live.context import Context
from stagemesh_coordinator.live.events import Status, Usage
from stagemesh_coordinator.live.hearing import Hearing
from stagemesh_coordinator.live.items import START, Item, new_id, seconds_of
from stagemesh_coordinator.live.playback import Timeline
from stagemesh_coordinator.live.prompting import Prompting
from stagemesh_coordinator.live.settings import Reply
from stagemesh_coordinator.live.stages import Said
from stagemesh_coordinator.tasks.errors import ApiError

MAX_ANSWER_MIB = 1


class Answer:
    """It starts at once, but changes nothing and tells nobody until it is shown.

    Until then its output is not read, so it waits in the mesh, and a cancel leaves no trace.
    """

    def __init__(
        self,
        context: Context,
        hearing: Hearing,
        items: list[Item],
        reply: Reply,
        *,
        aside: bool = False,
        only_if_asked: bool = False,
    ) -> None:
        self.id = new_id("resp")
        self.aside = aside
        self.message: Item | None = None
        self._context, self._reply = context, reply
        self._prompting = Prompting(context, items, reply)
        self._earlier = items
        self._timeline = Timeline()
        self._calls: list[Item] = []
        self._items: list[Item] = []
        self._characters = 0
        self._shown = asyncio.Event()
        self._on_end: Callable[[Answer], None] = lambda _: None
        # The clock at the end of speech and at the decision, and then at the words and the text.
        self._turn_times: tuple[float, float] | None = None
        self._heard_at = self._written_at = 0.0
        self._task = context.spawn(self._run(hearing, only_if_asked))

    def show(self, on_end: Callable[[Answer], None], tag: Any, spoke_at: float | None) -> None:
        self._on_end = on_end
        self._turn_times = None if spoke_at is None else (spoke_at, self._context.now())
        self._context.emit(events.AnswerStarted(self.id, self._reply, self.aside, tag))
        self._shown.set()

    def cancel(self, reason: str = "") -> None:
        self._task.cancel()
        if self._shown.is_set():
            self._end("cancelled", reason)

    async def _run(self, hearing: Hearing, only_if_asked: bool) -> None:
        try:
            if not self._context.stages.hears:
                await hearing.words(self._earlier)
            self._heard_at = self._context.now()
            outcome = await self._prompting.ask(self._receive, only_if_asked)
        except ApiError as error:
            await self._shown.wait()
            if not self.aside:
                self._prompting.blame()
            return self._end("failed", error=error)
        await self._shown.wait()
        self._timeline.is_whole = True
        if not self.aside:
            self._prompting.keep()
            self._prompting.make_room(outcome)
        if outcome.is_cut:
            self._end("incomplete", "max_output_tokens", outcome.usage)
        else:
            self._end("completed", "", outcome.usage)

    async def _receive(self, said: Said) -> None:
        await self._shown.wait()
        context = self._context
        await context.outbox.room()
        self._characters += len(said.text) + sum(each.size for each in said.calls)
        if self._characters > MAX_ANSWER_MIB * MIB:
            raise ApiError(f"the answer's text is over {MAX_ANSWER_MIB} MiB", status=429)
        # A call is a deed, so only an answer that has ended well makes it.
        self._calls += said.calls
        if said.text:
            message = self._open_message()
            self._timeline.text += said.text
            message.parts[0] = self._timeline.text
            context.emit(events.Text(self.id, message.id, said.text))
        seconds = seconds_of(said.audio) if said.audio else 0
        if said.audio and seconds:
            context.emit(events.Speech(self.id, self._open_message().id, said.audio))
            if times := self._turn_times:
                self._turn_times = None
                ends = (self._heard_at, self._written_at, context.now())
                context.recorder.first_sound((*times, *ends))
        if (seconds or said.audio_text) and not self.aside:
            context.playback.add(self._timeline, said.audio_text, seconds, context.now())

    def _open_message(self) -> Item:
        if self.message is None:
            self._written_at = self._context.now()
            self.message = Item("assistant", [""], spoken=self._reply.spoken)
            self._add(self.message)
            if not self.aside:
                self._prompting.keep()
                if self._reply.spoken:
                    self._context.playback.timelines[self.message] = self._timeline
        return self.message

    def _add(self, item: Item) -> None:
        """After what it answers, also if more has come since."""
        history, after = self._context.history, None
        item.status = "in_progress"
        if not self.aside:
            present = set(history.items)
            earlier = reversed([*self._earlier, *self._items])
            history.insert(item, next((each.id for each in earlier if each in present), START))
            after = history.before(item)
        self._items.append(item)
        empty = item.copy()
        empty.parts = []
        self._context.emit(events.ItemAdded(empty, after, self.id))

    def _close(self, item: Item, is_whole: bool) -> None:
        history = self._context.history
        item.status = "completed" if is_whole else "incomplete"
        after = history.before(item) if item in history.items else None
        self._context.emit(events.ItemDone(item.copy(), after, self.id))

    def _end(
        self,
        status: Status,
        reason: str = "",
        usage: Usage | None = None,
        error: ApiError | None = None,
    ) -> None:
        if self.message:
            self._close(self.message, status == "completed")
        for call in self._calls if status in ("completed", "incomplete") else ():
            self._add(call)
            self._close(call, True)
        items = [each.copy() for each in self._items]
        context = self._context
        context.emit(events.AnswerEnded(self.id, status, reason, items, usage or Usage(), error))
        context.recorder.answer(status)
        if status == "failed" and self.message and self.message.spoken and not self.aside:
            # What it sent will still be played, and nothing more will be.
            timeline = self._timeline
            self.message.parts[0] = timeline.text = timeline.text_at(timeline.seconds)
            timeline.is_whole = True
        self._on_end(self)
