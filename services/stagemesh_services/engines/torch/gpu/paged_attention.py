"""Attention that reads the cache's blocks in place, so that its cost follows the real lengths.

All that a step changes is in one tensor, the plan. A CUDA graph can therefore replay any step of
its size: single tokens, pieces of prompts, or both.
"""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

from array import array
from itertools import accumulate, pairwise

import torch
import triton
import triton.language as tl

from stagemesh_services.engines.torch.attention import Piece, upload
from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS, KVCache, blocks_for

# A tile is the rows of one piece that attend together: one in a small step, else up to this many.
_TILE_ROWS = 16
_SMALL_STEP = 32
# With few tiles, each one's keys are split among programs until there are about this many.
_PROGRAMS = 512
_MOST_SPLITS = 16


def plan_length(size: int, blocks: int) -> int:
    """The most that the plan of a step of `size` rows takes, whose pieces list `blocks` blocks."""
    return 12 * size + blocks + 8


class PagedBatch:
    """As PackedBatch. For a graph, it is laid out in `plan` for `size` rows and `most` pieces."""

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
        self._first_rows = [0, *accumulate(len(piece.token_ids) for piece in pieces)]
        self.attention_calls = 0
        self.row_count = rows = self._first_rows[-1]
        plan, self.size, most = static or (None, rows, len(pieces))
        self.is_static = static is not None
        self._tile_rows = 1 if self.size <= _SMALL_STEP else _TILE_ROWS
        self._tile_count = min(self.size, self.size // self._tile_rows + most)

        tiles, cells, blocks, tokens, positions = (array("q") for _ in range(5))
        for piece, row in zip(pieces, self._first_rows, strict=False):
            start, end, own = piece.start, piece.end, piece.blocks
            for at in range(start, end, self._tile_rows):
                tiles.extend((row + at - start, min(self._tile_rows, end - at), at, len(blocks)))
            blocks.fromlist(own[: blocks_for(end)])
            span = range(start, end)
            cells.extend(own[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in span)
            tokens.fromlist(piece.token_ids)
            positions.extend(span)
        # Padding is tiles of no rows, and rows with no cell. Triton compiles anew for odd offsets.
        tiles.fromlist([0] * (4 * self._tile_count - len(tiles)))
        cells.fromlist([-1] * (self.size + self.size % 2 - rows))
        last_rows = array("q", [row - 1 for row in self._first_rows[1:]])
        parts = (tiles, cells, blocks, tokens, positions, last_rows)
        whole = upload(torch.frombuffer(sum(parts, array("q")), dtype=torch.long), device, plan)
        views = whole.split_with_sizes([len(part) for part in parts])
        self._tiles, self._cells, _, self.token_ids, self.positions, self.last_rows = views
        self._blocks = (whole if plan is None else plan)[len(tiles) + len(cells) :]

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
        keys, values = self._cache.layer(self.attention_calls, key, value)
        self.attention_calls += 1
        query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
        (rows, heads, width), (_, key_heads, value_width) = query.shape, value.shape
        widths = (width, value_width, _padded(width), _padded(value_width))
        strides = (*key.stride()[:2], *value.stride()[:2])
        _store[rows, key_heads](
            key, value, keys, values, self._cells, *strides, key_heads, *widths, num_warps=1
        )

        # The query heads of a key head share its reads, as rows of one matrix product.
        group = heads // key_heads
        tile_heads = 16 if self._tile_rows == 1 else min(triton.next_power_of_2(group), 4)
        head_tiles = key_heads * triton.cdiv(group, tile_heads)
        splits = max(1, min(_MOST_SPLITS, _PROGRAMS // (self._tile_count * head_tiles)))
        if splits == 1:  # Its sums are the result. Nothing is written for a row of padding.
            sums = query.new_zeros(rows, heads, value_width)
        else:
            sums = query.new_empty(rows, heads, splits, value_width, dtype=torch.float32)
        scales = query.new_empty(rows, heads, splits, 2, dtype=torch.float32)
        _attend[self._tile_count, head_tiles, splits](
            *(query, keys, values, self._tiles, self._blocks, sums, scales, *query.stride()[:2]),
            *(splits, scale or width**-0.5, softcap or 0.0, self._windows[layer] or 0),
            *(heads, key_heads, *widths, self._tile_rows, tile_heads, BLOCK_TOKENS),
            KEYS=64 if width <= 128 and query.itemsize == 2 else 16,
            IS_SPLIT=splits > 1,
            num_stages=2,
        )
        if splits == 1:
            return sums
        output = query.new_empty(rows, heads, value_width)
        _join_splits[rows, heads](
            sums, scales, self._cells, output, splits, heads, value_width, widths[3], _MOST_SPLITS
        )
        return output


def _padded(width: int) -> int:
    return max(16, triton.next_power_of_2(width))


# fmt: off
@triton.jit
def _store(
    key, value, keys, values, cells, key_row, key_head, value_row, value_head,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    PADDED: tl.constexpr, VALUE_PADDED: tl.constexpr,
):
    row, head = tl.program_id(0), tl.program_id(1)
    cell = tl.load(cells + row)
    if cell >= 0:
        at, place = tl.arange(0, PADDED), cell * HEADS + head
        new_key = tl.load(key + row * key_row + head * key_head + at, at < WIDTH)
        tl.store(keys + place * WIDTH + at, new_key, at < WIDTH)
        to = tl.arange(0, VALUE_PADDED)
        new_value = tl.load(value + row * value_row + head * value_head + to, to < VALUE_WIDTH)
        tl.store(values + place * VALUE_WIDTH + to, new_value, to < VALUE_WIDTH)


@triton.jit(do_not_specialize=["splits"])
def _attend(
    query, keys, values, tiles, blocks, sums, scales, query_row, query_head, splits,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    PADDED: tl.constexpr, VALUE_PADDED: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_HEADS: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
    IS_SPLIT: tl.constexpr,
):
    """A running softmax over one split of a tile's keys. `scales` gets its peak and its total."""
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    PARTS: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    LANES: tl.constexpr = TILE_ROWS * TILE_HEADS
    tile, split = tiles + 4 * tl.program_id(0), tl.program_id(2)
    first_row, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    start, table = tl.load(tile + 2).to(tl.int32), blocks + tl.load(tile + 3)
    if count > 0:
        key_head, lane = tl.program_id(1) // PARTS, tl.arange(0, LANES)
        member = tl.program_id(1) % PARTS * TILE_HEADS + lane % TILE_HEADS
        offset = lane // TILE_HEADS
        live = (offset < count) & (member < GROUP)
        row, head = first_row + offset, key_head * GROUP + member
        at, to = tl.arange(0, PADDED)[None, :], tl.arange(0, VALUE_PADDED)[None, :]
        source = query + (row * query_row + head * query_head)[:, None] + at
        asked = tl.load(source, live[:, None] & (at < WIDTH), 0.0)

        peak = tl.full([LANES], -1e30, tl.float32)
        total = tl.zeros([LANES], tl.float32)
        summed = tl.zeros([LANES, VALUE_PADDED], tl.float32)
        first = split * KEYS
        if WINDOW > 0:
            first += tl.maximum(start + 1 - WINDOW, 0)
        for base in range(first, start + count, splits * KEYS):
            position = base + tl.arange(0, KEYS)
            filled = position < start + count  # any other cell may hold a NaN
            cell = tl.load(table + position // BLOCK, filled, 0) * BLOCK + position % BLOCK
            place = (cell * KEY_HEADS + key_head)[:, None]
            key = tl.load(keys + place * WIDTH + at, filled[:, None] & (at < WIDTH), 0.0)
            wanted = filled[:, None] & (to < VALUE_WIDTH)
            value = tl.load(values + place * VALUE_WIDTH + to, wanted, 0.0)
            scores = tl.dot(asked, tl.trans(key), input_precision="ieee") * SCALE
            if SOFTCAP > 0:
                scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP  # tanh
            behind = (start + offset)[:, None] - position[None, :]
            visible = behind >= 0
            if WINDOW > 0:
                visible = visible & (behind < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            total = total * shrink + tl.sum(weights, 1)
            summed = summed * shrink[:, None]
            summed += tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            peak = new_peak

        slot = (row * HEADS + head) * splits + split
        if IS_SPLIT:
            tl.store(scales + 2 * slot, peak, live)
            tl.store(scales + 2 * slot + 1, total, live)
        else:
            summed /= tl.where(live, total, 1.0)[:, None]
        target = sums + slot[:, None] * VALUE_WIDTH + to
        tl.store(target, summed, live[:, None] & (to < VALUE_WIDTH))


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    sums, scales, cells, output, splits,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, MOST: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    place, split, at = row * HEADS + tl.program_id(1), tl.arange(0, MOST), tl.arange(0, PADDED)
    slot, used = place * splits + split, split < splits
    peak = tl.load(scales + 2 * slot, used, -1e30)
    weight = tl.exp(peak - tl.max(peak, 0))
    total = tl.sum(tl.load(scales + 2 * slot + 1, used, 0.0) * weight, 0)
    source = sums + slot[:, None] * WIDTH + at[None, :]
    summed = tl.load(source, used[:, None] & (at[None, :] < WIDTH), 0.0)
    result = tl.sum(summed * weight[:, None], 0) / total
    # Nothing was written for a row of padding.
    result = tl.where(tl.load(cells + row) >= 0, result, 0.0)
    tl.store(output + place * WIDTH + at, result, at < WIDTH)
# fmt: on
