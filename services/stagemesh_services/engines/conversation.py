"""Turns a request's chunks into one prompt for each turn, for any engine."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from stagemesh.chunk import Chunk
from stagemesh.errors import invalid

Message = dict[str, Any]


@dataclass
class Turn:
    messages: list[Message] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    characters: int = 0


async def read_turns(
    inputs: AsyncIterator[Chunk], context_length: int, longest_token: int
) -> AsyncIterator[Turn]:
    """Refuses a turn that is far too long at once, without collecting or tokenizing it."""
    turn = Turn()
    async for chunk in inputs:
        for name in ("audio", "image", "embeds"):
            if getattr(chunk, name) is not None:
                raise invalid(f"this stage takes text, messages or token_ids, but got {name}")
        messages = [_checked(message) for message in chunk.messages]
        turn.messages += messages
        turn.characters += len(chunk.text) + sum(len(message["content"]) for message in messages)
        if chunk.text:
            turn.texts.append(chunk.text)
        else:
            turn.token_ids += chunk.token_ids
        if max(turn.characters, len(turn.token_ids)) > context_length * longest_token:
            size = f"{turn.characters} characters"
            if len(turn.token_ids) > turn.characters:
                size = f"{len(turn.token_ids)} tokens"
            raise invalid(f"the prompt has {size}, but the context holds {context_length} tokens")
        if chunk.segment_end:
            yield turn
            turn = Turn()
    yield turn


def _checked(message: Message) -> Message:
    """The message with its content as one string."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise invalid(f"a message needs a role, got {message!r:.80}")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""  # it only called tools
    if isinstance(content, list):
        content = "".join(map(_text_of, content))
    if not isinstance(content, str):
        raise invalid(f"a message's content must be text, got {content!r:.80}")
    return {**message, "content": content}


def _text_of(part: Any) -> str:
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        raise invalid(f"this stage takes only text in messages, but got {part!r:.80}")
    return part["text"]


class Conversation:
    """The history of one request."""

    def __init__(self, tokenizer: Any, system: str | None) -> None:
        self._tokenizer = tokenizer
        self._system = system
        self._messages: list[Message] = []
        self._tokens: list[int] = []
        # Whether the answer carries on from the prompt's text, or starts a message.
        self.continues_text = False

    def prompt(self, turn: Turn) -> list[int] | None:
        """Takes in a turn. None means that it has nothing to answer."""
        if turn.token_ids and not turn.texts:
            if turn.messages:
                raise invalid("a turn takes either messages or token_ids, not both")
            self.continues_text = True
            self._tokens += turn.token_ids
            return self._tokens
        if turn.messages:
            self._messages = list(turn.messages)
        if turn.texts:
            self._messages.append({"role": "user", "content": "".join(turn.texts)})
        elif not turn.messages or turn.messages[-1]["role"] != "user":
            return None
        self.continues_text = not self._tokenizer.chat_template
        self._tokens = self._encode()
        return self._tokens

    def answered(self, text: str, token_ids: list[int]) -> None:
        self._tokens += token_ids
        # The answer to raw token ids follows no message.
        if self._messages and self._messages[-1]["role"] == "user":
            self._messages.append({"role": "assistant", "content": text})

    def _encode(self) -> list[int]:
        messages = self._messages
        if self._system and not any(message["role"] == "system" for message in messages):
            messages = [{"role": "system", "content": self._system}, *messages]
        if self.continues_text:
            return self._tokenizer.encode(_plain_text(messages), verbose=False)
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template may raise anything
            raise invalid(f"the model's chat template refused the messages: {error}") from error
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _plain_text(messages: list[Message]) -> str:
    """One message a line, except that an answer carries on from what it answers."""
    return "".join(
        ("\n" if index and message["role"] != "assistant" else "") + message["content"]
        for index, message in enumerate(messages)
    )
