"""The keys and values of every sequence, in one pool of fixed-size blocks."""

from __future__ import annotations

import torch

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class KVCache:
    """A cell holds one token. Cell `c` belongs to block `c // BLOCK_TOKENS`."""

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self._layers: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._states: torch.Tensor | None = None

    def layer(
        self, index: int, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's keys and values, each [cells, heads, width].

        They take their shape from the first rows stored, which no config field gives reliably.
        """
        if index == len(self._layers):
            cells = self.blocks * BLOCK_TOKENS
            self._layers.append(
                (key.new_empty(cells, *key.shape[1:]), value.new_empty(cells, *value.shape[1:]))
            )
        return self._layers[index]

    @property
    def block_bytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self._layers) // self.blocks

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        tables = [each for layer in self._layers for each in layer]
        # One launch for all the layers.
        torch._foreach_copy_(
            [each[_cells(target)] for each in tables], [each[_cells(source)] for each in tables]
        )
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
