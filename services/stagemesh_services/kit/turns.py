"""Reads a request's chunks, turn by turn, for any engine."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from stagemesh.chunk import Chunk
from stagemesh.errors import invalid
from stagemesh_services.engines.interface import EMBEDDED

Message = dict[str, Any]
# What is kept for a plugin before the answer starts: names in `data`, and chunks.
_MAX_KEPT = 1024


@dataclass
class Turn:
    messages: list[Message] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    embeds: list[torch.Tensor] = field(default_factory=list)
    characters: int = 0
    number: int = 0


class TurnReader:
    """With `early`, a turn is answered from its first chunk that holds a prompt."""

    def __init__(
        self,
        inputs: AsyncIterator[Chunk],
        context_length: int,
        longest_token: int,
        keep_data: bool,
        early: bool,
    ) -> None:
        self._inputs = inputs
        self._context_length = context_length
        self._longest_token = longest_token
        self._data: dict[str, Any] | None = {} if keep_data else None
        self._early = early
        self._unfed: list[Chunk] = []
        self._ended = False
        self._unfinished = Turn()

    async def next_turn(self) -> Turn | None:
        if self._ended:
            return None
        # An interruption drops what was read of a turn, but for the context that it set.
        turn = self._unfinished = Turn(messages=self._unfinished.messages)
        async for chunk in self._inputs:
            turn.number = chunk.turn
            self._add(turn, chunk)
            self._keep(chunk)
            if chunk.segment_end or (self._early and (turn.token_ids or turn.characters)):
                break
        else:
            self._ended = True
        self._unfinished = Turn()
        return turn

    def take_data(self) -> dict[str, Any]:
        """The `data` of the chunks so far. No more is collected."""
        data, self._data = self._data, None
        return data or {}

    @asynccontextmanager
    async def feeding(self, feed: Callable[[Chunk], None]) -> AsyncIterator[None]:
        """With `early`, feeds the whole turn while the block runs, and then waits for its end."""
        chunks, self._unfed = self._unfed, []
        for chunk in chunks:
            feed(chunk)
        if not chunks or chunks[-1].segment_end:
            yield
            return
        rest = asyncio.create_task(self._feed_rest(feed))
        try:
            yield
            await rest
        finally:
            rest.cancel()

    async def _feed_rest(self, feed: Callable[[Chunk], None]) -> None:
        try:
            async for chunk in self._inputs:
                feed(chunk)
                if chunk.segment_end:
                    return
        except Exception:
            feed(Chunk(segment_end=True))  # or the answer would wait for ever
            raise
        self._ended = True
        feed(Chunk(segment_end=True))

    def _keep(self, chunk: Chunk) -> None:
        if self._data is not None:
            self._data |= chunk.data
        if self._early:
            self._unfed.append(chunk)
        if max(len(self._data or ()), len(self._unfed)) > _MAX_KEPT:
            raise invalid(f"over {_MAX_KEPT} chunks or names of data came before the prompt")

    def _add(self, turn: Turn, chunk: Chunk) -> None:
        """Refuses a turn that is far too long at once, without collecting or tokenizing it."""
        for name in ("audio", "image"):
            if getattr(chunk, name) is not None:
                raise invalid(f"this stage takes text, messages, token_ids or embeds; got {name}")
        messages = [_checked(message) for message in chunk.messages]
        turn.messages += messages
        turn.characters += len(chunk.text) + sum(len(message["content"]) for message in messages)
        context = self._context_length
        if chunk.embeds is not None:
            # Any text or ids beside them describe the same prompt.
            turn.embeds.append(_checked_embeds(chunk.embeds, turn.embeds))
            if (tokens := len(turn.token_ids) + len(chunk.embeds)) > context:
                raise invalid(f"the prompt has {tokens} tokens, but the context holds {context}")
            turn.token_ids += [EMBEDDED] * len(chunk.embeds)
        elif chunk.text:
            turn.texts.append(chunk.text)
        else:
            turn.token_ids += chunk.token_ids
        if max(turn.characters, len(turn.token_ids)) > context * self._longest_token:
            size = f"{turn.characters} characters"
            if len(turn.token_ids) > turn.characters:
                size = f"{len(turn.token_ids)} tokens"
            raise invalid(f"the prompt has {size}, but the context holds {context} tokens")


def _checked_embeds(embeds: Any, earlier: list[torch.Tensor]) -> torch.Tensor:
    embeds = torch.as_tensor(embeds)
    if embeds.dim() != 2 or not embeds.numel() or not embeds.is_floating_point():
        raise invalid(
            "embeds must be floats of shape [tokens, width], "
            f"got {embeds.dtype} of shape {list(embeds.shape)}"
        )
    check_same_width(embeds, earlier[0] if earlier else None)
    # A copy, since the original may hold on to a transport's shared memory.
    embeds = embeds.to(torch.float32, copy=True)
    if not embeds.isfinite().all():
        raise invalid("embeds must be finite")
    return embeds


def check_same_width(embeds: torch.Tensor, earlier: torch.Tensor | None) -> None:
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
