"""What the hooks gave in a step, on its way to the host in as few copies as may be."""

from __future__ import annotations

from typing import Any

import torch

from stagemesh.plugin import Batch
from stagemesh.wire.memory.cuda_pool import is_worth_it
from stagemesh_services.engines.hooks import Hooks, snapshot
from stagemesh_services.engines.interface import StepOutput


class Outputs:
    """The copies start at once, and are valid after the step's one wait for the model.

    Fetched later, each would hold the event loop until the step then running had ended.
    """

    def __init__(
        self, hooks: Hooks, batch: Batch, hidden: torch.Tensor, last_rows: torch.Tensor
    ) -> None:
        self._hooks, self._batch, self._last_rows = hooks, batch, last_rows
        self.hidden, by_slot = hooks.postprocess(hidden, batch)
        self._data = {slot: snapshot(data, _start_copy) for slot, data in by_slot.items() if data}
        self._frames: torch.Tensor | None = None
        # Of all the rows, on the host.
        self.states: torch.Tensor | None = None
        self._large: dict[int, torch.Tensor] = {}
        if hooks.emits_states:
            emitted = hooks.emitted(self.hidden)[: batch.rows[-1].stop]
            self.states = emitted.to("cpu", non_blocking=True, copy=True)
            # A family's stage reads them itself. Any other sends them on as they are.
            if emitted.is_cuda and is_worth_it(emitted) and not hooks.has_own:
                pieces = enumerate(emitted[rows] for rows in batch.rows)
                self._large = {at: piece.clone() for at, piece in pieces if is_worth_it(piece)}

    def draw_frames(self, tokens: torch.Tensor) -> None:
        if maker := self._hooks.frame_maker:
            frames = maker.draw_frames(tokens, self.hidden[self._last_rows], self._batch)
            self._frames = frames.to("cpu", non_blocking=True, copy=True)

    def finish(self) -> list[StepOutput]:
        """One for each slot. They hold no pinned memory, of which new pieces are slow to get."""
        batch = self._batch
        states: list[Any] = [None] * len(batch.slots)
        frames: Any = states if self._frames is None else self._frames.numpy().copy()[:, None]
        if self.states is not None:
            pieces = _unpinned(self.states).split_with_sizes(list(map(len, batch.positions)))
            states = [self._large.get(at, piece) for at, piece in enumerate(pieces)]
        data = {slot: snapshot(each, _unpinned) for slot, each in self._data.items()}
        rows = zip(batch.slots, batch.positions, states, frames, strict=True)
        return [
            StepOutput(at.start, at.stop, data.get(slot, {}), hidden, frame)
            for slot, at, hidden, frame in rows
        ]


def _start_copy(tensor: torch.Tensor) -> torch.Tensor:
    """On the host, if an edge would take it there."""
    if tensor.is_cuda and not is_worth_it(tensor):
        return tensor.to("cpu", non_blocking=True)
    return tensor.clone()


def _unpinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.is_cpu else tensor
