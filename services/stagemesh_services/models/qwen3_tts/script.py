"""A turn's text, tokenized as it arrives into the tokens that it would have if it came whole."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import AsyncIterator
from typing import Any

from stagemesh import Chunk, invalid
from stagemesh_services.kit import tokenize

# Up to the last place that no token crosses, whatever follows: before a space, or between a
# letter and a punctuation mark, for the scripts that have no spaces.
_SETTLED = re.compile(r".*(?:\S(?= )|[^\W\d_](?=[.,:;!?\u3001\u3002\uff01\uff0c\uff1f]))", re.S)
# Fewer than this cost less than a trip to a thread and back.
_FEW_CHARACTERS = 512
_CHARACTERS_A_TOKEN = 32
# The talker reads a token a frame, far ahead of what it says, and tells nobody where it is. So
# text leaves at about the pace of speech.
_FRAMES_A_TOKEN = 3.5


async def tokens_of(tokenizer: Any, text: str, most: int, param: str = "") -> list[int]:
    if len(text) > most * _CHARACTERS_A_TOKEN:
        raise _too_long(most, param)
    is_short = len(text) < _FEW_CHARACTERS
    ids = (
        tokenize(tokenizer, text)
        if is_short
        else await asyncio.to_thread(tokenize, tokenizer, text)
    )
    if len(ids) > most:
        raise _too_long(most, param)
    return ids


def spoken_length(text: str, tokens: int, frames: float) -> int:
    """How much of a text of that many tokens those frames have probably said."""
    return round(min(frames / _FRAMES_A_TOKEN / max(tokens, 1), 1) * len(text))


def _too_long(most: int, param: str) -> Exception:
    what = f"'{param}'" if param else "the text of one utterance"
    return invalid(f"{what} may have at most {most} tokens", param)


class Script:
    """`first` is the turn's first chunk, and `rest` are the request's inputs after it."""

    def __init__(self, tokenizer: Any, most: int, first: Chunk, rest: AsyncIterator[Chunk]) -> None:
        self.ids: list[int] = []
        self.is_whole = False
        self._tokenizer, self._most, self._first, self._rest = tokenizer, most, [first], rest
        self._text = self._unsettled = ""
        self._released = 0

    async def read(self, enough: float) -> None:
        """Until it has that many tokens, or all of them."""
        while len(self.ids) < enough and not self.is_whole:
            chunk = self._first.pop() if self._first else await anext(self._rest, None)
            if chunk and (chunk.audio or chunk.image or chunk.video or chunk.messages):
                raise invalid("this stage takes only text; a voice to clone goes in 'ref_audio'")
            searched = max(0, len(self._unsettled) - 1)
            if chunk:
                self._unsettled += chunk.text
            if len(self._text) + len(self._unsettled) > self._most * _CHARACTERS_A_TOKEN:
                raise _too_long(self._most, "")
            if chunk is None or chunk.segment_end:
                await self._settle(len(self._unsettled))
                self.is_whole = True
            # All at once costs less, for a reader that waits for all of it.
            elif enough < math.inf and (settled := _SETTLED.match(self._unsettled, searched)):
                await self._settle(settled.end())

    async def following(self) -> AsyncIterator[Chunk]:
        """The tokens that it does not have yet, as they come."""
        while not self.is_whole:
            known = len(self.ids)
            await self.read(known + 1)
            yield Chunk(token_ids=self.ids[known:])

    def release(self, frames: float) -> str:
        """The text that this many frames have spoken, less what was released before."""
        start = self._released
        self._released = max(start, spoken_length(self._text, len(self.ids), frames))
        return self._text[start : self._released]

    async def _settle(self, length: int) -> None:
        text, self._unsettled = self._unsettled[:length], self._unsettled[length:]
        # Space at the start would join the token that ends the prompt's header.
        spoken = text if self.ids else text.lstrip()
        ids = await tokens_of(self._tokenizer, spoken, self._most) if spoken else []
        self._text, self.ids = self._text + text, self.ids + ids
        if len(self.ids) > self._most:
            raise _too_long(self._most, "")
