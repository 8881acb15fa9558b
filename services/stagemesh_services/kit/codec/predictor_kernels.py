"""The code predictor's operations as Triton kernels: five for a layer, and one for a draw."""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import torch
import triton
import triton.language as tl

# From here on, cuBLAS adds to a residual more quickly.
_FEW_ROWS = 16


def _tile(count: int, adds: bool) -> tuple[int, int, int, int]:
    """Rows, columns, depth and stages. The tiles are small, so that the whole GPU reads weights."""
    if adds:
        return _FEW_ROWS, 16, 256, 4
    return (64, 32, 128, 3) if count <= 64 else (64, 64 if count <= 128 else 128, 64, 4)


def product(
    rows: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float = 0.0,
    gated: bool = False,
    add_to: torch.Tensor | None = None,
) -> torch.Tensor:
    """As the predictor's own `_product`."""
    (count, reads), writes = rows.shape, len(weight) // (1 + gated)
    if add_to is not None and count > _FEW_ROWS:
        return add_to.addmm_(rows, weight.T)
    output = rows.new_empty(count, writes) if add_to is None else add_to
    lanes, columns, depth, stages = _tile(count, add_to is not None)
    _product[triton.cdiv(count, lanes), triton.cdiv(writes, columns)](
        *(rows, weight, output, count, rows.stride(0), epsilon, gated, add_to is not None),
        *(reads, writes, lanes, columns, depth if rows.itemsize == 2 else 32),
        num_stages=stages,
    )
    return output


def pick(logits: torch.Tensor, draws: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    """As the kit's `pick`."""
    count, size = logits.shape
    codes, top_k = logits.new_empty(count, dtype=torch.long), min(top_k, size)
    _pick[(count,)](
        *(logits, draws, codes, draws.stride(0), top_p, size, triton.next_power_of_2(size)),
        *(top_k, triton.next_power_of_2(top_k)),
        num_warps=8,
    )
    return codes


def attend(
    heads: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    cache: torch.Tensor,
    start: int,
    epsilon: float,
) -> torch.Tensor:
    """As the predictor's own `_attend`."""
    requests, count, every, width = heads.shape
    _, _, groups, keys, _ = cache.shape
    queries = every - 2 * keys
    output = heads.new_empty(requests, count, queries * width)
    for at in range(count):  # in turn, since each reads what the one before has stored
        _attend[requests, queries](
            *(heads, cos, sin, cache[0], cache[1], output, count, at, start + at, epsilon),
            *(queries, keys, width, triton.next_power_of_2(width)),
            *(groups, triton.next_power_of_2(groups)),
            num_warps=1,
        )
    return output


def try_out(device: torch.device) -> None:
    heads = torch.zeros(1, 1, 3, 16, device=device)
    attend(heads, heads, heads, heads.new_zeros(2, 1, 2, 1, 16), 0, 1e-6)
    pick(heads[0, 0], heads[0, 0, :, 0], 2, 1.0)
    rows = torch.zeros(256, 1024, dtype=torch.float16, device=device)
    product(rows, rows, 1e-6, gated=True)  # The largest tiles, which not every GPU has room for.


# fmt: off
@triton.jit(do_not_specialize=["count"])
def _product(
    rows, weight, output, count, stride, epsilon, GATED: tl.constexpr, ADDS: tl.constexpr,
    READS: tl.constexpr, WRITES: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):
    row = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    result, up = tl.zeros([LANES, COLUMNS], tl.float32), tl.zeros([LANES, COLUMNS], tl.float32)
    for start in range(0, READS, DEPTH):
        at = start + tl.arange(0, DEPTH)
        live, inside = (row < count) & (at < READS)[None, :], (at < READS)[:, None]
        given = tl.load(rows + row * stride + at[None, :], live, 0.0)
        part, inside = weight + column * READS + at[:, None], inside & (column < WRITES)
        result = tl.dot(given, tl.load(part, inside, 0.0), result, input_precision="ieee")
        if GATED:
            second = tl.load(part + WRITES * READS, inside, 0.0)
            up = tl.dot(given, second, up, input_precision="ieee")
    target, wanted = output + row * WRITES + column, (row < count) & (column < WRITES)
    if ADDS:
        result += tl.load(target, wanted, 0.0)
    else:
        # The norm is a factor for each row, so it can follow the product. It reads the rows again:
        # Triton gives a tile with a second use too few buffers, so its product races a load.
        squares = tl.zeros([LANES, DEPTH], tl.float32)
        for start in tl.static_range(0, READS, DEPTH):
            span = start + tl.arange(0, DEPTH)[None, :]
            again = tl.load(rows + row * stride + span, (row < count) & (span < READS), 0.0)
            squares += again.to(tl.float32) * again.to(tl.float32)
        factor = tl.rsqrt(tl.sum(squares, 1) / READS + epsilon)[:, None]
        result *= factor
        if GATED:
            result *= tl.sigmoid(result) * up * factor
    tl.store(target, result, wanted)


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["draws"])
def _pick(
    logits, draws, codes, stride, top_p, SIZE: tl.constexpr, PADDED: tl.constexpr,
    TOP: tl.constexpr, TOP_PADDED: tl.constexpr,
):
    row, at, rank = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, TOP_PADDED)
    scores = tl.load(logits + row * SIZE + at, at < SIZE, float("-inf")).to(tl.float32)
    best = tl.topk(scores, TOP_PADDED)
    weights = tl.where(rank < TOP, tl.exp(best - tl.max(best)), 0.0)
    sums = tl.cumsum(weights / tl.sum(weights), 0)
    kept = tl.min(tl.where(sums < top_p, tl.max(sums), sums))
    chosen = tl.sum((sums < tl.load(draws + row * stride) * kept).to(tl.int32))
    score = tl.max(tl.where(rank == tl.minimum(chosen, TOP - 1), best, float("-inf")))
    # Equal scores, which 16 bits make common, rank in the order of their codes.
    ranks = tl.sum((best > score).to(tl.int32)) + tl.cumsum((scores == score).to(tl.int32), 0)
    tl.store(codes + row, tl.minimum(tl.sum((ranks <= chosen).to(tl.int32)), SIZE - 1))


