"""What a decoder remembers of each stream's earlier frames, in tables that a CUDA graph can use."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

# A pass describes each frame by its stream's slot, its position in the stream, the frames before
# and after it in its chunk, and the number of frames in the pass.
PLACE_COLUMNS = 5


class Table(NamedTuple):
    """`rows` has a ring of `depth` for each slot, a zero row, a trash row, and this pass's rows."""

    rows: torch.Tensor
    depth: int
    zero_row: int


def new_table(like: torch.Tensor, depth: int, slots: int, frames: int) -> Table:
    # A ring's row is written before it is read, so a CPU never touches the pages of unused slots.
    rows = like.new_empty(slots * depth + 2 + frames, *like.shape[1:])
    rows[slots * depth] = 0
    return Table(rows, depth, slots * depth)


class Past:
    """The earlier frames of each frame in a pass, whichever stream it belongs to.

    `positions` has each frame's number in its stream. The order of the calls says which tensor is
    meant, so every pass must make the same ones.
    """

    def __init__(self, places: torch.Tensor, table: Callable[[torch.Tensor, int], Table]) -> None:
        self._slots, self.positions, self._before, self._after, frames = places.T.contiguous()
        self._numbers = torch.arange(len(places), device=places.device)
        # A graph's padding still has the frames of earlier passes, which must write nothing.
        self._is_real = self._numbers < frames[:1]
        self._table = table
        self._used: list[Table] = []
        self._reads: dict[tuple[int, bool], torch.Tensor] = {}

    def __call__(self, rows: torch.Tensor, count: int, *, own: bool = False) -> torch.Tensor:
        """For `rows` of `[frames, ...]`, those of the `count` frames before each, oldest first.

        That is `[frames, count, ...]`, with zeros before a stream's start. With `own`, each frame's
        own row follows them.
        """
        if count < 1:
            raise ValueError(f"count must be at least 1, got {count}")
        self._used.append(table := self._table(rows, count))
        self._fresh(table).copy_(rows)
        if (count, own) not in self._reads:
            self._reads[count, own] = self._rows_to_read(table, own)
        return table.rows.index_select(0, self._reads[count, own]).unflatten(0, (len(rows), -1))

    def _fresh(self, table: Table) -> torch.Tensor:
        return table.rows.narrow(0, table.zero_row + 2, len(self._numbers))

    def _rows_to_read(self, table: Table, own: bool) -> torch.Tensor:
        back = torch.arange(table.depth, -1 if own else 0, -1, device=self._numbers.device)
        positions = self.positions[:, None] - back
        rows = self._in_ring(table, self._slots[:, None], positions)
        rows.masked_fill_(positions < 0, table.zero_row)
        fresh = (self._numbers + (table.zero_row + 2))[:, None] - back
        return torch.where(back <= self._before[:, None], fresh, rows).flatten()

    def _in_ring(self, table: Table, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return (positions % table.depth).add_(slots, alpha=table.depth)

    def _remember(self) -> None:
        """The pass's last act, so that one which fails has changed nothing."""
        writes = {}
        for depth, table in {table.depth: table for table in self._used}.items():
            is_kept = self._is_real & (self._after < depth)
            rows = self._in_ring(table, self._slots, self.positions)
            writes[depth] = rows.masked_fill_(~is_kept, table.zero_row + 1)
        for table in self._used:
            table.rows[: table.zero_row + 2].index_copy_(0, writes[table.depth], self._fresh(table))


Decode = Callable[[torch.Tensor, Past], torch.Tensor]


class Memory:
    """`decode` with the tables that it asks for, in passes of up to `frames` frames.

    A trial on `codes`, one frame, finds the tables. `fit` says how many slots of that many bytes
    there are to be.
    """

    @torch.inference_mode()
    def __init__(
        self, decode: Decode, codes: torch.Tensor, frames: int, fit: Callable[[int], int]
    ) -> None:
        trial: list[Table] = []

        def add(rows: torch.Tensor, count: int) -> Table:
            trial.append(new_table(rows, count, 1, 1))
            return trial[-1]

        decode(codes, Past(codes.new_zeros(1, PLACE_COLUMNS), add))
        self.slots = fit(sum(table.rows[: table.depth].nbytes for table in trial))
        self._tables = [new_table(each.rows, each.depth, self.slots, frames) for each in trial]
        self._decode = decode

    def state(self, slot: int) -> list[torch.Tensor]:
        """Views of all that the slot remembers."""
        return [each.rows.narrow(0, slot * each.depth, each.depth) for each in self._tables]

    def __call__(self, codes: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        tables = iter(self._tables)

        def following(rows: torch.Tensor, count: int) -> Table:
            table = next(tables, None)
            if table is None or (count, rows.shape[1:]) != (table.depth, table.rows.shape[1:]):
                raise RuntimeError("decode must make the same calls of `past` in every pass")
            return table

        past = Past(places, following)
        result = self._decode(codes, past)
        past._remember()
        return result
