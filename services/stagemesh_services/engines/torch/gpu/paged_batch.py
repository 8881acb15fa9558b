"""A step as one tensor, the plan, which holds all that changes from one step to the next.

A CUDA graph can therefore replay any step of its size: single tokens, pieces of prompts, or both.
"""

from __future__ import annotations

from array import array
from itertools import accumulate, chain, pairwise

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
SMALL_STEP = 32
# The singles' keys are cut into about this many equal shares, so that a few long contexts still
# keep the GPU busy. No share is shorter than the least, and no single has more than the most.
_SHARES, _LEAST_SHARE, _MOST_SHARES = 96, 192, 32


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
        only_singles: bool = False,
    ) -> None:
        self._cache = cache
        self._windows = windows
        self._first_rows = [0, *accumulate([len(piece.token_ids) for piece in pieces])]
        self.attention_calls = 0
        self.row_count = rows = self._first_rows[-1]
        plan, self.size, most = static or (None, rows, len(pieces))
        self.is_static = static is not None
        self.only_singles = only_singles = only_singles or self.size <= SMALL_STEP
        singles = self.size if only_singles else min(self.size, most)
        others = 0 if only_singles else -(-self.size // TILE_ROWS) + 2
        self._programs = min(singles + _SHARES, singles * _MOST_SHARES), others

        first_rows = np.array(self._first_rows)
        counts, starts = np.diff(first_rows), np.array([each.start for each in pieces], np.int64)
        # For each row, its piece and its position.
        owners = np.repeat(np.arange(len(pieces)), counts)
        positions = np.arange(rows) + (starts - first_rows[:-1])[owners]
        blocks, near, places = _tables(pieces, cache)
        listed = _tiles(
            positions - starts[owners], positions, counts[owners], places[owners], only_singles
        )
        begin = HEADER + FIELDS * sum(map(len, listed))
        header = [*map(len, listed), begin, begin + len(blocks)]
        tiles = np.concatenate([header, *listed, blocks, cache.pages[near, 1:]], axis=None)
        tokens = np.fromiter(chain.from_iterable([each.token_ids for each in pieces]), np.int64)
        pages = cache.pages[blocks[places[owners, 0] + positions // BLOCK_TOKENS]]
        # Padding is rows with no cell. Triton compiles anew for odd offsets.
        cells = np.full((cache.groups, self.size + self.size % 2), -1)
        cells[:, :rows] = pages.T * BLOCK_TOKENS + positions % BLOCK_TOKENS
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


def _tables(pieces: list[Piece], cache: KVCache) -> tuple[np.ndarray, ...]:
    """All the pieces' blocks, those within a window's reach, and where each would begin in both."""
    blocks, near, places = array("q"), array("q"), np.zeros((len(pieces), 2), np.int64)
    places[1:, 0] = np.cumsum([len(each.blocks) for each in pieces[:-1]])
    blocks.fromlist(list(chain.from_iterable([each.blocks for each in pieces])))
    for index, piece in enumerate(pieces if cache.groups > 1 else ()):
        first = max(0, piece.start + 1 - cache.window) // BLOCK_TOKENS
        places[index, 1] = len(near) - first
        near.fromlist(piece.blocks[first : blocks_for(piece.end)])
    return np.frombuffer(blocks, np.int64), np.frombuffer(near, np.int64), places


def _tiles(
    offsets: np.ndarray,
    positions: np.ndarray,
    counts: np.ndarray,
    places: np.ndarray,
    only_singles: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The singles and the other tiles. The arrays say, for each row, where it is in its piece."""
    is_single, zeros = (counts == 1) | only_singles, np.zeros_like(counts)
    rows = np.minimum(counts - offsets, np.where(is_single, 1, TILE_ROWS))
    tiles = np.column_stack([np.arange(len(rows)), rows, positions, places, zeros, zeros + 1])
    others = tiles[~is_single & (offsets % TILE_ROWS == 0)]
    # The longest first, so that short ones fill the gaps.
    return _in_shares(tiles[is_single]), others[np.argsort(-others[:, 2])]


def _in_shares(singles: np.ndarray) -> np.ndarray:
    keys = singles[:, 2] + 1
    share = max(_LEAST_SHARE, -(-int(keys.sum()) // _SHARES))
    singles[:, 6] = counts = np.minimum(-(-keys // share), _MOST_SHARES)
    shared = np.repeat(singles, counts, axis=0)
    shared[:, 5] = np.arange(len(shared)) - np.repeat(np.cumsum(counts) - counts, counts)
    return shared
