"""The keys and values of every sequence, in one pool of fixed-size blocks."""

from __future__ import annotations

from collections import Counter

import torch

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class KVCache:
    """A cell holds one token. Cell `c` belongs to block `c // BLOCK_TOKENS`."""

    def __init__(self, blocks: int, like: KVCache | None = None) -> None:
        """With `like`, a cache that has been used, tables of one shape are parts of one tensor."""
        self.blocks = blocks
        self._states: torch.Tensor | None = None
        tables = [each for layer in like._layers for each in layer] if like else []
        forms = [(each.shape[1:], each.dtype, each.device) for each in tables]
        pools = {
            form: tables[forms.index(form)].new_empty(count, blocks * BLOCK_TOKENS, *form[0])
            for form, count in Counter(forms).items()
        }
        # Each is [tables, cells, heads, width], so that a copy is one launch for all the layers.
        self._pools = list(pools.values())
        parts = {form: iter(pool) for form, pool in pools.items()}
        own = [next(parts[form]) for form in forms]
        self._layers: list[tuple[torch.Tensor, ...]] = list(zip(own[::2], own[1::2], strict=True))

    def layer(self, index: int, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """A layer's keys and values, each [cells, heads, width].

        They take their shape from the first rows stored, which no config field gives reliably.
        """
        if index == len(self._layers):
            cells = self.blocks * BLOCK_TOKENS
            self._layers.append(
                (key.new_empty(cells, *key.shape[1:]), value.new_empty(cells, *value.shape[1:]))
            )
            self._pools += [each[None] for each in self._layers[index]]
        return self._layers[index]

    @property
    def block_bytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self._layers) // self.blocks

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        for pool in self._pools:
            pool[:, _cells(target)] = pool[:, _cells(source)]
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
