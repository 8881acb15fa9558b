"""What a stage asks of an autoregressive engine: token ids in, token ids out."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from stagemesh.errors import invalid

# In a prompt, stands for the next row of the `embeds` that come with it.
EMBEDDED = -1


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop_ids: frozenset[int] = frozenset()


class Token(NamedTuple):
    id: int
    finish_reason: str = ""  # "stop" or "length" on the last one


class Session(Protocol):
    """One request's stay in an engine. It answers one prompt at a time."""

    def generate(
        self, prompt: list[int], sampling: Sampling, embeds: torch.Tensor | None = None
    ) -> AsyncGenerator[Token, None]:
        """Continues `prompt`, reusing the work on whatever start it shares with the last one.

        Closing the generator stops the work, and not reading it pauses the work.
        """

    def close(self) -> None: ...


class Engine(Protocol):
    context_length: int
    vocab_size: int
    hidden_size: int

    def session(self) -> Session: ...

    def close(self) -> None: ...


def check_prompt(engine: Engine, prompt: list[int], embeds: torch.Tensor | None) -> None:
    if not prompt:
        raise invalid("the prompt has no tokens")
    if len(prompt) >= engine.context_length:
        raise invalid(
            f"the prompt has {len(prompt)} tokens, but the context holds {engine.context_length}, "
            "including at least one for the answer"
        )
    if embeds is not None:
        if embeds.shape[1] != engine.hidden_size:
            raise invalid(
                f"embeds are {embeds.shape[1]} wide, but the model's are {engine.hidden_size}"
            )
        if prompt.count(EMBEDDED) == len(embeds):
            prompt = [token for token in prompt if token != EMBEDDED] or [0]
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < engine.vocab_size:
            raise invalid(f"token id {token} is outside the vocabulary of {engine.vocab_size}")
