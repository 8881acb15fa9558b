"""Asks the model for an answer, with as much of the conversation as it can take."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from itertools import takewhile

from stagemesh_coordinator.live.context import Context
from stagemesh_coordinator.live.items import Item
from stagemesh_coordinator.live.messages import as_messages
from stagemesh_coordinator.live.settings import Reply
from stagemesh_coordinator.live.stages import Outcome, Said
from stagemesh_coordinator.mesh.voice_choice import VOICE_PARAMS
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.message import Message

# In every refusal of a prompt that is too long. Stages of other people's are told to use it too.
_TOO_LONG = "but the context "
# The statuses with which a stage may refuse, or fail on, something in a prompt.
_OF_THE_PROMPT = (400, 500)
# A voice that is missing or refused is no reason to drop what the caller said.
_OF_THE_VOICE = (*VOICE_PARAMS, "instructions", "language")
# The room that is kept for the next question and its answer, up to a quarter of the context.
_SPARE_TOKENS = 2048
# A chat template needs some message to answer.
_OPENING = "Hello."


class Prompting:
    """Items are left out on trial, and dropped only by `keep`, so a failure loses nothing."""

    def __init__(self, context: Context, items: list[Item], reply: Reply) -> None:
        self._context, self._reply = context, reply
        self._all = items
        self._left_out: set[Item] = set()
        self._has_asked = self._has_output = False

    @property
    def _items(self) -> list[Item]:
        return [each for each in self._all if not (each.dropped or each in self._left_out)]

    async def ask(
        self,
        receive: Callable[[Said], Awaitable[None]],
        take_text: Callable[[str], bool],
        only_if_asked: bool,
    ) -> Outcome:
        """With `only_if_asked`, a noise in which no words were heard gets no answer."""

        async def note(said: Said) -> None:
            self._has_output = True
            await receive(said)

        stages, instructions = self._context.stages, self._reply.instructions
        self._has_output = False
        while True:
            messages = as_messages(self._all, set(self._items), stages)
            roles = [each.role for each in messages if each.role != "system"]
            if only_if_asked and roles[-1:] not in (["user"], ["tool"]):
                return Outcome()
            messages[:0] = [Message("system", [instructions], {})] if instructions else []
            self._has_asked = True
            try:
                opening = [Message("user", [_OPENING], {})]
                return await stages.answer(messages or opening, self._reply, note, take_text)
            except ApiError as error:
                if self._has_output or not (culprits := self._culprits(error)):
                    raise
            self._left_out.update(culprits)

    def keep(self) -> None:
        """The answer went well, so the model has taken the prompt if it was asked."""
        if self._has_asked:
            for item in self._left_out:
                item.drop()
            for item in self._items:
                item.is_read, item.suspect = True, False

    def blame(self, error: ApiError) -> None:
        """The answer failed, perhaps because of something that no answer has read before."""
        if self._has_asked and not self._has_output and _may_be_of_the_prompt(error):
            items = [each for each in self._all if each.kind != "system"]
            question = takewhile(lambda each: each.kind in ("user", "result"), reversed(items))
            for item in (*question, *(each for each in items if each.has_media)):
                item.suspect = not item.is_read

    def make_room(self, outcome: Outcome) -> None:
        """Many turns go at once, since each drop makes the model read the rest again."""
        retention, context = self._context.settings.retention, outcome.context_tokens
        used = outcome.usage.input_tokens + outcome.usage.output_tokens
        if retention is not None and context and used > context - min(_SPARE_TOKENS, context // 4):
            for item in _oldest(self._items, retention * context / used):
                item.drop()

    def _culprits(self, error: ApiError) -> list[Item]:
        retention = self._context.settings.retention
        is_too_long = error.status == 400 and _TOO_LONG in error.message
        if not _may_be_of_the_prompt(error) or (is_too_long and retention is None):
            return []
        items = self._items
        suspects = [each for each in items if each.suspect]
        suspects = [each for each in suspects if each.has_media] or suspects
        if suspects and items[-1] not in suspects:
            return suspects
        return _oldest(items, retention or 0) if is_too_long else []


def _may_be_of_the_prompt(error: ApiError) -> bool:
    return error.status in _OF_THE_PROMPT and error.param not in _OF_THE_VOICE


def _oldest(items: list[Item], kept_share: float) -> list[Item]:
    """The whole turns to drop so that about that share is left: one at least, but not the last.

    System messages stay.
    """
    kept = [each for each in items if each.kind != "system"]
    # A turn may have several items of the user's, such as a picture and a question about it.
    starts = [at for at in range(1, len(kept)) if kept[at].kind == "user" != kept[at - 1].kind]
    starts = starts or [at for at in range(1, len(kept)) if kept[at].kind == "user"] or [0]
    return kept[: next((at for at in starts if at >= len(kept) * (1 - kept_share)), starts[-1])]
