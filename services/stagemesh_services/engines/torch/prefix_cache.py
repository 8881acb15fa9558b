"""Who holds each block of the KV cache, and which start of a sequence it can stand for.

Computed blocks are filed in a tree, each under the block before it, by the names of its positions.
A filed block is never written again. It outlasts its holders, until its room is needed.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from stagemesh_services.engines.interface import shared_start
from stagemesh_services.engines.torch.job import Sequence
from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS, blocks_for

_names = attrgetter("names")


@dataclass(eq=False, slots=True)
class _Filed:
    block: int
    # Fewer than a block's where a sequence ended. Such a block is only ever copied from.
    names: list[int]
    parent: _Filed | None
    holders: int = 1
    # In the order of their names, so the closest to any names is next to where those would go.
    children: list[_Filed] = field(default_factory=list)

    def place(self, names: list[int]) -> int:
        return bisect_left(self.children, names, key=_names)

    def closest(self, names: list[int]) -> tuple[_Filed, int]:
        """The child that starts with the most of `names`, and how many those are."""
        at = self.place(names)
        near = self.children[max(0, at - 1) : at + 1]
        found = ((each, shared_start(each.names, names)) for each in near)
        return max(found, key=lambda pair: pair[1], default=(self, 0))


class PrefixCache:
    """Hands out `blocks` blocks. `copy(source, target)` copies what one holds to another."""

    def __init__(self, blocks: int, copy: Callable[[int, int], None]) -> None:
        self.blocks = blocks
        self._copy = copy
        # A stack, so that a quiet server keeps touching the same few pages.
        self._empty = list(reversed(range(blocks)))
        self._root = _Filed(-1, [], None)
        self._filed: dict[int, _Filed] = {}
        # Filed blocks that nobody holds, the least recently used first. Whoever holds a block holds
        # its parent and lets go of that later, so the first here has no children.
        self._spare: OrderedDict[int, _Filed] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._spare)

    def take(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, oldest = self._spare.popitem(last=False)
        assert oldest.parent and not oldest.children
        del oldest.parent.children[oldest.parent.place(oldest.names)], self._filed[block]
        return block

    def catch_up(self, sequence: Sequence) -> None:
        """Skips what others have computed. The last token always runs, for its logits."""
        end = min(len(sequence.tokens) - 1, sequence.shareable)
        while sequence.cached < end:
            found, count = self._last(sequence).closest(_next_names(sequence, end))
            reach = sequence.filed * BLOCK_TOKENS + count
            if count == BLOCK_TOKENS:
                self._join(sequence, found)
                sequence.cached = reach
                continue
            # Part of a block is copied, since the sequence goes on to write the rest.
            if reach > sequence.cached and sequence.filed < len(sequence.blocks):
                self._copy(found.block, sequence.blocks[sequence.filed])
                sequence.cached = reach
            return

    def file(self, sequence: Sequence, whole: bool = False) -> None:
        """Offers others its full blocks, or with `whole` also the one that it was writing."""
        end = min(sequence.cached, sequence.shareable)
        while end - sequence.filed * BLOCK_TOKENS >= (1 if whole else BLOCK_TOKENS):
            parent, names = self._last(sequence), _next_names(sequence, end)
            found, count = parent.closest(names)
            if count == len(names):  # Another computed it meanwhile.
                self._join(sequence, found)
                continue
            block = sequence.blocks[sequence.filed]
            self._filed[block] = _Filed(block, names, parent)
            parent.children.insert(parent.place(names), self._filed[block])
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

    def _last(self, sequence: Sequence) -> _Filed:
        return self._filed[sequence.blocks[sequence.filed - 1]] if sequence.filed else self._root

    def _join(self, sequence: Sequence, found: _Filed) -> None:
        """Makes `found` its next filed block, in the place of any block of its own."""
        found.holders += 1
        self._spare.pop(found.block, None)
        place = slice(sequence.filed, sequence.filed + 1)
        self._empty += sequence.blocks[place]
        sequence.blocks[place] = [found.block]
        sequence.filed += 1

    def _let_go(self, block: int) -> None:
        if not (filed := self._filed.get(block)):
            self._empty.append(block)
            return
        filed.holders -= 1
        if not filed.holders:
            self._spare[block] = filed


def _next_names(sequence: Sequence, end: int) -> list[int]:
    start = sequence.filed * BLOCK_TOKENS
    return sequence.names[start : min(start + BLOCK_TOKENS, end)]
