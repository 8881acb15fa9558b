"""The vision encoder's rotation and attention as Triton kernels.

With a mask and heads 72 wide, torch's attention takes as long as all the rest of a layer.
"""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import torch
import triton
import triton.language as tl


def attend(
    joined: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    """As the encoder's own `_attend`, on contiguous tensors. It changes `joined`."""
    batch, rows, _, heads, width = joined.shape
    output = joined.new_empty(batch, rows, heads * width)
    # A product's sides are powers of two, so a head is read as two parts.
    main = max(16, 1 << width.bit_length() - 1)
    rest = max(16, triton.next_power_of_2(width - main)) if width > main else 0
    with torch.cuda.device_of(joined):
        _turn[batch * rows, 2](
            *(joined, cos, sin, heads, width),
            *(triton.next_power_of_2(heads), triton.next_power_of_2(width // 2)),
        )
        _attend[triton.cdiv(rows, 64), heads, batch](
            *(joined, lengths, output, rows, heads, width, main, rest),
            *(64, 64 if joined.itemsize == 2 else 16),
        )
    return output


def try_out(device: torch.device) -> None:
    joined = torch.zeros(1, 1, 3, 1, 16, device=device)
    attend(joined, joined, joined, torch.ones(1, dtype=torch.long, device=device))


# fmt: off
@triton.jit
def _turn(
    joined, cos, sin, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    HEADS_PADDED: tl.constexpr, HALF_PADDED: tl.constexpr,
):
    HALF: tl.constexpr = WIDTH // 2
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_PADDED)[None, :]
    head = tl.arange(0, HEADS_PADDED)[:, None]
    first = joined + ((row * 3 + tl.program_id(1)) * HEADS + head) * WIDTH + at
    inside, turn = (head < HEADS) & (at < HALF), row * WIDTH + at
    left, right = tl.load(first, inside), tl.load(first + HALF, inside)
    new = left * tl.load(cos + turn, at < HALF) + right * tl.load(sin + turn, at < HALF)
    tl.store(first, new, inside)
    turn += HALF
    new = right * tl.load(cos + turn, at < HALF) + left * tl.load(sin + turn, at < HALF)
    tl.store(first + HALF, new, inside)


@triton.jit(do_not_specialize=["rows"])
def _attend(
    joined, lengths, output, rows, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):
    STRIDE: tl.constexpr = HEADS * WIDTH
    item, head = tl.program_id(2).to(tl.int64), tl.program_id(1)
    length = tl.load(lengths + item).to(tl.int32)
    row = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    source, live = joined + item * rows * 3 * STRIDE + head * WIDTH, (row < rows)[:, None]
    main, queries = tl.arange(0, MAIN)[None, :], source + row[:, None] * 3 * STRIDE
    query = tl.load(queries + main, live & (main < WIDTH), 0.0)
    sums = tl.zeros([QUERIES, MAIN], tl.float32)
    if REST:
        rest = MAIN + tl.arange(0, REST)[None, :]
        query_rest = tl.load(queries + rest, live & (rest < WIDTH), 0.0)
        sums_rest = tl.zeros([QUERIES, REST], tl.float32)
    best, total = tl.full([QUERIES], float("-inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    for start in range(0, length, KEYS):
        at = start + tl.arange(0, KEYS)
        keys, is_real = source + STRIDE + at[:, None] * 3 * STRIDE, (at < length)[:, None]
        key = tl.load(keys + main, is_real & (main < WIDTH), 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if REST:
            key_rest = tl.load(keys + rest, is_real & (rest < WIDTH), 0.0)
            scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
        scores *= 1.4426950409 * WIDTH**-0.5  # for `exp2`
        scores = tl.where((at < length)[None, :], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * kept + tl.sum(weights, 1)
        weights = weights.to(query.dtype)
        value = tl.load(keys + STRIDE + main, is_real & (main < WIDTH), 0.0)
        sums = tl.dot(weights, value, sums * kept[:, None], input_precision="ieee")
        if REST:
            value_rest = tl.load(keys + STRIDE + rest, is_real & (rest < WIDTH), 0.0)
            sums_rest *= kept[:, None]
            sums_rest = tl.dot(weights, value_rest, sums_rest, input_precision="ieee")
    target = output + (item * rows + row[:, None]) * STRIDE + head * WIDTH
    tl.store(target + main, sums / total[:, None], live & (main < WIDTH))
    if REST:
        tl.store(target + rest, sums_rest / total[:, None], live & (rest < WIDTH))
# fmt: on
