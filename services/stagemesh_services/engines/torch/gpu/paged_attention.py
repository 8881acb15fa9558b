"""Attention kernels that read the cache's blocks in place, so that cost follows the real lengths.

They work from a list of tiles. A tile is a single row with a share of its keys, or up to TILE_ROWS
rows of one piece with all of theirs.
"""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS

TILE_ROWS = 64
# The list starts with the numbers of singles and of other tiles, and where the two tables begin.
HEADER = 4
# A tile's first row, rows and position, its place in each table, and which of how many shares.
FIELDS = 7
_LOG2_E = 1.4426950408889634


class Rotation(NamedTuple):
    """What queries and keys still need: an RMS norm if it has weights, then rotation by halves."""

    cos: torch.Tensor  # [rows, width]
    sin: torch.Tensor
    query_weight: torch.Tensor | None = None
    key_weight: torch.Tensor | None = None
    epsilon: float = 0.0


class Work(NamedTuple):
    """A step, as one layer sees it."""

    tiles: torch.Tensor
    # Each row's cell, or -1 for padding.
    cells: torch.Tensor
    # How many programs take the singles, and how many the other tiles.
    programs: tuple[int, int]
    window: int | None
    # The layer's group in the cache, and how many groups there are.
    group: int
    groups: int


class _Shape(NamedTuple):
    """What one program takes: rows, query heads, and keys at a time."""

    rows: int
    heads: int
    keys: int
    warps: int
    stages: int


def _shapes(query: torch.Tensor, members: int, singles: int) -> tuple[_Shape, _Shape]:
    """For singles and for other tiles. `members` query heads share the reads of a key head."""
    if query.itemsize > 2 or query.shape[2] > 256:
        return _Shape(1, 16, 16, 4, 2), _Shape(TILE_ROWS, 1, 16, 8, 1)
    if query.shape[2] > 128:
        return _Shape(1, 16, 32, 4, 2), _Shape(TILE_ROWS, 1, 32, 4, 2)
    # Many small programs hide each other's waits. A few must each do more at once.
    single = _Shape(1, 16, 16, 1, 5) if singles >= 128 else _Shape(1, 16, 32, 4, 5)
    heads, stages = min(members, 2), 5 if _shared_bytes(query.device) >= 160 << 10 else 2
    return single, _Shape(TILE_ROWS, heads, 64, 4 * heads, stages)


@cache
def _shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def attend(
    new: tuple[torch.Tensor, ...],
    tables: tuple[torch.Tensor, ...],
    work: Work,
    scale: float | None,
    softcap: float | None,
    rotation: Rotation | None,
) -> torch.Tensor:
    """`new` are the step's queries, keys and values, and `tables` the layer's keys and values."""
    query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in new)
    (rows, heads, width), (_, key_heads, value_width) = query.shape, value.shape
    members = heads // key_heads
    sizes = (heads, key_heads, width, value_width, _padded(width), _padded(value_width))
    output = query.new_empty(rows, heads, value_width)
    # How many of a single's shares are done, by its first head.
    arrived = query.new_empty(rows, heads, dtype=torch.int32)
    asked = query.new_empty(query.shape) if rotation else query
    _store[rows, key_heads](
        *(query, key, value, *tables, work.cells, asked, output, arrived),
        *(*query.stride()[:2], *key.stride()[:2], *value.stride()[:2]),
        *(rotation or (None, None, None, None, 0.0)),
        *(*sizes, triton.next_power_of_2(members)),
        num_warps=1,
    )
    sums = query.new_empty(work.programs[0], heads, value_width, dtype=torch.float32)
    scales = query.new_empty(work.programs[0], heads, 2, dtype=torch.float32)
    shapes = _shapes(query, members, work.programs[0])
    for programs, shape in zip(work.programs, shapes, strict=True):
        if programs:
            _attend[key_heads * triton.cdiv(members, shape.heads), programs](
                *(asked, *tables, work.tiles, output, sums, scales, arrived, *asked.stride()[:2]),
                *(work.group, (scale or width**-0.5) * _LOG2_E, (softcap or 0.0) * _LOG2_E),
                *(work.window or 0, work.groups - 1 if work.group else 0, *sizes, *shape[:3]),
                *(min(triton.next_power_of_2(members), shape.heads), BLOCK_TOKENS, HEADER, FIELDS),
                num_warps=shape.warps,
                num_stages=shape.stages,
            )
    return output


def _padded(width: int) -> int:
    return max(16, triton.next_power_of_2(width))


