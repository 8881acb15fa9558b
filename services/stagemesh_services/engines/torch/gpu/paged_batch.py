"""A step as one tensor, the plan, which holds all that changes from one step to the next.

A CUDA graph can therefore replay any step of its size: single tokens, pieces of prompts, or both.
"""

from __future__ import annotations

from array import array
from itertools import accumulate, pairwise

import numpy as np
import torch

from stagemesh_services.engines.torch.attention import Piece, upload
from stagemesh_services.engines.torch.gpu import paged_attention
from stagemesh_services.engines.torch.gpu.paged_attention import (
    FIELDS,
    HEADER,
    TILE_ROWS,
    Rotation,
    Work,
)
from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS, KVCache, blocks_for

# In a step of no more rows than this, each is a single.
_SMALL_STEP = 32
# The singles' keys are cut into about this many equal shares, so that a few long contexts still
# keep the GPU busy. No share is shorter than the least, and no single has more than the most.
_SHARES, _LEAST_SHARE, _MOST_SHARES = 96, 128, 32


def plan_length(cache: KVCache, size: int, pieces: int, context_length: int) -> int:
    """The most that the plan of a step of `size` rows takes."""
    # Pieces that share blocks each list them, so the lists can be longer than the cache.
    tables = pieces * blocks_for(context_length)
    tables += (cache.groups - 1) * (pieces * (blocks_for(cache.window) + 2) + blocks_for(size))
    return HEADER + FIELDS * (size + _SHARES) + (cache.groups + 3) * (size + 1) + tables


class PagedBatch:
    """As PackedBatch. For a graph, it is laid out in `plan` for `size` rows and `most` pieces."""

    # Whether `attend` takes a rotation.
    rotates = True

    def __init__(
        self,
        pieces: list[Piece],
        cache: KVCache,
        windows: list[int | None],
        device: torch.device,
        static: tuple[torch.Tensor, int, int] | None = None,
    ) -> None:
        self._cache = cache
        self._windows = windows
        self._first_rows = [0, *accumulate([len(piece.token_ids) for piece in pieces])]
        self.attention_calls = 0
        self.row_count = rows = self._first_rows[-1]
        plan, self.size, most = static or (None, rows, len(pieces))
        self.is_static = static is not None
        is_small = self.size <= _SMALL_STEP
        singles = self.size if is_small else min(self.size, most)
        others = 0 if is_small else -(-self.size // TILE_ROWS) + 2
        self._programs = min(singles + _SHARES, singles * _MOST_SHARES), others

        tiles, places = _tiles(pieces, self._first_rows, cache, is_small)
        tokens = np.array([token for piece in pieces for token in piece.token_ids], np.int64)
        first_rows = np.array(self._first_rows)
        starts = np.array([piece.start for piece in pieces], np.int64) - first_rows[:-1]
        positions = np.arange(rows) + np.repeat(starts, np.diff(first_rows))
        blocks = tiles[
            tiles[2] + np.repeat(places, np.diff(first_rows)) + positions // BLOCK_TOKENS
        ]
        # Padding is rows with no cell. Triton compiles anew for odd offsets.
        cells = np.full((cache.groups, self.size + self.size % 2), -1)
        cells[:, :rows] = cache.pages[blocks].T * BLOCK_TOKENS + positions % BLOCK_TOKENS
        parts = (cells.ravel(), tiles, tokens, positions, first_rows[1:] - 1)
        whole = upload(torch.from_numpy(np.concatenate(parts)), device, plan)
        views = whole.split_with_sizes([len(part) for part in parts])
        self._cells, self._tiles, self.token_ids, self.positions, self.last_rows = views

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
        rotation: Rotation | None = None,
    ) -> torch.Tensor:
        """Stores the new keys and values, then attends. All are [rows, heads, width]."""
        cache, window = self._cache, self._windows[layer]
        *tables, group = cache.layer(self.attention_calls, key, value, window)
        self.attention_calls += 1
        cells = self._cells.view(cache.groups, -1)[group]
        work = Work(self._tiles, cells, self._programs, window, group, cache.groups)
        return paged_attention.attend(
            (query, key, value), (*tables,), work, scale, softcap, rotation
        )


def _tiles(
    pieces: list[Piece], first_rows: list[int], cache: KVCache, is_small: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The kernels' list with its two tables, and where each piece's blocks are in the first."""
    blocks, near, places = array("q"), array("q"), []
    singles: list[tuple[int, ...]] = []
    others: list[tuple[int, ...]] = []
    for (tokens, start, own, *_), row in zip(pieces, first_rows, strict=False):
        end, place, near_place = start + len(tokens), len(blocks), 0
        own = own[: blocks_for(end)]
        places.append(place)
        blocks.fromlist(own)
        if cache.groups > 1:
            first = max(0, start + 1 - cache.window) // BLOCK_TOKENS
            near_place = len(near) - first
            near.fromlist(own[first:])
        if end - start == 1:
            singles.append((row, 1, start, place, near_place, 0, 1))
        elif is_small:
            singles += [
                (row + n, 1, start + n, place, near_place, 0, 1) for n in range(end - start)
            ]
        else:
            for at in range(start, end, TILE_ROWS):
                count = min(TILE_ROWS, end - at)
                others.append((row + at - start, count, at, place, near_place, 0, 1))
    others.sort(key=lambda tile: -tile[2])  # The longest first, so that short ones fill the gaps.
    shared = _in_shares(np.array(singles, np.int64).reshape(-1, FIELDS))
    begin = HEADER + FIELDS * (len(shared) + len(others))
    header = [len(shared), len(others), begin, begin + len(blocks)]
    parts = cache.pages[np.frombuffer(near, np.int64), 1:]
    listed = (header, shared, np.array(others, np.int64), np.frombuffer(blocks, np.int64), parts)
    return np.concatenate(listed, axis=None), np.array(places, np.int64)


def _in_shares(singles: np.ndarray) -> np.ndarray:
    keys = singles[:, 2] + 1
    share = max(_LEAST_SHARE, -(-int(keys.sum()) // _SHARES))
    singles[:, 6] = counts = np.minimum(-(-keys // share), _MOST_SHARES)
    shared = np.repeat(singles, counts, axis=0)
    shared[:, 5] = np.arange(len(shared)) - np.repeat(np.cumsum(counts) - counts, counts)
    return shared
