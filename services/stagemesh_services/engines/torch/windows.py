"""The pages that sliding-window layers have for a block: who holds them, and what they allow."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stagemesh_services.engines.torch.job import Sequence
from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS, blocks_for


class Reach(NamedTuple):
    """A step reads `window` positions up to each of its own, of which it has `piece` at most."""

    window: int
    piece: int
    # The pages that a block needs, besides itself, while it is within reach.
    parts: int

    def blocks_for(self, tokens: int) -> int:
        """The most that a sequence of this length holds at once."""
        own = blocks_for(tokens)
        return own + self.parts * min(own, blocks_for(self.window - 1 + self.piece) + 1)

    def tokens_in(self, blocks: int) -> int:
        """The longest sequence that always fits."""
        near = blocks_for(self.window - 1 + self.piece) + 1
        return BLOCK_TOKENS * max(blocks // (1 + self.parts), blocks - self.parts * near)


class Windows:
    """Writes `pages`, a cache's. It shares the lists of the `empty` and the `spare` with its owner.

    Pages that nobody holds are spare, as `~block`, so they too outlast their holders: a later
    sequence can start from a position only while the window before it still has its pages.
    """

    def __init__(
        self, pages: np.ndarray, reach: Reach, empty: list[int], spare: OrderedDict[int, None]
    ) -> None:
        self._pages, self._reach, self._empty, self._spare = pages, reach, empty, spare
        self.parts = reach.parts
        # By block. None if it has no pages.
        self._holders: list[int | None] = [None] * len(pages)
        self.spare_count = 0

    def has(self, block: int) -> bool:
        return self._holders[block] is not None

    def furthest(self, blocks: list[int], length: int) -> int:
        """The last position up to `length` that a sequence in `blocks` can go on from."""
        index = blocks_for(length) - 1
        while index >= self._first(length):
            if not self.has(blocks[index]):
                length = index * BLOCK_TOKENS
            index -= 1
        return length

    def slide(self, sequence: Sequence) -> int:
        """It holds the pages that its next step needs, and no others. Gives how many it lacks."""
        first, end = self._span(sequence)
        if (wanted := sequence.blocks[first:end]) != sequence.near:
            self._hold(sequence, list(filter(self.has, wanted)))
        return self.parts * (end - first - len(sequence.near))

    def fill(self, sequence: Sequence, take: Callable[[], int]) -> None:
        """Gives it the pages that `slide` found lacking."""
        for block in sequence.blocks[slice(*self._span(sequence))]:
            if not self.has(block):
                self._pages[block, 1:] = [take() for _ in range(self.parts)]
                self._holders[block] = 1
                sequence.near.append(block)

    def let_go(self, sequence: Sequence) -> None:
        self._hold(sequence, [])

    def hand_over(self, source: int, target: int) -> None:
        """For two blocks of the same tokens. Nobody holds the pages of `source`."""
        if self.has(source) and not self.has(target):
            self._pages[target, 1:] = self._pages[source, 1:]
            self._holders[source], self._holders[target] = None, 0
            self._spare[~target] = self._spare.pop(~source)

    def free(self, block: int) -> None:
        """Nobody holds its pages, if it has any."""
        if self.has(block):
            del self._spare[~block]
            self._holders[block] = None
            self.spare_count -= 1
            self._empty += self._pages[block, 1:].tolist()

    def _hold(self, sequence: Sequence, blocks: list[int]) -> None:
        old, sequence.near = sequence.near, blocks
        for block in set(blocks).difference(old):
            if not (holders := self._holders[block] or 0):
                del self._spare[~block]
                self.spare_count -= 1
            self._holders[block] = holders + 1
        for block in sorted(set(old).difference(blocks), key=old.index):
            self._holders[block] = holders = (self._holders[block] or 0) - 1
            if not holders:
                self._spare[~block] = None
                self.spare_count += 1

    def _span(self, sequence: Sequence) -> tuple[int, int]:
        end = min(len(sequence.tokens), sequence.cached + self._reach.piece)
        return self._first(sequence.cached), blocks_for(end)

    def _first(self, position: int) -> int:
        """The first block that a token there reads."""
        return max(0, position + 1 - self._reach.window) // BLOCK_TOKENS
