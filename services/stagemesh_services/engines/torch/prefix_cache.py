"""Who holds each block of the KV cache, and which start of a sequence it can stand for.

Computed blocks are filed in a tree, each under the block before it, by the names of its positions.
A filed block is never written again. It outlasts its holders, until its room is needed.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import numpy as np

from stagemesh_services.engines.interface import shared_start
from stagemesh_services.engines.torch.job import Sequence
from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS, blocks_for
from stagemesh_services.engines.torch.windows import Reach, Windows

Names = tuple[int, ...]
_ROOT = -1


class _Tree:
    """Tables by block, with a last row for the root.

    The garbage collector leaves alone what a worker made at load, and tuples of numbers. If filing
    made any other object, a collection would stop every stream while it visited a full cache.
    """

    def __init__(self, blocks: int) -> None:
        # Empty if it is not filed. Fewer than a block's where a sequence ended, and such a block is
        # only ever copied from.
        self.names: list[Names] = [()] * blocks
        self._parents = [_ROOT] * blocks
        # In the order of their names, so the closest to any names is next to where those would go.
        self._children: list[list[int]] = [[] for _ in range(blocks + 1)]

    def add(self, block: int, names: Names, parent: int) -> None:
        self.names[block], self._parents[block] = names, parent
        self._children[parent].insert(self._place(parent, names), block)

    def remove(self, block: int) -> None:
        assert not self._children[block]
        parent = self._parents[block]
        del self._children[parent][self._place(parent, self.names[block])]
        self.names[block] = ()

    def closest(self, parent: int, names: Names) -> tuple[int, int]:
        """The child that starts with the most of `names`, and how many those are."""
        children = self._children[parent]
        if len(children) == 1 and self.names[children[0]] == names:  # as all along a long prompt
            return children[0], len(names)
        at = self._place(parent, names)
        near = children[max(0, at - 1) : at + 1]
        found = ((each, shared_start(self.names[each], names)) for each in near)
        return max(found, key=lambda pair: pair[1], default=(parent, 0))

    def _place(self, parent: int, names: Names) -> int:
        return bisect_left(self._children[parent], names, key=self.names.__getitem__)


class PrefixCache:
    """Hands out `blocks` blocks. `copy(source, target)` copies what one holds to another.

    `sliding` is for a cache whose layers are in groups: its pages, and a step's reach.
    """

    def __init__(
        self,
        blocks: int,
        copy: Callable[[int, int], None],
        sliding: tuple[np.ndarray, Reach] | None = None,
    ) -> None:
        self.blocks = blocks
        self._copy = copy
        # A stack, so that a quiet server keeps touching the same few pages.
        self._empty = list(reversed(range(blocks)))
        self._tree = _Tree(blocks)
        # Of each filed block.
        self._holders = [0] * blocks
        # Filed blocks that nobody holds, the least recently used first. Whoever holds a block holds
        # its parent and lets go of that later, so the first here has no children.
        self._spare: OrderedDict[int, None] = OrderedDict()
        self._windows = Windows(*sliding, self._empty, self._spare) if sliding else None

    @property
    def available(self) -> int:
        more = self._windows.spare_count * (self._windows.parts - 1) if self._windows else 0
        return len(self._empty) + len(self._spare) + more

    def held_by(self, sequences: Collection[Sequence]) -> int:
        own = len(set().union(*(each.blocks for each in sequences)))
        near = len(set().union(*(each.near for each in sequences)))
        return own + (near * self._windows.parts if self._windows else 0)

    def lacks(self, sequence: Sequence) -> int:
        """How many more blocks it needs for all its tokens, and for its next step's windows."""
        own = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        return own + self._windows.slide(sequence) if self._windows else own

    def grant(self, sequence: Sequence) -> None:
        """Gives it what it lacks, which must be available."""
        missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        sequence.blocks += [self.take() for _ in range(missing)]
        if self._windows:
            self._windows.fill(sequence, self.take)

    def take(self) -> int:
        while not self._empty:
            if (oldest := next(iter(self._spare))) >= 0:
                del self._spare[oldest]
                self._tree.remove(oldest)
                self._free(oldest)
            elif self._windows:
                self._windows.free(~oldest)
        return self._empty.pop()

    def catch_up(self, sequence: Sequence) -> bool:
        """Skips what others have computed, if anything. The last token runs, for its logits."""
        if sequence.cached >= (end := min(len(sequence.tokens) - 1, sequence.shareable)):
            return False
        chain, count = sequence.blocks[: sequence.filed], BLOCK_TOKENS
        while count == BLOCK_TOKENS:
            start = len(chain) * BLOCK_TOKENS
            parent = chain[-1] if chain else _ROOT
            found, count = self._tree.closest(parent, _names(sequence, start, end))
            chain.append(found)
        # Part of a block is copied, since the sequence goes on to write the rest.
        own, windows = sequence.blocks[len(chain) - 1 : len(chain)], self._windows
        reach = start + count if own and (not windows or windows.has(own[0])) else start
        if (reach := windows.furthest(chain, reach) if windows else reach) <= sequence.cached:
            return False
        with self._changing(sequence):
            for block in chain[sequence.filed : reach // BLOCK_TOKENS]:
                self._join(sequence, block)
            if reach > start:
                self._copy(found, own[0])
            sequence.cached = reach
        return True

    def file(self, sequence: Sequence, whole: bool = False) -> None:
        """Offers others its full blocks, or with `whole` also the one that it was writing."""
        end = min(sequence.cached, sequence.shareable)
        while end - sequence.filed * BLOCK_TOKENS >= (1 if whole else BLOCK_TOKENS):
            parent, block = _last(sequence), sequence.blocks[sequence.filed]
            names = _names(sequence, sequence.filed * BLOCK_TOKENS, end)
            found, count = self._tree.closest(parent, names)
            if count < len(names):
                self._tree.add(block, names, parent)
                self._holders[block] = 1
                sequence.filed += 1
                continue
            with self._changing(sequence):  # Another computed it meanwhile.
                if self._windows and self._tree.names[found] == names:
                    self._windows.hand_over(block, found)
                self._join(sequence, found)

    def cut(self, sequence: Sequence, length: int) -> None:
        """Leaves it at most `length` cached positions. The rest stay for whoever wants them."""
        if sequence.unchecked_from is not None:
            checked = max(sequence.unchecked_from, sequence.filed * BLOCK_TOKENS)
            sequence.cached, sequence.unchecked_from = min(sequence.cached, checked), None
        if length < min(sequence.cached, sequence.shareable):
            self.file(sequence, whole=True)
            length -= length % BLOCK_TOKENS
        sequence.cached = min(sequence.cached, length)
        with self._changing(sequence):
            if self._windows:
                sequence.cached = self._windows.furthest(sequence.blocks, sequence.cached)
            kept = blocks_for(sequence.cached)
            for block in reversed(sequence.blocks[kept:]):
                self._let_go(block)
            del sequence.blocks[kept:]
            sequence.filed = min(sequence.filed, kept)

    @contextmanager
    def _changing(self, sequence: Sequence) -> Iterator[None]:
        """Meanwhile it holds no pages for windows, so its blocks may change. None is taken."""
        if self._windows:
            self._windows.let_go(sequence)
        yield
        if self._windows:
            self._windows.slide(sequence)

    def _join(self, sequence: Sequence, found: int) -> None:
        """Makes `found` its next filed block, in the place of any block of its own."""
        self._holders[found] += 1
        self._spare.pop(found, None)
        place = slice(sequence.filed, sequence.filed + 1)
        for own in sequence.blocks[place]:
            self._free(own)
        sequence.blocks[place] = [found]
        sequence.filed += 1

    def _let_go(self, block: int) -> None:
        if not self._tree.names[block]:
            self._free(block)
            return
        self._holders[block] -= 1
        if not self._holders[block]:
            self._spare[block] = None

    def _free(self, block: int) -> None:
        if self._windows:
            self._windows.free(block)
        self._empty.append(block)


def _last(sequence: Sequence) -> int:
    return sequence.blocks[sequence.filed - 1] if sequence.filed else _ROOT


def _names(sequence: Sequence, start: int, end: int) -> Names:
    return tuple(sequence.names[start : min(start + BLOCK_TOKENS, end)])