# fmt: off
@triton.jit
def _store(
    query, key, value, keys, values, cells, asked, output, arrived,
    query_row, query_head, key_row, key_head, value_row, value_head,
    cos, sin, query_weight, key_weight, EPSILON: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    PADDED: tl.constexpr, VALUE_PADDED: tl.constexpr, MEMBERS: tl.constexpr,
):
    """Caches one key and one value of a row, and readies the query heads that read them."""
    row, own = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cell, member = tl.load(cells + row), tl.arange(0, MEMBERS)[:, None]
    head, live = own * (HEADS // KEY_HEADS) + member, member < HEADS // KEY_HEADS
    place, to = cell * KEY_HEADS + own, tl.arange(0, VALUE_PADDED)[None, :]
    if cell < 0:
        tl.store(output + (row * HEADS + head) * VALUE_WIDTH + to, 0.0, live & (to < VALUE_WIDTH))
    else:
        new_value = tl.load(value + row * value_row + own * value_head + to, to < VALUE_WIDTH)
        source, target = key + row * key_row + own * key_head, keys + place * WIDTH
        if cos is None:
            at = tl.arange(0, PADDED)
            tl.store(target + at, tl.load(source + at, at < WIDTH), at < WIDTH)
        else:
            angles, asks = row * WIDTH, query + row * query_row + head * query_head
            _turn(source, target, True, cos + angles, sin + angles, key_weight,
                  EPSILON, WIDTH, PADDED)
            _turn(asks, asked + (row * HEADS + head) * WIDTH, live, cos + angles, sin + angles,
                  query_weight, EPSILON, WIDTH, PADDED)
        tl.store(values + place * VALUE_WIDTH + to, new_value, to < VALUE_WIDTH)
        tl.store(arrived + row * HEADS + head, 0, live)


@triton.jit
def _turn(
    source, target, live, cos, sin, weight,
    EPSILON: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):
    at = tl.arange(0, PADDED // 2)[None, :]
    inside, other = at < WIDTH // 2, at + WIDTH // 2
    left = tl.load(source + at, inside & live, 0.0).to(tl.float32)
    right = tl.load(source + other, inside & live, 0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(left * left + right * right, 1)[:, None] / WIDTH + EPSILON)
        left *= factor * tl.load(weight + at, inside)
        right *= factor * tl.load(weight + other, inside)
    new_left = left * tl.load(cos + at, inside) - right * tl.load(sin + at, inside)
    new_right = right * tl.load(cos + other, inside) + left * tl.load(sin + other, inside)
    tl.store(target + at, new_left, inside & live)
    tl.store(target + other, new_right, inside & live)


@triton.jit(do_not_specialize=["group"])
def _attend(
    query, keys, values, tiles, output, sums, scales, arrived, query_row, query_head, group,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, PARTS: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    PADDED: tl.constexpr, VALUE_PADDED: tl.constexpr,
    ROWS: tl.constexpr, TILE_HEADS: tl.constexpr, KEYS: tl.constexpr, LIVE_HEADS: tl.constexpr,
    BLOCK: tl.constexpr, HEADER: tl.constexpr, FIELDS: tl.constexpr,
):
    """A running softmax in base 2. With PARTS, the table has that many pages for each block."""
    MEMBERS: tl.constexpr = HEADS // KEY_HEADS
    TURNS: tl.constexpr = (MEMBERS + TILE_HEADS - 1) // TILE_HEADS
    NEAR: tl.constexpr = 1 if PARTS else 0
    STRIDE: tl.constexpr = PARTS if PARTS else 1
    key_head, first_member = tl.program_id(0) // TURNS, tl.program_id(0) % TURNS * TILE_HEADS
    lane = tl.arange(0, ROWS * TILE_HEADS)
    member, offset = first_member + lane % TILE_HEADS, lane // TILE_HEADS
    head = key_head * MEMBERS + member
    at, to = tl.arange(0, PADDED)[None, :], tl.arange(0, VALUE_PADDED)[None, :]
    first, last = tl.program_id(1), tl.load(tiles).to(tl.int32)
    if ROWS > 1:
        first, last = first + last, last + tl.load(tiles + 1).to(tl.int32)
    tables = tiles + tl.load(tiles + 2 + NEAR) + (group - NEAR)
    own_keys, own_values = keys + key_head * WIDTH, values + key_head * VALUE_WIDTH
    for index in range(first, last, tl.num_programs(1)):
        tile = tiles + HEADER + FIELDS * index
        first_row, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
        start, table = tl.load(tile + 2).to(tl.int32), tables + tl.load(tile + 3 + NEAR) * STRIDE
        share, shares = tl.load(tile + 5).to(tl.int32), tl.load(tile + 6).to(tl.int32)
        row, live = first_row + offset, (offset < count) & (member < MEMBERS)
        source = query + (row * query_row + head * query_head)[:, None] + at
        asked = tl.load(source, live[:, None] & (at < WIDTH), 0.0)

        peak = tl.full([ROWS * TILE_HEADS], -1e30, tl.float32)
        total = tl.zeros([ROWS * TILE_HEADS], tl.float32)
        summed = tl.zeros([ROWS * TILE_HEADS, VALUE_PADDED], tl.float32)
        low, high = 0, start + count
        if WINDOW > 0:
            low = tl.maximum(start + 1 - WINDOW, 0)
        if ROWS == 1:
            span = tl.cdiv(high - low, shares * KEYS) * KEYS
            low += share * span
            high = tl.minimum(high, low + span)
        elif WINDOW == 0:  # Every row sees these.
            low = start // KEYS * KEYS
            peak, total, summed = _read(
                asked, own_keys, own_values, table, 0, low, start + offset, peak, total, summed,
                at, to, False, SCALE, SOFTCAP, WINDOW, STRIDE, KEY_HEADS, WIDTH, VALUE_WIDTH, KEYS,
                BLOCK,
            )
        peak, total, summed = _read(
            asked, own_keys, own_values, table, low, high, start + offset, peak, total, summed,
            at, to, True, SCALE, SOFTCAP, WINDOW, STRIDE, KEY_HEADS, WIDTH, VALUE_WIDTH, KEYS,
            BLOCK,
        )

        wanted = live[:, None] & (to < VALUE_WIDTH)
        if ROWS == 1 and shares > 1:
            slot = index * HEADS + head
            tl.store(scales + 2 * slot, peak, live)
            tl.store(scales + 2 * slot + 1, total, live)
            tl.store(sums + slot[:, None] * VALUE_WIDTH + to, summed, wanted)
            tl.debug_barrier()  # All of the program's threads have written before one says so.
            first_head = key_head * MEMBERS + first_member
            if tl.atomic_add(arrived + first_row * HEADS + first_head, 1) == shares - 1:
                _join(
                    sums, scales, (index - share) * HEADS + first_head, shares,
                    output + (first_row * HEADS + first_head) * VALUE_WIDTH, MEMBERS - first_member,
                    HEADS, LIVE_HEADS, VALUE_WIDTH, VALUE_PADDED,
                )
        else:
            target = output + (row * HEADS + head)[:, None] * VALUE_WIDTH + to
            tl.store(target, summed / tl.where(live, total, 1.0)[:, None], wanted)


@triton.jit
def _read(
    asked, keys, values, table, low, high, asked_at, peak, total, summed, at, to,
    MASKED: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    KEYS: tl.constexpr, BLOCK: tl.constexpr,
):
    """Adds the keys from `low` to `high`."""
    for base in range(low, high, KEYS):
        position = base + tl.arange(0, KEYS)
        # Any other cell may hold a NaN.
        filled = position < high if MASKED else tl.full([KEYS], True, tl.int1)
        page = tl.load(table + position // BLOCK * STRIDE, filled, 0)
        place = ((page * BLOCK + position % BLOCK) * KEY_HEADS)[:, None]
        key = tl.load(keys + place * WIDTH + at, filled[:, None] & (at < WIDTH), 0.0)
        scores = tl.dot(asked, tl.trans(key), input_precision="ieee")
        if SOFTCAP > 0:
            # A tanh.
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFTCAP)) - 1) * (SOFTCAP / SCALE)
        if MASKED:
            behind = asked_at[:, None] - position[None, :]
            visible = behind >= 0
            if WINDOW > 0:
                visible = visible & (behind < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, shrink = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)
        wanted = filled[:, None] & (to < VALUE_WIDTH)
        value = tl.load(values + place * VALUE_WIDTH + to, wanted, 0.0)
        summed *= shrink[:, None]
        summed = tl.dot(weights.to(value.dtype), value, summed, input_precision="ieee")
    return peak, total, summed


