"""Picks the next tokens of a whole batch at once, with no wait for the GPU."""

from __future__ import annotations

import numpy as np
import torch

from stagemesh_services.engines.torch.attention import upload
from stagemesh_services.engines.torch.gpu import kernels
from stagemesh_services.engines.torch.logits import shift
from stagemesh_services.engines.torch.sampler import GREEDY_BELOW, NOT_FINITE, Draw


@torch.inference_mode()
def sample(logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
    """One token for each row, or NOT_FINITE where the model overflowed. Overwrites `logits`."""
    logits = logits.contiguous()
    best, tokens = logits.max(dim=1)
    penalised = any(draw.sampling.repetition_penalty != 1 for draw in draws)
    drawn = any(draw.sampling.temperature >= GREEDY_BELOW for draw in draws)
    biases, penalties = [draw.biases() for draw in draws], [draw.penalties() for draw in draws]
    shift(logits, biases)
    if penalised:
        _penalise(logits, draws)
    shift(logits, penalties)
    if drawn:
        _perturb(logits, draws)
    if penalised or drawn or any(biases) or any(penalties):
        tokens = logits.argmax(dim=1)
    return tokens.masked_fill_(best - best != 0, NOT_FINITE)


def restrict(logits: torch.Tensor, rows: list[int], masks: torch.Tensor) -> None:
    """Leaves each of `rows` only the tokens of its mask, and none that lie beyond the mask."""
    device = logits.device
    kernels.restrict(logits, upload(torch.tensor(rows), device), upload(masks, device))


def _penalise(logits: torch.Tensor, draws: list[Draw]) -> None:
    width, penalties = logits.shape[1], [draw.sampling.repetition_penalty for draw in draws]
    ids = [draw.seen_ids(width) if draw.sampling.repetition_penalty != 1 else b"" for draw in draws]
    rows = np.repeat(np.arange(len(draws)), list(map(len, ids)))
    if len(rows):
        places = rows * width + np.frombuffer(b"".join(ids), np.int64)
        seen = upload(torch.from_numpy(places), logits.device)
        penalty = upload(torch.from_numpy(np.array(penalties, np.float32)[rows]), logits.device)
        scores = logits.view(-1).index_select(0, seen)
        scores = torch.where(scores < 0, scores * penalty, scores / penalty)
        logits.view(-1).index_copy_(0, seen, scores)


def _perturb(logits: torch.Tensor, draws: list[Draw]) -> None:
    width, settings, ranked = logits.shape[1], [], 0
    for draw in draws:
        sampling = draw.sampling
        temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0
        top_k = min(sampling.top_k or width, width)
        limited = temperature > 0 and (top_k < width or sampling.top_p < 1)
        ranked = max(ranked, top_k if limited else 0)
        # Over 1, so that rounding in the sum cannot cut anything.
        top_p = sampling.top_p if sampling.top_p < 1 else 2.0
        settings.append((temperature, top_k, top_p, 0.0 if limited else -torch.inf))
    table = upload(torch.from_numpy(np.array(settings, np.float32).T.copy()), logits.device)
    temperatures, top_ks, top_ps, cutoffs = table
    if ranked:
        best = logits.topk(ranked).values if ranked < width else logits.sort(descending=True).values
        beyond = torch.arange(ranked, device=logits.device) >= top_ks[:, None]
        weights = (best / temperatures[:, None]).masked_fill_(beyond, -torch.inf).softmax(dim=1)
        beyond[:, 1:] |= weights.cumsum(dim=1)[:, :-1] >= top_ps[:, None]
        cutoffs = cutoffs + best.masked_fill_(beyond, torch.inf).amin(dim=1)
    seeds = upload(torch.tensor([draw.seed for draw in draws]), logits.device)
    kernels.perturb(logits, temperatures, cutoffs, seeds)
