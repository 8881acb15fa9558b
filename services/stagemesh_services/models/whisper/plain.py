"""The operations of the layers in plain torch. `kernels.py` has the same ones for a GPU.

A step of the decoder is two tables of integers:

- `rows` has a line for each token fed: the token, its slot, its position, how many lines just above
  hold its earlier tokens, and the three numbers of a `View`.
- `asks` has a line for each answer: its row, its line of `bars`, and its line of `noise`.

A layer's `sound` is `[slots, 2, heads, states, size]`: the keys and values of each window, with
silence in the last slot. Its `past` is `[slots, 3, heads, positions, size]`: the keys and values of
the text, and the queries with which the text looked at the sound.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagemesh_services.models.whisper.alignment import places


def add_norm(x: Tensor, delta: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    """The sum, which may be written over `x`, and its norm."""
    x = x.add_(delta)
    if x.dtype == torch.float16:
        x = x.clamp_(-64504, 64504)  # A large encoder can overflow it.
    return x, norm(x)


def add_product(
    x: Tensor, given: Tensor, linear: nn.Linear, norm: nn.LayerNorm
) -> tuple[Tensor, Tensor]:
    return add_norm(x, linear(given), norm)


def expand(x: Tensor, linear: nn.Linear) -> Tensor:
    return functional.gelu(linear(x))


def copy(target: Tensor, source: Tensor) -> None:
    target.copy_(source)


def attend_all(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v)


def attend_text(qkv: Tensor, past: Tensor, rows: Tensor) -> Tensor:
    """Adds the rows to `past`, and has each attend to its text so far."""
    _, _, heads, _, size = past.shape
    parts, found = qkv.view(-1, 3, heads, size).permute(1, 2, 0, 3), []
    for run, (_, slot, start, *_) in _runs(rows):
        stop = start + run.stop - run.start
        past[slot, :2, :, start:stop] = parts[1:, :, run]
        later = (
            qkv.new_full((stop - start, stop), -torch.inf).triu(start + 1)
            if stop - start > 1
            else None
        )
        found.append(_attend(parts[0, :, run], past[slot, :2, :, :stop], later))
    return torch.cat(found, 1).transpose(0, 1).flatten(1)


def attend_sound(
    q: Tensor, sound: Tensor, past: Tensor, rows: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Notes the queries in `past`, and has each attend to its view.

    `bias` is `[slots, states]`, for the windows whose padding is sampled. A GPU has none.
    """
    _, _, heads, states, size = sound.shape
    queries, found = q.view(-1, heads, size).transpose(0, 1), []
    for run, (_, slot, start, _, first, count, total) in _runs(rows):
        past[slot, 2, :, start : start + run.stop - run.start] = queries[:, run]
        seen = sound[slot, :, :, first : first + count]
        if count < total:
            seen = torch.cat([seen, sound[-1, :, :, states - total + count :]], 2)
        # A view that ends in silence holds none of the window's padding.
        extra = bias[slot, first : first + count] if bias is not None and count == total else None
        found.append(_attend(queries[:, run], seen, extra))
    return torch.cat(found, 1).transpose(0, 1).flatten(1)


def choose(logits: Tensor, asks: Tensor, bars: Tensor, noise: Tensor, telling: Tensor) -> Tensor:
    """For each: a token, its log probability, the chance of no speech, and of each language."""
    logits = logits[:, : bars.shape[1]].float()
    logprobs = (logits + bars[asks[:, 1]]).log_softmax(-1)
    picks = (logprobs + noise[asks[:, 2]]).argmax(-1, keepdim=True)
    guesses = logits.softmax(-1)[:, telling[:1]], logits[:, telling[1:]].softmax(-1)
    return torch.cat([picks.float(), logprobs.gather(1, picks), *guesses], 1)


def look(past: Tensor, sound: Tensor, heads: Tensor, span: Tensor) -> Tensor:
    """The `places` of a text's tokens, by the `heads`, which are pairs of layer and head.

    `past` and `sound` are of all layers. `span` is the slot, the text's first position, and how
    many tokens and states there are.
    """
    (layer, head), (slot, start, tokens, states) = heads.unbind(1), span.tolist()
    queries = past[:, slot, 2, :, start : start + tokens][layer, head].float()
    keys = sound[:, slot, 0, :, :states][layer, head].float()
    weights = (queries @ keys.mT * past.shape[-1] ** -0.5).softmax(-1)
    return torch.tensor(places(weights.cpu().numpy()))


def _runs(rows: Tensor) -> Iterator[tuple[slice, list[int]]]:
    """The rows that follow each other in one text, and the first one's line."""
    lines = rows.tolist()
    starts = [at for at, line in enumerate(lines) if not line[3]]
    return ((slice(a, b), lines[a]) for a, b in pairwise([*starts, len(lines)]))


def _attend(queries: Tensor, seen: Tensor, bias: Tensor | None) -> Tensor:
    # For one bfloat16 query on a CPU, the fused kernel takes seven times as long as two matmuls.
    scores = queries * queries.shape[-1] ** -0.5 @ seen[0].mT
    if bias is not None:
        scores += bias
    return scores.softmax(-1) @ seen[1]
