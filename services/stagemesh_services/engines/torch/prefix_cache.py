"""Who holds each block of the KV cache, and which start of a sequence it can stand for.

Computed blocks are filed in a tree, each under the block before it, by the names of its positions.
A filed block is never written again. It outlasts its holders, until its room is needed.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable

from stagemesh_services.engines.interface import shared_start
from stagemesh_services.engines.torch.job import Sequence
from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS, blocks_for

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
        at = self._place(parent, names)
        near = self._children[parent][max(0, at - 1) : at + 1]
        found = ((each, shared_start(self.names[each], names)) for each in near)
        return max(found, key=lambda pair: pair[1], default=(parent, 0))

    def _place(self, parent: int, names: Names) -> int:
        return bisect_left(self._children[parent], names, key=self.names.__getitem__)


class PrefixCache:
    """Hands out `blocks` blocks. `copy(source, target)` copies what one holds to another."""

    def __init__(self, blocks: int, copy: Callable[[int, int], None]) -> None:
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

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._spare)

    def take(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._spare.popitem(last=False)
        self._tree.remove(block)
        return block

    def catch_up(self, sequence: Sequence) -> None:
        """Skips what others have computed. The last token always runs, for its logits."""
        end = min(len(sequence.tokens) - 1, sequence.shareable)
        while sequence.cached < end:
            found, count = self._tree.closest(_last(sequence), _next_names(sequence, end))
            reach = sequence.filed * BLOCK_TOKENS + count
            if count == BLOCK_TOKENS:
                self._join(sequence, found)
                sequence.cached = reach
                continue
            # Part of a block is copied, since the sequence goes on to write the rest.
            if reach > sequence.cached and sequence.filed < len(sequence.blocks):
                self._copy(found, sequence.blocks[sequence.filed])
                sequence.cached = reach
            return

    def file(self, sequence: Sequence, whole: bool = False) -> None:
        """Offers others its full blocks, or with `whole` also the one that it was writing."""
        end = min(sequence.cached, sequence.shareable)
        while end - sequence.filed * BLOCK_TOKENS >= (1 if whole else BLOCK_TOKENS):
            parent, names = _last(sequence), _next_names(sequence, end)
            found, count = self._tree.closest(parent, names)
            if count == len(names):  # Another computed it meanwhile.
                self._join(sequence, found)
                continue
            block = sequence.blocks[sequence.filed]
            self._tree.add(block, names, parent)
            self._holders[block] = 1
            sequence.filed += 1

    def cut(self, sequence: Sequence, length: int) -> None:
        """Leaves it at most `length` cached positions. The rest stay for whoever wants them."""
        if length < min(sequence.cached, sequence.shareable):
            self.file(sequence, whole=True)
            length -= length % BLOCK_TOKENS
        sequence.cached = min(sequence.cached, length)
        kept = blocks_for(sequence.cached)
        for block in reversed(sequence.blocks[kept:]):
            self._let_go(block)
        del sequence.blocks[kept:]
        sequence.filed = min(sequence.filed, kept)

    def _join(self, sequence: Sequence, found: int) -> None:
        """Makes `found` its next filed block, in the place of any block of its own."""
        self._holders[found] += 1
        self._spare.pop(found, None)
        place = slice(sequence.filed, sequence.filed + 1)
        self._empty += sequence.blocks[place]
        sequence.blocks[place] = [found]
        sequence.filed += 1

    def _let_go(self, block: int) -> None:
        if not self._tree.names[block]:
            self._empty.append(block)
            return
        self._holders[block] -= 1
        if not self._holders[block]:
            self._spare[block] = None


def _last(sequence: Sequence) -> int:
    return sequence.blocks[sequence.filed - 1] if sequence.filed else _ROOT


def _next_names(sequence: Sequence, end: int) -> Names:
    start = sequence.filed * BLOCK_TOKENS
    return tuple(sequence.names[start : min(start + BLOCK_TOKENS, end)])