@triton.jit
def _turned(head, cos, sin, at, EPSILON: tl.constexpr, WIDTH: tl.constexpr):
    inside = at < WIDTH
    own = tl.load(head + at, inside, 0.0).to(tl.float32)
    other = tl.load(head + (at + WIDTH // 2) % WIDTH, inside, 0.0).to(tl.float32)
    result = own * tl.load(cos + at, inside, 0.0).to(tl.float32)
    result += other * tl.load(sin + at, inside, 0.0).to(tl.float32)
    return result * tl.rsqrt(tl.sum(own * own, 0) / WIDTH + EPSILON)


@triton.jit(do_not_specialize=["count", "offset", "position"])
def _attend(
    heads, cos, sin, keys, values, output, count, offset, position, EPSILON: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    GROUPS: tl.constexpr, GROUPS_PADDED: tl.constexpr,
):
    request, head, at = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    row, key_head = request * count + offset, head // (QUERIES // KEYS)
    source, turns = heads + row * (QUERIES + 2 * KEYS) * WIDTH, position * (QUERIES + KEYS) * WIDTH
    own, inside = head * WIDTH, at < WIDTH
    query = _turned(source + own, cos + turns + own, sin + turns + own, at, EPSILON, WIDTH)
    own = (QUERIES + key_head) * WIDTH
    key = _turned(source + own, cos + turns + own, sin + turns + own, at, EPSILON, WIDTH)
    value = tl.load(source + own + KEYS * WIDTH + at, inside, 0.0).to(tl.float32)

    group = tl.arange(0, GROUPS_PADDED)[:, None]
    first = (request * GROUPS * KEYS + key_head) * WIDTH + at
    cells, earlier = first[None, :] + group * KEYS * WIDTH, (group < position) & inside[None, :]
    all_keys = tl.load(keys + cells, earlier, 0.0).to(tl.float32)
    all_values = tl.load(values + cells, earlier, 0.0).to(tl.float32)
    all_keys = tl.where(group == position, key[None, :], all_keys)
    all_values = tl.where(group == position, value[None, :], all_values)
    if head % (QUERIES // KEYS) == 0:
        tl.store(keys + first + position * KEYS * WIDTH, key, inside)
        tl.store(values + first + position * KEYS * WIDTH, value, inside)

    scores = tl.sum(all_keys * query[None, :], 1)[:, None] * WIDTH**-0.5
    scores = tl.where(group <= position, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores))
    result = tl.sum(all_values * weights, 0) / tl.sum(weights)
    tl.store(output + (row * QUERIES + head) * WIDTH + at, result, inside)
# fmt: on
