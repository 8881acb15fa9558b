"""SiLU-gated experts for many rows: each expert multiplies only the rows that chose it."""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Tile(NamedTuple):
    """What one program multiplies, and how."""

    lanes: int
    columns: int
    depth: int
    warps: int
    stages: int


def _tiles(pairs_each: float, itemsize: int) -> tuple[Tile, Tile]:
    """For the two products, by how many rows an expert gets on average."""
    if itemsize > 2:
        return Tile(32, 32, 32, 4, 2), Tile(32, 32, 32, 4, 2)
    if pairs_each <= 8:
        return Tile(16, 64, 128, 4, 3), Tile(16, 64, 128, 4, 3)
    if pairs_each <= 56:
        return Tile(64, 64, 64, 4, 3), Tile(64, 128, 64, 4, 3)
    return Tile(128, 64, 64, 8, 3), Tile(128, 128, 64, 8, 3)


def grouped_experts(
    states: torch.Tensor,
    chosen: torch.Tensor,
    shares: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
) -> torch.Tensor:
    """A pair is a row with one of its experts. No row chooses an expert twice."""
    (rows, top), (count, width, inner) = chosen.shape, down.shape
    states, chosen, shares = states.contiguous(), chosen.contiguous(), shares.contiguous()
    members = chosen.new_empty(count, rows, dtype=torch.int32)
    sizes = chosen.new_empty(count, dtype=torch.int32)
    _gather[(count,)](chosen, members, sizes, rows, top, 2048, num_warps=8)
    tiles = _tiles(rows * top / count, states.itemsize)
    products = zip((gate_up, down), (width, inner), (inner, width), tiles, strict=True)
    for weights, reads, writes, tile in products:
        output = states.new_empty(rows, top, writes)
        slots = min(rows * top, rows * top // tile.lanes + count)
        _multiply[triton.cdiv(writes, tile.columns), slots](
            *(states, weights, members, sizes, shares, output, rows),
            *(count, triton.next_power_of_2(count), top, reads, writes, weights is gate_up),
            *(tile.lanes, tile.columns, tile.depth),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        states = output
    return states.sum(dim=1)


# fmt: off
@triton.jit(do_not_specialize=["rows"])
def _gather(chosen, members, sizes, rows, TOP: tl.constexpr, BLOCK: tl.constexpr):
    """Lists one expert's pairs."""
    expert, size = tl.program_id(0), 0
    for base in range(0, rows * TOP, BLOCK):
        pair = base + tl.arange(0, BLOCK)
        own = (tl.load(chosen + pair, pair < rows * TOP, -1) == expert).to(tl.int32)
        place = size + tl.cumsum(own, 0) - 1
        tl.store(members + expert * rows + place, pair, (own > 0) & (place < rows))
        size += tl.sum(own, 0)
    tl.store(sizes + expert, tl.minimum(size, rows))


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    states, weights, members, sizes, shares, output, rows,
    COUNT: tl.constexpr, PADDED: tl.constexpr, TOP: tl.constexpr,
    READS: tl.constexpr, WRITES: tl.constexpr, GATED: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):
    """A slot is up to LANES pairs of one expert. The slots after the last expert's do nothing."""
    slot, each = tl.program_id(1), tl.arange(0, PADDED)
    slots = (tl.load(sizes + each, each < COUNT, 0) + LANES - 1) // LANES
    is_before = tl.cumsum(slots, 0) <= slot
    expert = tl.sum(is_before.to(tl.int32), 0)
    if expert < COUNT:
        place = (slot - tl.sum(tl.where(is_before, slots, 0), 0)) * LANES + tl.arange(0, LANES)
        live = place < tl.load(sizes + expert)
        pair = tl.load(members + expert * rows + place, live, 0).to(tl.int64)[:, None]
        column, at = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        if GATED:
            source = states + pair // TOP * READS + at[None, :]
            matrix = weights + expert.to(tl.int64) * 2 * WRITES * READS
        else:
            source = states + pair * READS + at[None, :]
            matrix = weights + expert.to(tl.int64) * WRITES * READS
        matrix += (column % WRITES)[None, :] * READS + at[:, None]
        result = tl.zeros([LANES, COLUMNS], tl.float32)
        up = tl.zeros([LANES, COLUMNS], tl.float32)
        for base in range(0, READS, DEPTH):
            inside = at < READS - base
            given = tl.load(source + base, live[:, None] & inside[None, :], 0.0)
            part = tl.load(matrix + base, inside[:, None], 0.0)
            result = tl.dot(given, part, result, input_precision="ieee")
            if GATED:
                part = tl.load(matrix + WRITES * READS + base, inside[:, None], 0.0)
                up = tl.dot(given, part, up, input_precision="ieee")
        if GATED:
            result = result * tl.sigmoid(result) * up
        else:
            result = result * tl.load(shares + pair).to(tl.float32)
        wanted = live[:, None] & (column < WRITES)[None, :]
        tl.store(output + pair * WRITES + column[None, :], result, wanted)
# fmt: on
