"""What a stage asks of an autoregressive engine: token ids in, token ids out."""

from __future__ import annotations

import math
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from stagemesh.chunk import Chunk
from stagemesh.errors import invalid
from stagemesh.plugin import PluginRequest

# In a prompt, stands for the next row of the `embeds` that come with it.
EMBEDDED = -1
WATCH_SECONDS = 0.2
# A bias that no temperature undoes. It is finite, so a grammar that leaves nothing else still wins.
BANNED = -1e4


@dataclass(frozen=True, slots=True)
class Sampling:
    """Logits go through plugins, the grammar, `logit_bias`, the penalties and the temperature."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop_ids: frozenset[int] = frozenset()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # How many of the likeliest tokens come with each token's `Logprobs`. None gives no `Logprobs`.
    logprobs: int | None = None
    # In llguidance's Lark. It ends in one of `stop_ids`.
    grammar: str = ""

    @property
    def adjusts(self) -> bool:
        """Whether it has a bias or a penalty."""
        offsets = self.logit_bias or self.presence_penalty or self.frequency_penalty
        return self.repetition_penalty != 1 or bool(offsets)


class Logprobs(NamedTuple):
    """Log probabilities after plugins and the grammar, and before all the rest of `Sampling`."""

    chosen: float
    # Ids with theirs, the likeliest first.
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, chosen: float, others: Iterable[tuple[int, float]], count: int) -> Logprobs:
        """Keeps the likeliest `count` of `others`, and no token that was ruled out."""
        possible = [each for each in others if math.isfinite(each[1])]
        return cls(chosen, sorted(possible, key=lambda each: (-each[1], each[0]))[:count])


class StepOutput(NamedTuple):
    """What the hooks gave when a sequence's positions from `start` to `end` ran."""

    start: int
    end: int
    data: dict[str, Any]
    hidden: torch.Tensor | None
    # A FrameMaker's codes for the step's token, [1, groups].
    frame: Any = None


class Token(NamedTuple):
    id: int | None  # None for the output of a step in the middle of a prompt
    finish_reason: str = ""  # "stop" or "length" on the last one
    output: StepOutput | None = None
    logprobs: Logprobs | None = None


class Origin(NamedTuple):
    """What a prefix cache must know of a prompt, beside its ids."""

    # For each row of `embeds`, what it was made from. Without them, the rows themselves are read.
    keys: Sequence[bytes] = ()
    # Where a plugin puts each of the first tokens, on every axis.
    positions: Sequence[Sequence[int]] = ()


class Session(Protocol):
    """One request's stay in an engine. It answers one prompt at a time."""

    def generate(
        self,
        prompt: list[int],
        sampling: Sampling,
        embeds: torch.Tensor | None = None,
        origin: Origin | None = None,
    ) -> AsyncGenerator[Token, None]:
        """Continues `prompt`, reusing the work on whatever start it shares with the last one.

        Closing the generator stops the work, and not reading it pauses the work if the engine
        can. Rows of `embeds` that an earlier prompt had must be the same.
        """

    def feed(self, chunk: Chunk) -> None:
        """Hands a chunk to the plugin's `on_input`."""

    def close(self) -> None: ...


class Engine(Protocol):
    context_length: int
    vocab_size: int
    # How many ids it can write. Some models read more.
    output_size: int
    hidden_size: int

    def session(self, request: PluginRequest | None = None) -> Session: ...

    async def watch(self) -> None:
        """Raises when the engine has died."""

    def close(self) -> None: ...


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens are the same from the start."""
    limit = min(len(first), len(second))
    return next((at for at in range(limit) if first[at] != second[at]), limit)


def check_prompt(engine: Engine, prompt: list[int], embeds: torch.Tensor | None) -> None:
    if not prompt:
        raise invalid("the prompt has no tokens", "messages")
    if len(prompt) >= engine.context_length:
        raise invalid(
            f"the prompt has {len(prompt)} tokens, but the context holds {engine.context_length}, "
            "including at least one for the answer",
            "messages",
        )
    if embeds is not None:
        if embeds.shape[1] != engine.hidden_size:
            raise invalid(
                f"embeds are {embeds.shape[1]} wide, but the model's are {engine.hidden_size}",
                "embeds",
            )
        if prompt.count(EMBEDDED) == len(embeds):
            prompt = [token for token in prompt if token != EMBEDDED] or [0]
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < engine.vocab_size:
            message = f"token id {token} is outside the vocabulary of {engine.vocab_size}"
            raise invalid(message, "token_ids")
