"""Activation steering: adds each request's own vector to the output of one layer.

    stagemesh serve examples/steering.yaml

A request steers with `Chunk(text=..., data={"steer": vector})`. One without it is left alone.
"""

from __future__ import annotations

from typing import Any

import torch
from grpc import StatusCode

from stagemesh import MeshError, ModelPlugin
from stagemesh.plugin import Batch, PluginRequest


class Steering(ModelPlugin):
    def __init__(self, model: Any, args: dict[str, Any]) -> None:
        super().__init__(model, args)
        self._vectors: dict[int, torch.Tensor] = {}
        self._step: list[tuple[slice, torch.Tensor]] = []
        # Both engines name the layers of a Llama-like model alike.
        model.model.layers[args["layer"]].register_forward_hook(self._steer)

    def on_add_request(self, slot: int, request: PluginRequest) -> None:
        if "steer" not in request.data:
            return
        vector, width = request.data["steer"], self.model.config.hidden_size
        if not isinstance(vector, torch.Tensor) or vector.shape != (width,):
            raise MeshError(StatusCode.INVALID_ARGUMENT, f"`steer` must be a tensor of [{width}]")
        vector = vector.to(next(self.model.parameters()))
        if not vector.isfinite().all():
            raise MeshError(StatusCode.INVALID_ARGUMENT, "`steer` must be finite")
        self._vectors[slot] = vector

    def on_remove_request(self, slot: int) -> None:
        self._vectors.pop(slot, None)

    def prepare_extra_inputs(self, batch: Batch) -> dict[str, Any]:
        self._step = [
            (rows, self._vectors[slot])
            for slot, rows in zip(batch.slots, batch.rows, strict=True)
            if slot in self._vectors
        ]
        return {}

    def _steer(self, layer: Any, inputs: Any, output: Any) -> None:
        # transformers gives [1, rows, hidden]; vLLM gives two [rows, hidden] that it adds later.
        hidden = output[0]
        for rows, vector in self._step:
            hidden[rows] += vector
        self._step = []
