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
from stagemesh_coordinator.live.stages import Outcome, Said, copy_of
from stagemesh_coordinator.tasks.errors import ApiError

MAX_ANSWER_MIB = 1


class Answer:
    """It starts at once, but changes nothing and tells nobody until it is shown.

    Until then its output is not read, so it waits in the mesh, and a cancel leaves no trace.
    It reads the history and the turn that is `coming`, or else the given `items`.
    """

    def __init__(
        self,
        context: Context,
        hearing: Hearing,
        reply: Reply,
        *,
        coming: Item | None = None,
        items: list[Item] | None = None,
        aside: bool = False,
        only_if_asked: bool = False,
    ) -> None:
        self.id = new_id("resp")
        self.aside = aside
        self.message: Item | None = None
        self._context, self._hearing, self._reply = context, hearing, reply
        self._earlier = context.history.items + ([coming] if coming else [])
        self._read = self._earlier if items is None else items
        self._prompting = Prompting(context, self._read, reply)
        # Only the fate of the conversation's own prompt says which of its items have to go.
        self._may_drop = items is None and not aside
        self._timeline = Timeline()
        self._calls: list[Item] = []
        self._items: list[Item] = []
        self._characters = 0
        self._shown = asyncio.Event()
        self._on_end: Callable[[Answer], None] = lambda _: None
        # The clock at the end of speech and at the decision, and then at the words and the text.
        self._turn_times: tuple[float, float] | None = None
        self._heard_at = self._written_at = 0.0
        # None once it is over. A cancelled task's traceback and we would hold each other.
        self._task: asyncio.Task[None] | None = context.spawn(self._run(only_if_asked))

    @property
    def items(self) -> list[Item]:
        """All that it keeps alive, also what the history has lost since."""
        return [*self._earlier, *self._read, *self._items, *self._calls]

    def show(self, on_end: Callable[[Answer], None], tag: Any, spoke_at: float | None) -> None:
        self._on_end = on_end
        self._turn_times = None if spoke_at is None else (spoke_at, self._context.now())
        self._context.emit(events.AnswerStarted(self.id, self._reply, self.aside, tag))
        self._shown.set()

    def cancel(self, reason: str = "", error: ApiError | None = None) -> None:
        """With an `error`, it ends as failed."""
        if self._task:
            self._task.cancel()
        if self._shown.is_set():
            self._end("failed" if error else "cancelled", reason, error=error)
        self._task = None

    async def _run(self, only_if_asked: bool) -> None:
        try:
            outcome = await self._ask(only_if_asked)
        except ApiError as error:
            if self._may_drop and self._task:
                self._prompting.blame(error)
            return self._end("failed", error=copy_of(error))
        await self._shown.wait()
        if self._may_drop:
            self._prompting.keep()
            self._prompting.make_room(outcome)
        if outcome.is_cut or outcome.is_speech_cut:
            self._end("incomplete", "max_output_tokens", outcome.usage)
        else:
            self._end("completed", "", outcome.usage)
        if outcome.is_speech_cut:
            self._forget_unspoken()
        self._timeline.is_whole = True

    async def _ask(self, only_if_asked: bool) -> Outcome:
        """A failure before it is shown does not count: starting early must not cost an answer."""
        while True:
            try:
                if not self._context.stages.hears:
                    if self._hearing.has_failed(self._read):  # Another try would be seen.
                        await self._shown.wait()
                    await self._hearing.words(self._read)
                self._heard_at = self._context.now()
                return await self._prompting.ask(self._receive, self._take_text, only_if_asked)
            except ApiError:
                if self._shown.is_set() or self._task is None:
                    raise
            await self._shown.wait()

    async def _receive(self, said: Said) -> None:
        await self._shown.wait()
        context = self._context
        await context.outbox.room()
        self._count(len(said.text) + sum(each.size for each in said.calls))
        # A call is a deed, so only an answer that has ended well makes it.
        self._calls += said.calls
        if said.text:
            self._write(self._open_message(), said.text)
        seconds = seconds_of(said.audio) if said.audio else 0
        if said.audio and seconds:
            context.emit(events.Speech(self.id, self._open_message().id, said.audio))
            if times := self._turn_times:
                self._turn_times = None
                ends = (self._heard_at, self._written_at, context.now())
                context.recorder.first_sound((*times, *ends))
        if (seconds or said.audio_text) and not self.aside:
            context.playback.add(self._timeline, said.audio_text, seconds, context.now())

    def _take_text(self, text: str) -> bool:
        """Only once `_receive` has opened the message, and so the answer is shown."""
        if self.message is None or self._task is None or not self._context.outbox.has_room:
            return False
        self._count(len(text))
        self._write(self.message, text)
        return True

    def _count(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_ANSWER_MIB * MIB:
            raise ApiError(f"the answer's text is over {MAX_ANSWER_MIB} MiB", status=429)

    def _write(self, message: Item, text: str) -> None:
        self._timeline.text += text
        message.parts[0] = self._timeline.text
        self._context.emit(events.Text(self.id, message.id, text))

    def _open_message(self) -> Item:
        if self.message is None:
            self._written_at = self._context.now()
            self.message = Item("assistant", [""], spoken=self._reply.spoken)
            self._add(self.message)
            if self._may_drop:
                self._prompting.keep()
            if self._reply.spoken and not self.aside:
                self._context.playback.timelines[self.message] = self._timeline
        return self.message

    def _add(self, item: Item) -> None:
        """After what it answers, also if more has come since."""
        history, after = self._context.history, None
        item.status = "in_progress"
        if not self.aside:
            present = set(history.items)
            earlier = reversed([*self._earlier, *self._items])
            self._context.insert(item, next((e.id for e in earlier if e in present), START))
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
        if self._task is None:  # A cancel that meets a timeout comes back as that timeout.
            return
        self._task = None
        if self.message:
            self._close(self.message, status == "completed")
        for call in self._calls if status in ("completed", "incomplete") else ():
            self._add(call)
            self._close(call, True)
        items = [each.copy() for each in self._items]
        context = self._context
        context.emit(events.AnswerEnded(self.id, status, reason, items, usage or Usage(), error))
        context.recorder.answer(status)
        if status == "failed":
            self._forget_unspoken()
        self._on_end(self)

    def _forget_unspoken(self) -> None:
        """What it sent will still be played, and nothing more will be."""
        if self.message and self.message.spoken:
            timeline = self._timeline
            self.message.parts[0] = timeline.text = timeline.text_at(timeline.seconds)
            timeline.is_whole = True
