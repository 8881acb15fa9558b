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
