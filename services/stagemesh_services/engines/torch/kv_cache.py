"""The keys and values of every sequence, in one pool of fixed-size blocks.

Where most layers see only a window, the layers form equal groups that use the same tables, and a
block holds its tokens for one group. A sequence's own blocks are the first group's, which has the
layers that see everything. Each has a page, which is another block, for every other group, but only
for as long as a window may reach it.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

BLOCK_TOKENS = 16
_MOST_GROUPS = 8


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Layer(NamedTuple):
    # Each [cells, heads, width].
    keys: torch.Tensor
    values: torch.Tensor
    group: int


class KVCache:
    """A cell holds one token. Cell `c` belongs to block `c // BLOCK_TOKENS`."""

    def __init__(self, blocks: int, like: KVCache | None = None, groups: int = 1) -> None:
        """With `like`, a cache that has been used, tables of one shape are parts of one tensor."""
        self.blocks, self.groups = blocks, groups
        self._windows: list[int | None] = list(like._windows) if like else []
        # The longest in any group but the first.
        self.window = like.longest_window if like and groups > 1 else 0
        # For each block, where every group keeps its tokens.
        self.pages = np.arange(blocks).repeat(groups).reshape(blocks, groups)
        self._states: torch.Tensor | None = None
        layers: list[Layer] = like._layers if like else []
        size = -(-len(layers) // groups)
        tables = [each for layer in layers[:size] for each in layer[:2]]
        forms = list(map(_form, tables))
        pools = {
            form: tables[forms.index(form)].new_empty(count, blocks * BLOCK_TOKENS, *form[0])
            for form, count in Counter(forms).items()
        }
        # Each is [tables, cells, heads, width], so that a copy is one launch for all the layers.
        self._pools = list(pools.values())
        parts = {form: iter(pool) for form, pool in pools.items()}
        own = [next(parts[form]) for form in forms]
        order = sorted(range(len(layers)), key=lambda at: groups > 1 and bool(self._windows[at]))
        places = [divmod(order.index(at), size) for at in range(len(layers))]
        self._layers: list[Layer] = [Layer(own[2 * at], own[2 * at + 1], n) for n, at in places]

    def layer(
        self, index: int, key: torch.Tensor, value: torch.Tensor, window: int | None = None
    ) -> Layer:
        """Its tables take their shape from the first rows, which no config field gives reliably."""
        if index == len(self._layers):
            cells = self.blocks * BLOCK_TOKENS
            keys, values = (each.new_empty(cells, *each.shape[1:]) for each in (key, value))
            self._layers.append(Layer(keys, values, 0))
            self._windows.append(window)
            self._pools += [keys[None], values[None]]
        return self._layers[index]

    @property
    def block_bytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools) // self.blocks

    @property
    def longest_window(self) -> int:
        return max(filter(None, self._windows), default=0)

    def grouped(self) -> tuple[int, int]:
        """How many groups its layers can form, and the bytes of a block then."""
        count = len(self._layers)
        are_alike = len({(_form(keys), _form(values)) for keys, values, _ in self._layers}) == 1
        most = min(count // max(1, self._windows.count(None)), _MOST_GROUPS) if are_alike else 1
        size = -(-count // most)
        return -(-count // size), self.block_bytes * size // count

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        for read, written in self.pages[[source, target]].T.tolist():
            for pool in self._pools:
                pool[:, _cells(written)] = pool[:, _cells(read)]
        if self._states is not None:
            self._states[_cells(target)] = self._states[_cells(source)]

    @torch.inference_mode()
    def keep_states(self, cells: list[int], states: torch.Tensor) -> None:
        """Keeps the hidden states that the stage sends on, for requests that will skip the cells.

        They are on the host, so that they take no room from keys and values.
        """
        self.table_for(states).index_copy_(0, torch.tensor(cells), states)

    def table_for(self, states: torch.Tensor) -> torch.Tensor:
        shape, table = (self.blocks * BLOCK_TOKENS, states.shape[1]), self._states
        if table is None or (table.shape, table.dtype) != (shape, states.dtype):
            table = self._states = states.new_empty(shape)
        return table

    def states(self, cells: list[int]) -> torch.Tensor:
        assert self._states is not None
        return self._states.index_select(0, torch.tensor(cells))


def cells_of(blocks: list[int], start: int, end: int) -> list[int]:
    """Where a sequence's positions from `start` to `end` are."""
    return [
        blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in range(start, end)
    ]


def _cells(block: int) -> slice:
    return slice(block * BLOCK_TOKENS, (block + 1) * BLOCK_TOKENS)


def _form(table: torch.Tensor) -> tuple[Any, ...]:
    return table.shape[1:], table.dtype, table.device
