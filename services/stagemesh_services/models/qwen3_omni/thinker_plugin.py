"""Puts sounds and pictures into the thinker's steps, and gives each row its three positions."""

from __future__ import annotations

from typing import Any

import torch

from stagemesh.plugin import Batch, ModelPlugin, PluginRequest
from stagemesh_services.models.qwen3_omni.prompt import Prompt


class _Sequence:
    def __init__(self, prompt: Prompt) -> None:
        self.media = prompt.media
        self._positions = prompt.positions(list(range(len(prompt.ids))))
        self._shift = max(self._positions[-1]) + 1 - len(prompt.ids)

    def position(self, at: int) -> tuple[int, ...]:
        return self._positions[at] if at < len(self._positions) else (at + self._shift,) * 3


class ThinkerPlugin(ModelPlugin):
    def __init__(self, model: Any, args: dict[str, Any]) -> None:
        super().__init__(model, args)
        self._sequences: dict[int, _Sequence] = {}

    def dummy_run(self, num_tokens: int) -> dict[str, Any]:
        return {"position_ids": torch.zeros(3, 1, 1, dtype=torch.long, device=self.model.device)}

    def on_add_request(self, slot: int, request: PluginRequest) -> None:
        self._sequences[slot] = _Sequence(request.data["prompt"])

    def on_remove_request(self, slot: int) -> None:
        del self._sequences[slot]

    def prepare_extra_inputs(self, batch: Batch) -> dict[str, Any]:
        embeds = batch.embeds
        positions: list[tuple[int, ...]] = []
        seen: list[slice] = []
        deepstack = []
        for slot, rows, at in zip(batch.slots, batch.rows, batch.positions, strict=True):
            sequence = self._sequences[slot]
            positions += map(sequence.position, at)
            for start, media in sequence.media.items():
                first, last = max(start, at.start), min(start + len(media.rows), at.stop)
                if first < last:
                    there = slice(first - start, last - start)
                    here = slice(rows.start + first - at.start, rows.start + last - at.start)
                    embeds[here] = media.rows[there]
                    if media.deepstack:
                        seen.append(here)
                        deepstack.append([level[there] for level in media.deepstack])
        axes = torch.tensor(positions).T[:, None].contiguous()
        inputs = {
            "inputs_embeds": embeds,
            "position_ids": axes.to(embeds.device, non_blocking=True),
        }
        if seen:
            mask = torch.zeros(1, len(embeds), dtype=torch.bool)
            for here in seen:
                mask[0, here] = True
            inputs["visual_pos_masks"] = mask.to(embeds.device)
            inputs["deepstack_visual_embeds"] = list(map(torch.cat, zip(*deepstack, strict=True)))
        return inputs
