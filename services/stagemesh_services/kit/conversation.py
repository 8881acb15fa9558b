"""Makes one prompt of each turn and those before it, for any engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from stagemesh.errors import invalid
from stagemesh_services.engines.interface import EMBEDDED
from stagemesh_services.kit.turns import Message, Turn, check_same_width

_ANSWERED = ("user", "tool")


class Conversation:
    """The history of one request. `answer_end` closes an answer that embeds follow."""

    def __init__(
        self,
        tokenizer: Any,
        system: str | None,
        template_args: dict[str, Any],
        answer_end: str | None = None,
    ) -> None:
        self._end_id = tokenizer.convert_tokens_to_ids(answer_end) if answer_end else None
        self._tokenizer = tokenizer
        self._system = system
        self._template_args = template_args
        self._messages: list[Message] = []
        self._tokens: list[int] = []
        self._answers: dict[int, Message] = {}
        # Its turn, and where it starts among the tokens.
        self._last_answer = (-1, 0)
        # The rows for the prompt's EMBEDDED positions.
        self.embeds: torch.Tensor | None = None
        # Whether the answer carries on from the prompt's text, or starts a message.
        self.continues_text = False

    def prompt(self, turn: Turn) -> list[int] | None:
        """Takes in a turn. None means that it has nothing to answer."""
        if turn.embeds:
            if turn.messages or turn.texts:
                raise invalid("a turn takes either embeds or text and messages, not both")
            check_same_width(turn.embeds[0], self.embeds)
            if self._end_id is not None and self._tokens and self._tokens[-1] != self._end_id:
                self._tokens.append(self._end_id)
            parts = turn.embeds if self.embeds is None else [self.embeds, *turn.embeds]
            self.embeds = torch.cat([part.to(parts[0].device) for part in parts])
        if turn.token_ids and not turn.texts:
            if turn.messages:
                raise invalid("a turn takes either messages or token_ids, not both")
            self.continues_text = turn.token_ids[-1] != EMBEDDED
            self._tokens += turn.token_ids
            return self._tokens
        if self.embeds is not None and turn.texts and not turn.messages:
            raise invalid("text cannot follow embeds; send embeds, token_ids or new messages")
        if turn.messages:
            self._messages = list(turn.messages)
        if turn.texts:
            self._messages.append({"role": "user", "content": "".join(turn.texts)})
        elif not turn.messages or turn.messages[-1]["role"] not in _ANSWERED:
            return None
        self.continues_text = not self._tokenizer.chat_template
        self._tokens, self.embeds = self._encode(), None
        return self._tokens

    def answered(self, turn: int, message: Message, token_ids: list[int]) -> None:
        self._answers[turn] = message
        self._last_answer = (turn, len(self._tokens))
        # A stop string is among the ids, but is no part of the answer.
        if self._end_id is not None and len(self._text_of(token_ids)) > len(message["content"]):
            token_ids = self._ids_of(message["content"])
        self._tokens += token_ids
        # The answer to raw token ids follows no message.
        if self._messages and self._messages[-1]["role"] in _ANSWERED:
            self._messages.append(message)

    def keep_only(self, heard: Mapping[int, str]) -> None:
        """Cuts the answers of interrupted turns down to what their listener got."""
        for turn in heard.keys() & self._answers.keys():
            message = self._answers.pop(turn)
            message.clear()
            message.update(role="assistant", content=heard[turn])
            if turn == self._last_answer[0]:
                self._tokens = self._tokens[: self._last_answer[1]] + self._ids_of(heard[turn])

    def _ids_of(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _text_of(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(
            token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _encode(self) -> list[int]:
        messages = self._messages
        if self._system and not any(message["role"] == "system" for message in messages):
            messages = [{"role": "system", "content": self._system}, *messages]
        if self.continues_text:
            return self._tokenizer.encode(_plain_text(messages), verbose=False)
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **self._template_args
            )
        except Exception as error:  # a template may raise anything
            raise invalid(f"the model's chat template refused the messages: {error}") from error
        return self._ids_of(text)


def _plain_text(messages: list[Message]) -> str:
    """One message a line, except that an answer carries on from what it answers."""
    return "".join(
        ("\n" if index and message["role"] != "assistant" else "") + message["content"]
        for index, message in enumerate(messages)
    )
