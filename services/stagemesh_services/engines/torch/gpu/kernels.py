"""Triton kernels that each do the work of many small ones. They compute in float32."""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import torch
import triton
import triton.language as tl

# Each expert in use multiplies every row, which is free only while reading it takes longer.
MOST_EXPERT_ROWS = 16
# Narrow rows share a program up to this many numbers, or a prompt would start tens of thousands.
_SHARED_NUMBERS = 1024
_GATED_COLUMNS = 2048
_PRODUCT_NUMBERS, _PRODUCT_DEPTH = 4096, 2048
_MASKED_COLUMNS = 4096


def rms_norm(states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    width = states.shape[-1]
    grouped = states.reshape(-1, *states.shape[-2:]) if states.dim() > 1 else states[None, None]
    if grouped.stride(2) != 1:
        grouped = grouped.contiguous()
    output, rows = states.new_empty(states.shape), states.numel() // width
    padded, together = _shared(width)
    _rms_norm[(triton.cdiv(rows, together),)](
        *(grouped, None, None, weight, output, rows, grouped.shape[1], *grouped.stride()[:2]),
        *(epsilon, width, padded, together),
    )
    return output


def add_rms_norm(
    states: torch.Tensor, added: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of two tensors of one shape, and its norm."""
    width, total, output = states.shape[-1], *(states.new_empty(states.shape) for _ in range(2))
    (padded, together), rows = _shared(width), states.numel() // width
    _rms_norm[(triton.cdiv(rows, together),)](
        *(states.contiguous(), added.contiguous(), total, weight, output, rows, rows, 0, width),
        *(epsilon, width, padded, together),
    )
    return total, output


def linear(
    states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """As torch's. For one row, plain sums read the weights faster than cuBLAS's tiles do."""
    writes, reads = weight.shape
    is_plain = weight.is_contiguous() and states.is_contiguous() and states.dtype == weight.dtype
    if not (is_plain and states.numel() == states.shape[-1] == reads):
        return torch.nn.functional.linear(states, weight, bias)
    output = states.new_empty(*states.shape[:-1], writes)
    depth = min(triton.next_power_of_2(reads), _PRODUCT_DEPTH)
    columns = _PRODUCT_NUMBERS // depth
    _one_row[(triton.cdiv(writes, columns),)](
        states, weight, bias, output, reads, writes, columns, depth
    )
    return output


def gated(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`."""
    width, output = gate.shape[-1], gate.new_empty(gate.shape)
    gate, up = (each.reshape(-1, width) for each in (gate, up))
    _gated[len(gate), triton.cdiv(width, _GATED_COLUMNS)](
        gate, up, output, *gate.stride(), *up.stride(), width, _GATED_COLUMNS
    )
    return output


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotary embedding by halves. Takes [batch, heads, rows, width] and [batch, rows, width]."""
    batch, heads, rows, width = query.shape
    key_heads = key.shape[1]
    output = query.new_empty(batch, rows, heads + key_heads, width)
    cos, sin = (each.expand(batch, rows, width).contiguous() for each in (cos, sin))
    padded, together = _shared(width // 2)
    _rotate[batch * rows, triton.cdiv(heads, together) + triton.cdiv(key_heads, together)](
        *(query, key, cos, sin, output, rows, *query.stride()[:3], *key.stride()[:3]),
        *(heads, key_heads, width, padded, together),
    )
    output = output.transpose(1, 2)
    return output[:, :heads], output[:, heads:]


def _shared(width: int) -> tuple[int, int]:
    """The width as a power of two, and how many such rows a program takes."""
    padded = triton.next_power_of_2(width)
    return padded, max(1, _SHARED_NUMBERS // padded)


def route(logits: torch.Tensor, top: int, normalise: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The `top` largest of each row's softmax, and where they are."""
    rows, count = logits.shape
    shares, chosen = logits.new_empty(rows, top), logits.new_empty(rows, top, dtype=torch.long)
    padded = triton.next_power_of_2(count)
    _route[(rows,)](logits, shares, chosen, count, padded, top, normalise, num_warps=1)
    return shares, chosen


def experts(
    states: torch.Tensor,
    chosen: torch.Tensor,
    shares: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
) -> torch.Tensor:
    """A mixture of SiLU-gated experts, for a few rows. It reads each chosen expert once."""
    (rows, top), (count, width, inner) = chosen.shape, down.shape
    states, chosen, shares = states.contiguous(), chosen.contiguous(), shares.contiguous()
    slots, columns, depth = min(rows * top, count), 32, 128 if states.itemsize == 2 else 32
    for weights, reads, writes in ((gate_up, width, inner), (down, inner, width)):
        output = states.new_empty(rows, top, writes)
        _experts[triton.cdiv(writes, columns), slots](
            *(states, weights, chosen, shares, output, rows, count, top),
            *(triton.next_power_of_2(top), reads, writes, weights is gate_up),
            *(MOST_EXPERT_ROWS, columns, depth),
        )
        states = output
    return states.sum(dim=1)


def restrict(logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
    """In each of `rows`, rules out the columns whose bit in its int32 mask is clear or missing."""
    width = logits.shape[1]
    _restrict[triton.cdiv(width, _MASKED_COLUMNS), len(rows)](
        logits, rows, masks, masks.shape[1], width, _MASKED_COLUMNS
    )


# fmt: off
@triton.jit(do_not_specialize=["rows", "members"])
def _rms_norm(
    states, added, total, weight, output, rows, members, group_stride, member_stride,
    EPSILON: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
):
    row, at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    group, member = (row // members).to(tl.int64), (row % members).to(tl.int64)
    source, inside = states + group * group_stride + member * member_stride, at < WIDTH
    wanted, place = (row < rows) & inside, row.to(tl.int64) * WIDTH + at
    values = tl.load(source + at, wanted, 0.0).to(tl.float32)
    if added is not None:
        rounded = (values + tl.load(added + place, wanted, 0.0)).to(total.dtype.element_ty)
        tl.store(total + place, rounded, wanted)
        values = rounded.to(tl.float32)
    factors = tl.load(weight + at, inside, 0.0).to(tl.float32)
    values = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + EPSILON)
    tl.store(output + place, values * factors, wanted)


@triton.jit
def _one_row(
    states, weight, bias, output,
    READS: tl.constexpr, WRITES: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    live, rows = column < WRITES, weight + column[:, None].to(tl.int64) * READS
    sums = tl.zeros([COLUMNS, DEPTH], tl.float32)
    for base in range(0, READS, DEPTH):
        at = base + tl.arange(0, DEPTH)[None, :]
        part = tl.load(rows + at, live[:, None] & (at < READS), 0.0, eviction_policy="evict_first")
        sums += part.to(tl.float32) * tl.load(states + at, at < READS, 0.0).to(tl.float32)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += tl.load(bias + column, live, 0.0)
    tl.store(output + column, result, live)


@triton.jit
def _gated(
    gate, up, output, gate_row, gate_column, up_row, up_column,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gates = tl.load(gate + row * gate_row + at * gate_column, at < WIDTH).to(tl.float32)
    ups = tl.load(up + row * up_row + at * up_column, at < WIDTH).to(tl.float32)
    tl.store(output + row * WIDTH + at, gates * tl.sigmoid(gates) * ups, at < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    query, key, cos, sin, output, rows,
    query_batch, query_head, query_row, key_batch, key_head, key_row,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    HALF_PADDED: tl.constexpr, TOGETHER: tl.constexpr,
):
    """A program takes some of one token's query heads, or some of its key heads."""
    HALF: tl.constexpr = WIDTH // 2
    QUERY_PARTS: tl.constexpr = (HEADS + TOGETHER - 1) // TOGETHER
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    batch, row, at = token // rows, token % rows, tl.arange(0, HALF_PADDED)[None, :]
    head = (part * TOGETHER + tl.arange(0, TOGETHER)[:, None]).to(tl.int64)
    if part < QUERY_PARTS:
        source = query + batch * query_batch + head * query_head + row * query_row
        live, place = head < HEADS, head
    else:
        head -= QUERY_PARTS * TOGETHER
        source = key + batch * key_batch + head * key_head + row * key_row
        live, place = head < KEY_HEADS, HEADS + head
    inside, angle = at < HALF, token * WIDTH + at
    left = tl.load(source + at, live & inside).to(tl.float32)
    right = tl.load(source + HALF + at, live & inside).to(tl.float32)
    target = output + (token * (HEADS + KEY_HEADS) + place) * WIDTH + at
    new = left * tl.load(cos + angle, inside) - right * tl.load(sin + angle, inside)
    tl.store(target, new, live & inside)
    new = right * tl.load(cos + HALF + angle, inside) + left * tl.load(sin + HALF + angle, inside)
    tl.store(target + HALF, new, live & inside)


@triton.jit
def _route(
    logits, shares, chosen,
    COUNT: tl.constexpr, PADDED: tl.constexpr, TOP: tl.constexpr, NORMALISE: tl.constexpr,
):
    row, at = tl.program_id(0), tl.arange(0, PADDED)
    scores = tl.load(logits + row * COUNT + at, at < COUNT, float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 0))
    # Ranked by their bits, so that a row of NaN also chooses TOP experts that exist.
    left = tl.where(at < COUNT, weights.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    rank = tl.full([PADDED], TOP, tl.int32)
    for place in tl.static_range(TOP):
        best = at == tl.argmax(left, 0)
        rank, left = tl.where(best, place, rank), tl.where(best, -1, left)
    if NORMALISE:
        weights = tl.where(rank < TOP, weights, 0.0)
    tl.store(shares + row * TOP + rank, weights / tl.sum(weights, 0), rank < TOP)
    tl.store(chosen + row * TOP + rank, at, rank < TOP)


@triton.jit(do_not_specialize=["rows"])
def _experts(
    states, weights, chosen, shares, output, rows,
    COUNT: tl.constexpr, TOP: tl.constexpr, TOP_PADDED: tl.constexpr,
    READS: tl.constexpr, WRITES: tl.constexpr, GATED: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):
    """A pair is a row with one of its experts. A slot is an expert, or a pair if they are fewer."""
    NONE: tl.constexpr = LANES * TOP
    slot, row, rank = tl.program_id(1), tl.arange(0, LANES), tl.arange(0, TOP_PADDED)[None, :]
    by_pair = rows * TOP < COUNT
    expert = tl.where(by_pair, tl.load(chosen + slot), slot).to(tl.int64)
    pairs = row[:, None] * TOP + rank
    picks = tl.load(chosen + pairs, (row[:, None] < rows) & (rank < TOP), -1)
    pair = tl.min(tl.where(picks == expert, pairs, NONE), 1)
    first = tl.min(pair, 0)
    if tl.where(by_pair, first == slot, first < NONE):
        live, column = (pair < NONE)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        inside = column[None, :] < WRITES
        if GATED:
            source = states + row[:, None] * READS
            matrix = weights + (expert * 2 * WRITES + column[None, :]) * READS
        else:
            source = states + pair[:, None] * READS
            matrix = weights + (expert * WRITES + column[None, :]) * READS
        result = tl.zeros([LANES, COLUMNS], tl.float32)
        up = tl.zeros([LANES, COLUMNS], tl.float32)
        for base in range(0, READS, DEPTH):
            at = base + tl.arange(0, DEPTH)
            given = tl.load(source + at[None, :], live & (at[None, :] < READS), 0.0)
            wanted = inside & (at[:, None] < READS)
            part = tl.load(matrix + at[:, None], wanted, 0.0)
            result = tl.dot(given, part, result, input_precision="ieee")
            if GATED:
                part = tl.load(matrix + WRITES * READS + at[:, None], wanted, 0.0)
                up = tl.dot(given, part, up, input_precision="ieee")
        if GATED:
            result = result * tl.sigmoid(result) * up
        else:
            result = result * tl.load(shares + pair[:, None], live, 0.0).to(tl.float32)
        tl.store(output + pair[:, None] * WRITES + column[None, :], result, live & inside)


@triton.jit(do_not_specialize=["words"])
def _restrict(logits, rows, masks, words, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    index, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    word = tl.load(masks + index * words + at // 32, at // 32 < words, 0)
    ruled_out = ((word >> (at % 32)) & 1) == 0
    tl.store(logits + tl.load(rows + index) * WIDTH + at, float("-inf"), ruled_out & (at < WIDTH))
# fmt: on
