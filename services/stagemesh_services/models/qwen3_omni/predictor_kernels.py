"""The code predictor's attention as one Triton kernel, in the place of ten small ones."""

# Triton reads the annotations of a kernel itself.
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import torch
import triton
import triton.language as tl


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


# fmt: off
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
