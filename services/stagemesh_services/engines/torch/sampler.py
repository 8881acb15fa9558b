"""Picks each sequence's next token. No pick depends on the rest of the batch."""

from __future__ import annotations

from array import array
from dataclasses import dataclass

import numpy as np
import torch

from stagemesh_services.engines.interface import Sampling
from stagemesh_services.engines.torch.logits import Offsets, shift

NOT_FINITE = -1
GREEDY_BELOW = 1e-5


class Seen:
    """The distinct ids of a sequence that only grows. Each token is read once."""

    def __init__(self) -> None:
        self._ids, self._read = array("q"), 0
        self._known: set[int] = set()

    def ids(self, tokens: list[int], width: int) -> array[int]:
        for token in tokens[self._read :]:
            # Some models read more ids than they can write, and an embedded position has none.
            if token not in self._known and 0 <= token < width:
                self._known.add(token)
                self._ids.append(token)
        self._read = len(tokens)
        return self._ids


@dataclass(slots=True)
class Draw:
    """What one pick needs: the settings, the sequence so far, and the request's seed."""

    sampling: Sampling
    tokens: list[int]
    request_seed: int
    # How many of `tokens`, at their end, are the answer.
    written: int = 0
    seen: Seen | None = None

    @property
    def seed(self) -> int:
        # Seeding each draw keeps no state that a retried step could disturb.
        return hash((self.request_seed, len(self.tokens)))

    def seen_ids(self, width: int) -> array[int]:
        return (self.seen or Seen()).ids(self.tokens, width)

    def biases(self) -> Offsets | None:
        if not (bias := self.sampling.logit_bias):
            return None
        return np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)

    def penalties(self) -> Offsets | None:
        presence, frequency = self.sampling.presence_penalty, self.sampling.frequency_penalty
        if not (self.written and (presence or frequency)):
            return None
        ids, counts = np.unique(self.tokens[-self.written :], return_counts=True)
        return ids, -presence - frequency * counts


@torch.inference_mode()
def sample(logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
    """One token for each row, or NOT_FINITE where the model overflowed. Overwrites `logits`."""
    logits = logits.contiguous()
    finite = logits.amax(dim=1).isfinite()
    shift(logits, [draw.biases() for draw in draws])
    for row, draw in zip(logits, draws, strict=True):
        if draw.sampling.repetition_penalty != 1:
            _penalise(row, draw.seen_ids(len(row)), draw.sampling.repetition_penalty)
    shift(logits, [draw.penalties() for draw in draws])
    for row, draw in zip(logits, draws, strict=True):
        if draw.sampling.temperature >= GREEDY_BELOW:
            generator = torch.Generator(row.device).manual_seed(draw.seed)
            # The largest weight over exponential noise is a fair draw. Unlike a walk along the
            # cumulative sum, it hardly ever moves when the logits are rounded differently.
            noise = torch.rand(row.shape, generator=generator, device=row.device).log_().neg_()
            torch.div(_weights(row, draw.sampling), noise, out=row)
    return torch.where(finite, logits.argmax(dim=1), NOT_FINITE)


def _penalise(logits: torch.Tensor, ids: array[int], penalty: float) -> None:
    seen = torch.tensor(ids, dtype=torch.long).to(logits.device, non_blocking=True)
    scores = logits[seen]
    logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)


def _weights(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Probabilities after temperature, with 0 for what top_k and then top_p leave out."""
    weights = (logits / sampling.temperature).softmax(dim=0)
    count = min(sampling.top_k or len(weights), len(weights))
    if count == len(weights):
        if sampling.top_p == 1:
            return weights
        total = weights.sum()
        if weights.is_cpu:
            # Sorting is slow here. Tokens this unlikely sum to less than top_p leaves out.
            count = max(1, int((weights >= (1 - sampling.top_p) / count).sum()))
        best, ids = weights.topk(count)
    else:
        best, ids = weights.topk(count)
        total = best.sum()
    best[1:] *= best.cumsum(dim=0)[:-1] < sampling.top_p * total
    return torch.zeros_like(weights).scatter_(0, ids, best)
