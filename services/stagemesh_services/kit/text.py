"""Turns tokens into text as they come, for any engine."""

from __future__ import annotations

import math
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import aclosing
from functools import lru_cache, partial
from typing import Any

from tokenizers.decoders import ByteLevel
from transformers import PreTrainedTokenizerFast

from stagemesh import Chunk, invalid
from stagemesh_services.kit.logprobs import Logprobs

_BROKEN = "\ufffd"  # what a decoder writes for part of a character
_LONGEST_PART = 3  # bytes, and so tokens
_LONGEST_WINDOW = 16
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 256


async def text_chunks(
    tokenizer: Any,
    chunks: AsyncGenerator[Chunk, None],
    *,
    stop: Sequence[str] = (),
    parser: Callable[[Chunk], None] | None = None,
    before: Sequence[int] = (),
    end_ids: int = 1,
    shown: Collection[int] = (),
) -> AsyncGenerator[Chunk, None]:
    """One answer's chunks of ids, each given its text. It ends at the first `stop` string.

    `parser` may change each chunk, and sees special tokens too. Without one, only those in `shown`
    have text. `before` are the ids that the text carries on from. An answer that finishes with
    "stop" ends in `end_ids` ids that have no text.
    """
    visible = None if parser else frozenset(shown)
    decode, pieces = partial(_decode, tokenizer, visible), _known_pieces(tokenizer, visible)
    detokenizer, logprobs, written, sent = None, Logprobs(tokenizer), 0, 0
    async with aclosing(chunks):
        stop_strings = StopStrings(stop)
        async for chunk in chunks:
            ids, reason = chunk.token_ids, chunk.finish_reason
            # Not sooner: only now has an engine checked the prompt's ids.
            detokenizer = detokenizer or Detokenizer(decode, list(before), pieces)
            entries, text = chunk.data.pop("logprobs", ()), ""
            for at, token in enumerate(ids[: len(ids) - end_ids] if reason == "stop" else ids):
                if entries and decode([token, token]):
                    logprobs.add(entries[at], written + len(text))
                text += detokenizer.push(token)
            text += detokenizer.flush() if reason else ""
            chunk.text = stop_strings.push(text, last=bool(reason)) if stop else text
            written, sent = written + len(text), sent + len(chunk.text)
            if due := logprobs.take(math.inf if reason and not stop_strings.found else sent):
                chunk.data["logprobs"] = due
            if stop_strings.found:
                chunk.finish_reason, chunk.segment_end = "stop", True
                await chunks.aclose()  # now, since the reader may be slow to take this one
            if parser:
                parser(chunk)
            yield chunk


def _decode(tokenizer: Any, shown: Collection[int] | None, ids: list[int]) -> str:
    """Of the special tokens, only those in `shown` have text, or all if it is None."""
    if _is_plain(tokenizer):
        decode = tokenizer.backend_tokenizer.decode
    else:
        decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    if shown is None or not any(token in shown for token in ids):
        return decode(ids, skip_special_tokens=shown is not None)
    kept = [t for t in ids if t in shown or decode([t, t], skip_special_tokens=True)]
    return decode(kept, skip_special_tokens=False)


@lru_cache(32)
def _is_plain(tokenizer: Any) -> bool:
    """Whether its `decode` adds nothing to its backend's, which takes a fraction of the time."""
    kind, names = type(tokenizer), ("decode", "_decode")
    return all(getattr(kind, n, None) is getattr(PreTrainedTokenizerFast, n) for n in names)


@lru_cache(32)
def _known_pieces(tokenizer: Any, shown: frozenset[int] | None) -> dict[int, str] | None:
    """A place for the text of each token, if no token's text depends on its neighbours."""
    decoder = tokenizer.backend_tokenizer.decoder if _is_plain(tokenizer) else None
    return {} if isinstance(decoder, ByteLevel) else None


class Detokenizer:
    """Decodes a short window of tokens each time, and holds back half a character.

    The window starts with tokens whose text is already out, since a token's spacing can depend
    on the one before. `before` is the first such context. With `pieces`, a token of whole
    characters needs no context, and its text is kept there.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        before: list[int],
        pieces: dict[int, str] | None = None,
    ) -> None:
        self._decode, self._pieces = decode, pieces
        self._sent = self._held = 0
        self._restart([] if _BROKEN in decode(before) else before)

    def push(self, token: int) -> str:
        if self._pieces is not None and not self._held:
            if (piece := self._pieces.get(token)) is None:
                piece = self._pieces[token] = self._decode([token])
            if _BROKEN not in piece:
                return piece
        # A special token has no text and is no context. Twice, as a lone space may be trimmed.
        if not self._decode([token, token]):
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        self._held = held = len(text) - len(text.rstrip(_BROKEN))
        overlong = len(self._window) > _LONGEST_WINDOW
        if overlong:
            held = min(held, _LONGEST_PART)
        new = text[self._sent : len(text) - held]
        self._sent += len(new)
        if not held:
            self._restart(self._window[self._context :][-_LONGEST_PART - 1 :])
        elif overlong:
            self._restart(self._window[-_LONGEST_PART - 1 :])
            self._sent = max(0, self._sent - held)
        return new

    def flush(self) -> str:
        return self._decode(self._window)[self._sent :]

    def _restart(self, context: list[int]) -> None:
        self._window = list(context)
        self._context = len(context)
        self._sent = len(self._decode(context))


class StopStrings:
    """Passes text up to the first stop string, holding back whatever may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        if len(stops) > _MAX_STOPS:
            cause = f"parameter 'stop' takes at most {_MAX_STOPS} strings, got {len(stops)}"
            raise invalid(cause, "stop")
        for stop in stops:
            if not isinstance(stop, str) or not 0 < len(stop) <= _MAX_STOP_LENGTH:
                raise invalid(
                    f"parameter 'stop' takes strings of 1 to {_MAX_STOP_LENGTH} characters, "
                    f"got {stop!r:.80}",
                    "stop",
                )
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, text: str, last: bool) -> str:
        text = self._held + text
        if starts := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        safe = len(text) if last else self._first_possible_start(text)
        self._held = text[safe:]
        return text[:safe]

    def _first_possible_start(self, text: str) -> int:
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
