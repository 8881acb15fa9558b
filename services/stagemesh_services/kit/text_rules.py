"""Structure, penalties, biases, logprobs and choices, for a model that samples its text itself."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from contextlib import aclosing
from typing import Any, ClassVar

import torch

from stagemesh import Chunk, Param
from stagemesh_services.engines.grammar import Grammars, Matcher
from stagemesh_services.engines.interface import Sampling
from stagemesh_services.engines.torch.logits import Scores, restrict, shift
from stagemesh_services.engines.torch.sampler import Draw
from stagemesh_services.kit.choices import merged
from stagemesh_services.kit.dialect import Dialect
from stagemesh_services.kit.sampling import TEXT_PARAMS, logprobs_entry, read_sampling
from stagemesh_services.kit.text import text_chunks
from stagemesh_services.kit.wishes import PARAMS, Wishes

_DEFAULTS = {"max_tokens": 1, "seed": None, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class TextRules:
    """What a `ChatModel` does for these `params`, around a sampler that is not an engine's."""

    params: ClassVar[dict[str, Param]] = TEXT_PARAMS | {
        name: PARAMS[name] for name in ("response_format", "regex", "choice", "n")
    }

    def __init__(self, tokenizer: Any, end_ids: Collection[int]) -> None:
        self._tokenizer, self._end_ids = tokenizer, frozenset(end_ids)
        self._size, self._dialect = len(tokenizer), Dialect(tokenizer)
        self._grammars = Grammars(lambda: tokenizer, end_ids)

    @classmethod
    def asked(cls, params: Mapping[str, Any]) -> list[str]:
        """The names of those that would change a result."""
        neutral = {name: (each.default, {"type": "text"}) for name, each in cls.params.items()}
        return [name for name in neutral if name in params and params[name] not in neutral[name]]

    async def answers(
        self, params: Mapping[str, Any], write: Callable[[AnswerRules], AsyncGenerator[Chunk, None]]
    ) -> AsyncGenerator[Chunk, None]:
        """A turn's chunks with their text. `write` gives one choice's ids, without an end token."""
        own = {name: params[name] for name in self.params}
        wishes = await asyncio.to_thread(Wishes, own, self._dialect, self._grammars.check)
        grammar = wishes.grammar("none")
        sampling = read_sampling(own, _DEFAULTS, self._size, self._end_ids, grammar, 0)

        async def choice(index: int) -> AsyncGenerator[Chunk, None]:
            matcher = await asyncio.to_thread(self._grammars.matcher, grammar) if grammar else None
            try:
                ids = write(AnswerRules(index, sampling, self._grammars, matcher))
                async with aclosing(text_chunks(self._tokenizer, ids, end_ids=0)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            finally:
                if matcher:
                    matcher.close()

        choices = list(map(choice, range(wishes.count)))
        async with aclosing(merged(choices) if choices[1:] else choices[0]) as chunks:
            async for chunk in chunks:
                yield chunk


class AnswerRules:
    """One choice's. If it `is_ordered`, a step must fill only the answer's next position."""

    def __init__(
        self, index: int, sampling: Sampling, grammars: Grammars, matcher: Matcher | None
    ) -> None:
        self.index, self.is_ordered = index, matcher is not None
        self._sampling, self._grammars, self._matcher = sampling, grammars, matcher
        self._scores: Scores | None = None

    def adjusted(self, logits: torch.Tensor, written: list[int]) -> torch.Tensor:
        """The logits to sample from, `[positions, vocabulary]`, given the answer's ids so far."""
        draw, count = Draw(self._sampling, written, 0, len(written)), self._sampling.logprobs
        offsets = draw.biases(), draw.penalties()
        if not (self._matcher or any(offsets) or count is not None):
            return logits
        logits = logits.to(torch.float32, copy=True).contiguous()
        if matcher := self._matcher:
            matcher.tokens, mask = written, torch.empty(1, self._grammars.words, dtype=torch.int32)
            self._grammars.fill([matcher], mask.numpy())
            if matcher.error:
                raise self._grammars.failure(matcher.grammar, matcher.error)
            restrict(logits, [0], mask)
        if count is not None:
            self._scores = Scores(logits, dict.fromkeys(range(len(logits)), count))
        for each in offsets:
            shift(logits, [each] * len(logits))
        return logits

    def logprobs(self, tokens: list[int]) -> list[dict[str, Any]]:
        """For `data["logprobs"]`, given a token for each row last adjusted. Empty if unasked."""
        scores, self._scores = self._scores, None
        by_row = scores.of(tokens) if scores else {}
        return [logprobs_entry(tokens[row], each) for row, each in by_row.items()]
