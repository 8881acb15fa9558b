"""Picks the next tokens of a whole batch at once, with no wait for the GPU."""

from __future__ import annotations

import struct
from functools import partial
from itertools import product

import numpy as np
import torch

from stagemesh_services.engines.cuda_graph import Recorder
from stagemesh_services.engines.torch.attention import upload
from stagemesh_services.engines.torch.gpu import kernels
from stagemesh_services.engines.torch.gpu.draw_kernels import HEADER, ROW, draw
from stagemesh_services.engines.torch.logits import shift
from stagemesh_services.engines.torch.sampler import GREEDY_BELOW, Draw

_GREEDY = ROW.pack(0, 0.0, 1.0, 0)


@torch.inference_mode()
def sample(logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
    """One token for each row, or NOT_FINITE where the model overflowed. Overwrites `logits`."""
    logits = _adjusted(logits, draws)
    settings, limits = _settings(logits, draws)
    return draw(upload(settings, logits.device), logits.shape[1], *limits)


class GraphedSampler:
    """As `sample`, for up to `most` rows of `width`. Its tokens are good until the next call."""

    def __init__(self, most: int, width: int, device: torch.device) -> None:
        self._settings = torch.zeros(HEADER + 3 * most, dtype=torch.long, device=device)
        self._width, recorder = width, Recorder(device)
        self._graphs = {
            limits: recorder.record(partial(draw, self._settings, width, *limits), check=False)
            for limits in product((False, True), repeat=2)
        }

    @torch.inference_mode()
    def __call__(self, logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
        if logits.shape[1] != self._width:  # A plugin has changed the head.
            return sample(logits, draws)
        logits = _adjusted(logits, draws)
        settings, limits = _settings(logits, draws)
        upload(settings, logits.device, self._settings)
        replay, tokens = self._graphs[limits]
        replay()
        return tokens[: len(draws)]


def restrict(logits: torch.Tensor, rows: list[int], masks: torch.Tensor) -> None:
    """Leaves each of `rows` only the tokens of its mask, and none that lie beyond the mask."""
    device = logits.device
    kernels.restrict(logits, upload(torch.tensor(rows), device), upload(masks, device))


def _adjusted(logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
    """With biases and penalties, and laid out as the kernels read them."""
    logits = logits.clone() if logits.data_ptr() % 16 else logits
    logits = logits.contiguous()
    if any(each.sampling.adjusts for each in draws):
        shift(logits, [each.biases() for each in draws])
        _penalise(logits, draws)
        shift(logits, [each.penalties() for each in draws])
    return logits


def _penalise(logits: torch.Tensor, draws: list[Draw]) -> None:
    width, penalties = logits.shape[1], [each.sampling.repetition_penalty for each in draws]
    ids = [each.seen_ids(width) if each.sampling.repetition_penalty != 1 else b"" for each in draws]
    rows = np.repeat(np.arange(len(draws)), list(map(len, ids)))
    if len(rows):
        places = rows * width + np.frombuffer(b"".join(ids), np.int64)
        seen = upload(torch.from_numpy(places), logits.device)
        penalty = upload(torch.from_numpy(np.array(penalties, np.float32)[rows]), logits.device)
        scores = logits.view(-1).index_select(0, seen)
        scores = torch.where(scores < 0, scores * penalty, scores / penalty)
        logits.view(-1).index_copy_(0, seen, scores)


def _settings(logits: torch.Tensor, draws: list[Draw]) -> tuple[torch.Tensor, tuple[bool, ...]]:
    """For the kernels, with whether any row has a `top_k` and whether any has a `top_p`."""
    width, settings = logits.shape[1], bytearray(struct.pack("qq", logits.data_ptr(), len(draws)))
    by_count = by_mass = False
    for each in draws:
        if (how := each.sampling).temperature < GREEDY_BELOW:
            settings += _GREEDY
            continue
        top_k = how.top_k if how.top_k < width else 0
        settings += ROW.pack(each.seed, how.temperature, how.top_p, top_k)
        by_count, by_mass = by_count or top_k > 0, by_mass or how.top_p < 1
    return torch.frombuffer(settings, dtype=torch.long), (by_count, by_mass)
