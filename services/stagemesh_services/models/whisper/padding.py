"""Lets a few positions of a window's padding stand for all of it.

The model expects 30 s. Cut short, it repeats itself and invents words, since it rests much of its
attention on the padding. So one position is kept from each stretch of it, and attention counts that
one as often as the stretch is long.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from stagemesh_services.models.whisper.alignment import SAMPLES_A_STATE

# States that are all kept: those just after the sound, and the window's last, which draw attention.
_AFTER, _LAST = 40, 4
_LONGEST_STRETCH = 11
# Kernels are compiled for each number of rows, so there are only a few numbers.
_ROUND = 32
# Its multiples spread evenly and never repeat, so that they fall in step with no position's wave.
_GOLDEN = (5**0.5 - 1) / 2


class Sample(NamedTuple):
    """The positions that are kept, and how many each stands for."""

    positions: Tensor
    counts: Tensor

    @property
    def bias(self) -> Tensor:
        """What to add to the scores of attention."""
        return self.counts.log()


def sample(length: int, states: int) -> Sample | None:
    """For `length` samples of sound. None if it would save too little to risk a second pass."""
    start, stop = length // SAMPLES_A_STATE + _AFTER, states - _LAST
    rows = start + (stop - start) // _LONGEST_STRETCH + _LAST
    rows += -rows % _ROUND
    if rows > states // 2:
        return None
    stretches = torch.linspace(start, stop, rows - start - _LAST + 1).round().long()
    edges = torch.cat([torch.arange(start), stretches[:-1], torch.arange(stop, states + 1)])
    counts = edges.diff()
    within = torch.arange(rows).flip(0) * _GOLDEN % 1
    return Sample(edges[:-1] + (within * counts).long(), counts)
