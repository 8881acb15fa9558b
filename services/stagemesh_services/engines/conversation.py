"""Turns a request's chunks into one prompt for each turn, for any engine."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import torch

from stagemesh.chunk import Chunk
from stagemesh.errors import invalid
from stagemesh_services.engines.interface import EMBEDDED

Message = dict[str, Any]
_ANSWERED = ("user", "tool")


@dataclass
class Turn:
    messages: list[Message] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    embeds: list[torch.Tensor] = field(default_factory=list)
    characters: int = 0


async def read_turns(
    inputs: AsyncIterator[Chunk], context_length: int, longest_token: int
) -> AsyncIterator[Turn]:
    """Refuses a turn that is far too long at once, without collecting or tokenizing it."""
    turn = Turn()
    async for chunk in inputs:
        for name in ("audio", "image"):
            if getattr(chunk, name) is not None:
                raise invalid(f"this stage takes text, messages, token_ids or embeds; got {name}")
        messages = [_checked(message) for message in chunk.messages]
        turn.messages += messages
        turn.characters += len(chunk.text) + sum(len(message["content"]) for message in messages)
        if chunk.embeds is not None:
            # Any text or ids beside them describe the same prompt.
            turn.embeds.append(_checked_embeds(chunk.embeds, turn.embeds))
            turn.token_ids += [EMBEDDED] * len(chunk.embeds)
            if len(turn.token_ids) > context_length:
                size = f"{len(turn.token_ids)} tokens"
                raise invalid(f"the prompt has {size}, but the context holds {context_length}")
        elif chunk.text:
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


def _checked_embeds(embeds: Any, earlier: list[torch.Tensor]) -> torch.Tensor:
    embeds = torch.as_tensor(embeds)
    if embeds.dim() != 2 or not embeds.numel() or not embeds.is_floating_point():
        raise invalid(
            "embeds must be floats of shape [tokens, width], "
            f"got {embeds.dtype} of shape {list(embeds.shape)}"
        )
    _check_same_width(embeds, earlier[0] if earlier else None)
    # A copy, since the original may hold on to a transport's shared memory.
    embeds = embeds.to(torch.float32, copy=True)
    if not embeds.isfinite().all():
        raise invalid("embeds must be finite")
    return embeds


def _check_same_width(embeds: torch.Tensor, earlier: torch.Tensor | None) -> None:
    if earlier is not None and embeds.shape[1] != earlier.shape[1]:
        raise invalid(f"embeds are {embeds.shape[1]} wide, after ones of {earlier.shape[1]}")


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

    def __init__(self, tokenizer: Any, system: str | None, template_args: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._system = system
        self._template_args = template_args
        self._messages: list[Message] = []
        self._tokens: list[int] = []
        # The rows for the prompt's EMBEDDED positions.
        self.embeds: torch.Tensor | None = None
        # Whether the answer carries on from the prompt's text, or starts a message.
        self.continues_text = False

    def prompt(self, turn: Turn) -> list[int] | None:
        """Takes in a turn. None means that it has nothing to answer."""
        if turn.embeds:
            if turn.messages or turn.texts:
                raise invalid("a turn takes either embeds or text and messages, not both")
            _check_same_width(turn.embeds[0], self.embeds)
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

    def answered(self, message: Message, token_ids: list[int]) -> None:
        self._tokens += token_ids
        # The answer to raw token ids follows no message.
        if self._messages and self._messages[-1]["role"] in _ANSWERED:
            self._messages.append(message)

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
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _plain_text(messages: list[Message]) -> str:
    """One message a line, except that an answer carries on from what it answers."""
    return "".join(
        ("\n" if index and message["role"] != "assistant" else "") + message["content"]
        for index, message in enumerate(messages)
    )
