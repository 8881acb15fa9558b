"""Asks the model for an answer, with as much of the conversation as it can take."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from itertools import takewhile

from stagemesh_coordinator.live.context import Context
from stagemesh_coordinator.live.items import Item, as_messages, oldest
from stagemesh_coordinator.live.settings import Reply
from stagemesh_coordinator.live.stages import Outcome, Said
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.message import Message

# In every refusal of a prompt that is too long. Stages of other people's are told to use it too.
_TOO_LONG = "but the context "
# The room that is kept for the next question and its answer, up to a quarter of the context.
_SPARE_TOKENS = 2048
# A chat template needs some message to answer.
_OPENING = "Hello."


class Prompting:
    """Items are left out on trial, and dropped only by `keep`, so a failure loses nothing."""

    def __init__(self, context: Context, items: list[Item], reply: Reply) -> None:
        self._context, self._reply = context, reply
        self._items = [each for each in items if not each.dropped]
        self._left_out: list[Item] = []
        self._has_output = False

    async def ask(self, receive: Callable[[Said], Awaitable[None]], only_if_asked: bool) -> Outcome:
        """With `only_if_asked`, a noise in which no words were heard gets no answer."""

        async def note(said: Said) -> None:
            self._has_output = True
            await receive(said)

        stages, instructions = self._context.stages, self._reply.instructions
        while True:
            messages = as_messages(self._items, stages.hears)
            if only_if_asked and not (messages and messages[-1].role in ("user", "tool")):
                return Outcome()
            messages[:0] = [Message("system", [instructions], {})] if instructions else []
            try:
                opening = [Message("user", [_OPENING], {})]
                return await stages.answer(messages or opening, self._reply, note)
            except ApiError as error:
                if self._has_output or not (culprits := self._culprits(error)):
                    raise
            self._left_out += culprits
            self._items = [each for each in self._items if each not in culprits]

    def keep(self) -> None:
        """The model took the prompt."""
        for item in self._left_out:
            item.drop()
        for item in self._items:
            item.suspect = False

    def blame(self) -> None:
        """The answer failed, perhaps because of something that no answer has read before."""
        for item in takewhile(lambda each: each.kind != "assistant", reversed(self._items)):
            item.suspect = item.kind != "system"

    def make_room(self, outcome: Outcome) -> None:
        """Many turns go at once, since each drop makes the model read the rest again."""
        retention, context = self._context.settings.retention, outcome.context_tokens
        used = outcome.usage.input_tokens + outcome.usage.output_tokens
        if retention is not None and context and used > context - min(_SPARE_TOKENS, context // 4):
            for item in oldest(self._items, retention * context / used):
                item.drop()

    def _culprits(self, error: ApiError) -> list[Item]:
        retention = self._context.settings.retention
        is_too_long = error.status == 400 and _TOO_LONG in error.message
        if error.status not in (400, 500) or (is_too_long and retention is None):
            return []
        suspects = [each for each in self._items if each.suspect]
        if suspects and not self._items[-1].suspect:
            return suspects
        return oldest(self._items, retention or 0) if is_too_long else []
