"""What a language model is asked to continue."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stagemesh import ModelPlugin, invalid
from stagemesh.plugin import Batch, PluginRequest, Sharing
from stagemesh_services.engines.interface import EMBEDDED
from stagemesh_services.engines.torch.attention import upload


@dataclass(frozen=True, eq=False)
class Prompt:
    """Token ids, among which each -1 stands for the next of `rows`."""

    ids: list[int]
    rows: torch.Tensor | None = None
    # For a model with several position axes. Where they end, positions count on from the largest.
    positions: Sequence[Sequence[int]] = ()
    # For plugins, as `request.data`.
    data: dict[str, Any] = field(default_factory=dict)
    # For each row, bytes that stand for all it was made from. They save hashing the rows.
    keys: Sequence[bytes] = ()

    def __post_init__(self) -> None:
        count = 0 if self.rows is None else len(self.rows)
        if self.keys and len(self.keys) != count:
            raise ValueError(f"a prompt of {count} rows has {len(self.keys)} keys")

    @classmethod
    def of(cls, pieces: Iterable[int | torch.Tensor], **others: Any) -> Prompt:
        """From ids and `[rows, hidden]` tensors, in their order."""
        ids: list[int] = []
        tables: list[torch.Tensor] = []
        for piece in pieces:
            if isinstance(piece, int):
                ids.append(piece)
                continue
            if tables and (width := piece.shape[1]) != tables[0].shape[1]:
                raise invalid(f"embeds are {width} wide, after ones of {tables[0].shape[1]}")
            tables.append(piece.to(tables[0]) if tables else piece)
            ids += [EMBEDDED] * len(piece)
        return cls(ids, torch.cat(tables) if tables else None, **others)


class Positions(ModelPlugin):
    """Gives each row of a step its position on every axis."""

    def __init__(self, axes: int, device: str) -> None:
        self._axes, self._device = axes, torch.device(device)
        # The prompt, and how far later positions are from their index.
        self._slots: dict[int, tuple[Prompt, int]] = {}

    def dummy_run(self, num_tokens: int) -> dict[str, Any]:
        return self._inputs([0] * self._axes)

    def on_add_request(self, slot: int, request: PluginRequest) -> None:
        prompt = request.data["prompt"]
        given = prompt.positions
        self._slots[slot] = prompt, max(map(max, given), default=-1) + 1 - len(given)

    def on_remove_request(self, slot: int) -> None:
        del self._slots[slot]

    def sharing(self, slot: int) -> Sharing:
        """The engine is told the prompt's positions, and takes an answer's to count on."""
        prompt, _ = self._slots[slot]
        return Sharing(length=len(prompt.ids) if prompt.positions[len(prompt.ids) :] else None)

    def prepare_extra_inputs(self, batch: Batch) -> dict[str, Any]:
        rows: list[int] = []
        for slot, span, positions in zip(batch.slots, batch.rows, batch.positions, strict=True):
            if gap := span.start * self._axes - len(rows):  # On vLLM, some rows are no slot's.
                rows += [0] * gap
            prompt, shift = self._slots[slot]
            given = prompt.positions
            for at in positions:
                rows += given[at] if at < len(given) else [at + shift] * self._axes
        return self._inputs(rows)

    def _inputs(self, rows: list[int]) -> dict[str, Any]:
        axes = np.array(rows, np.int64).reshape(-1, self._axes).T[:, None].copy()
        return {"position_ids": upload(torch.from_numpy(axes), self._device)}
