"""Attention for a packed batch: the new tokens of many sequences, as the rows of one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS, KVCache, blocks_for, cells_of

IMPLEMENTATION = "stagemesh_packed"
_SHORTEST_SPAN = 64
# A CPU adds up fewer queries than this in another order.
_QUERIES_AT_ONCE = 4


@dataclass(slots=True)
class Piece:
    """The tokens that one sequence adds in a step. `start` is the position of the first."""

    token_ids: list[int]
    start: int
    blocks: list[int]
    # The rows for those of `token_ids` that are EMBEDDED.
    embeds: torch.Tensor | None = None
    # For hooks.
    slot: int = 0
    last_id: int | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def cells(self) -> list[int]:
        return cells_of(self.blocks, self.start, self.end)


def upload(
    values: torch.Tensor, device: torch.device, into: torch.Tensor | None = None
) -> torch.Tensor:
    """Moves a tensor to the device, or to the start of `into`, without waiting for the GPU."""
    if values.is_cpu and device.type == "cuda":
        values = values.pin_memory()
    if into is None:
        return values.to(device, non_blocking=device.type == "cuda")
    return into[: len(values)].copy_(values, non_blocking=True)


class _Run(NamedTuple):
    """Those of a piece's tokens whose keys are padded to one span."""

    rows: range
    first_key: int
    blocks: list[int]


class _Group(NamedTuple):
    """Runs that attend in one call: a run of a prompt, or single tokens with one span."""

    rows: torch.Tensor  # [pieces * queries]
    cells: torch.Tensor  # [pieces * span]
    mask: torch.Tensor  # [pieces, 1, queries, span], added to the scores


class PackedBatch:
    """One forward pass: its inputs, and where each row reads and writes the cache."""

    def __init__(
        self, pieces: list[Piece], cache: KVCache, windows: list[int | None], device: torch.device
    ) -> None:
        self.cache = cache
        self._windows = windows
        self._device = device
        self._first_rows = [0, *accumulate(len(piece.token_ids) for piece in pieces)]
        self._plans: dict[tuple[int | None, int], list[_Group]] = {}
        self.attention_calls = 0

        self.token_ids = self._tensor([token for piece in pieces for token in piece.token_ids])
        self.positions = self._tensor([at for p in pieces for at in range(p.start, p.end)])
        self.last_rows = self._tensor([row - 1 for row in self._first_rows[1:]])
        # For each of the cache's groups of layers, the pieces with the pages that it has for them.
        self.paged = [pieces] + [
            [replace(each, blocks=cache.pages[each.blocks, group].tolist()) for each in pieces]
            for group in range(1, cache.groups)
        ]
        self._cells = [self._tensor([at for p in own for at in p.cells]) for own in self.paged]

    def rows(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(self._first_rows)]

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        softcap: float | None,
    ) -> torch.Tensor:
        """Stores the new keys and values, then attends. All are [rows, heads, width]."""
        window = self._windows[layer]
        keys, values, own = self.cache.layer(self.attention_calls, key, value, window)
        self.attention_calls += 1
        keys.index_copy_(0, self._cells[own], key)
        values.index_copy_(0, self._cells[own], value)

        if (window, own) not in self._plans:
            self._plans[window, own] = self._plan(self.paged[own], window, query.dtype)
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for rows, cells, mask in self._plans[window, own]:
            attended = _attend_group(
                query.index_select(0, rows),
                keys.index_select(0, cells),
                values.index_select(0, cells),
                mask,
                scale,
                softcap,
            )
            output.index_copy_(0, rows, attended)
        return output

    def _plan(self, pieces: list[Piece], window: int | None, dtype: torch.dtype) -> list[_Group]:
        """A token's padding depends on its own position alone.

        So neither a long neighbour nor a hit in the prefix cache changes its rounding.
        """
        groups = []
        by_span = defaultdict(list)
        for piece, first_row in zip(pieces, self._first_rows, strict=False):
            start = piece.start
            while start < piece.end:
                end = min(piece.end, _padded(start + 1))
                row, first_key = first_row + start - piece.start, _first_visible(start, window)
                run = _Run(
                    range(row, row + end - start), first_key, piece.blocks[: blocks_for(end)]
                )
                if len(run.rows) > 1:
                    groups.append(self._group([run], _padded(end - first_key), window, dtype))
                else:
                    by_span[_padded(end - first_key)].append(run)
                start = end
        return groups + [self._group(each, span, window, dtype) for span, each in by_span.items()]

    def _group(self, runs: list[_Run], span: int, window: int | None, dtype: torch.dtype) -> _Group:
        rows = self._tensor([list(run.rows) for run in runs])
        query_at = self.positions[rows]
        key_at = self._tensor([[run.first_key] for run in runs])
        key_at = key_at + torch.arange(span, device=self._device)

        behind = query_at[:, None, :, None] - key_at[:, None, None, :]
        hidden = (behind < 0) | (behind >= window) if window else behind < 0
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)

        # Padding repeats the sequence's own last cell: any other may hold a NaN, which no mask
        # can hide.
        key_at = key_at.minimum(query_at[:, -1:])
        width = max(len(run.blocks) for run in runs)
        table = self._tensor([(run.blocks + [0] * width)[:width] for run in runs])
        cells = table.gather(1, key_at // BLOCK_TOKENS) * BLOCK_TOKENS + key_at % BLOCK_TOKENS
        return _Group(rows.flatten(), cells.flatten(), mask)

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values).to(self._device, non_blocking=True)


def _first_visible(position: int, window: int | None) -> int:
    return max(0, position + 1 - window) if window else 0


def _padded(keys: int) -> int:
    return max(_SHORTEST_SPAN, 1 << (keys - 1).bit_length())


def _attend_group(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    scale: float | None,
    softcap: float | None,
) -> torch.Tensor:
    """Query heads that share a key head are laid out so that no key is copied for each."""
    pieces, _, queries, span = mask.shape
    rows, heads, width = query.shape
    key_heads = key.shape[1]
    if queries == 1:
        query = query.reshape(pieces, key_heads, -1, width)
        key, value = (each.unflatten(0, (pieces, span)).transpose(1, 2) for each in (key, value))
        return _softmax_attention(query, key, value, mask, scale, softcap).reshape(rows, heads, -1)
    query = query.transpose(0, 1).unflatten(0, (key_heads, -1))
    key, value = (
        each.transpose(0, 1)[:, None].expand(-1, heads // key_heads, -1, -1)
        for each in (key, value)
    )
    return _softmax_attention(query, key, value, mask, scale, softcap).flatten(0, 1).transpose(0, 1)


def _softmax_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    scale: float | None,
    softcap: float | None,
) -> torch.Tensor:
    if not softcap:
        queries = query.shape[2]
        if more := -queries % _QUERIES_AT_ONCE:
            query = pad(query, (0, 0, 0, more))
            mask = pad(mask, (0, 0, 0, more)) if mask.shape[2] > 1 else mask
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)[:, :, :queries]
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = torch.tanh(scores / softcap) * softcap + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed_batch: PackedBatch | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """What transformers calls in every layer, with tensors of [1, heads, rows, width]."""
    if packed_batch is None:
        raise NotImplementedError("its layers do not pass arguments on to their attention")
    if attention_mask is not None:
        raise NotImplementedError("it builds an attention mask of its own")
    if others.get("s_aux") is not None:
        raise NotImplementedError("it uses attention sinks")
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    layer = getattr(module, "layer_idx", packed_batch.attention_calls)
    return packed_batch.attend(layer, query, key, value, scaling, softcap)[None], None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
