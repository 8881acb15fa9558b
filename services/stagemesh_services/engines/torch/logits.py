"""What is done to a step's logits on any device, without a wait: masks, offsets and logprobs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from stagemesh_services.engines.interface import Logprobs
from stagemesh_services.engines.torch.attention import upload

# Some ids, each once, and a number for each.
Offsets = tuple[np.ndarray, np.ndarray]

# What each value of a mask's byte adds to its eight logits.
_BY_BYTE = torch.where(torch.arange(256)[:, None] >> torch.arange(8) & 1 == 1, 0.0, -torch.inf)


def restrict(logits: torch.Tensor, rows: list[int], masks: torch.Tensor) -> None:
    """Leaves each of `rows` only the tokens of its mask, and none that lie beyond the mask."""
    table, width = upload(_BY_BYTE, logits.device), min(logits.shape[1], 32 * masks.shape[1])
    for row, mask in zip(rows, upload(masks, logits.device).view(torch.uint8), strict=True):
        logits[row, :width] += table.index_select(0, mask.int()).view(-1)[:width]
        logits[row, width:] = -torch.inf


def shift(logits: torch.Tensor, offsets: Sequence[Offsets | None]) -> None:
    """Adds each row's offsets, if it has any."""
    if given := [(row, each) for row, each in enumerate(offsets) if each]:
        places = np.concatenate([row * logits.shape[1] + ids for row, (ids, _) in given])
        amounts = np.concatenate([each for _, (_, each) in given], dtype=np.float32)
        at, added = (upload(torch.from_numpy(each), logits.device) for each in (places, amounts))
        logits.view(-1).index_add_(0, at, added)


class Scores:
    """The log probabilities of some rows, taken before the sampler overwrites the logits."""

    def __init__(self, logits: torch.Tensor, counts: dict[int, int]) -> None:
        """`counts` says, by row, how many of the likeliest tokens are wanted."""
        self._counts = counts
        self._rows = upload(torch.tensor(list(counts)), logits.device)
        self._all = logits.index_select(0, self._rows).log_softmax(dim=1)
        self._top = self._all.topk(min(max(counts.values()), logits.shape[1]))

    def of(self, tokens: list[int]) -> dict[int, Logprobs]:
        """By row, given the token of every row of the step."""
        return self.read(*self.picked(upload(torch.tensor(tokens), self._all.device)))

    def picked(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The first half of `of`, which does not wait."""
        own = self._all.gather(1, tokens.index_select(0, self._rows).clamp(min=0)[:, None])
        return torch.cat([own, self._top.values], dim=1), self._top.indices

    def read(self, values: torch.Tensor, ids: torch.Tensor) -> dict[int, Logprobs]:
        rows = zip(self._counts.items(), values.tolist(), ids.tolist(), strict=True)
        return {
            row: Logprobs.of(logprob, zip(best, top, strict=True), count)
            for (row, count), (logprob, *top), best in rows
        }