@triton.jit
def _join(
    sums, scales, first_slot, shares, output, heads,
    HEADS: tl.constexpr, LIVE_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):
    """Adds up a single's shares in their own order, whichever program came last."""
    AT_ONCE: tl.constexpr = 32 // LIVE_HEADS
    member, at = tl.arange(0, LIVE_HEADS), tl.arange(0, PADDED)
    peak = tl.full([LIVE_HEADS], -1e30, tl.float32)
    total = tl.zeros([LIVE_HEADS], tl.float32)
    summed = tl.zeros([LIVE_HEADS, PADDED], tl.float32)
    for base in range(0, shares, AT_ONCE):
        share = base + tl.arange(0, AT_ONCE)[:, None]
        slot = first_slot + share * HEADS + member[None, :]
        used = (share < shares) & (member[None, :] < heads)
        # Past this multiprocessor's own cache, since others wrote them.
        peaks = tl.load(scales + 2 * slot, used, -1e30, cache_modifier=".cg")
        totals = tl.load(scales + 2 * slot + 1, used, 0.0, cache_modifier=".cg")
        source, wanted = sums + slot[:, :, None] * WIDTH + at, used[:, :, None] & (at < WIDTH)
        parts = tl.load(source, wanted, 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        weights, shrink = tl.exp2(peaks - new_peak[None, :]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * shrink + tl.sum(totals * weights, 0)
        summed = summed * shrink[:, None] + tl.sum(parts * weights[:, :, None], 0)
    live = member < heads
    result = summed / tl.where(live, total, 1.0)[:, None]
    tl.store(output + member[:, None] * WIDTH + at, result, live[:, None] & (at < WIDTH))
# fmt: on
