"""A plugin that spreads the rows evenly over the experts, so that a step reads many weights.

Random weights make callers' rows alike, so they choose the same few experts, and a step reads far
fewer weights than a trained model's would.
"""

from __future__ import annotations

from typing import Any

import torch

from stagemesh import ModelPlugin
from stagemesh.plugin import Batch, Sharing

# Far more than all the layers add, so every router sees little but the noise.
_NOISE = 50


def scattered(embeds: torch.Tensor) -> torch.Tensor:
    return embeds.add(torch.randn_like(embeds), alpha=_NOISE)


class EvenRouting(ModelPlugin):
    def sharing(self, slot: int) -> Sharing:
        return Sharing()

    def prepare_extra_inputs(self, batch: Batch) -> dict[str, Any]:
        return {"inputs_embeds": scattered(batch.embeds)}
