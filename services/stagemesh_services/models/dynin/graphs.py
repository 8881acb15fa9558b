"""Replays a forward pass as a CUDA graph.

A request runs the very same shape at every step, so graphs are captured for exact shapes as they
come, and nothing is padded.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

Outputs = tuple[torch.Tensor, torch.Tensor]
Forward = Callable[[torch.Tensor, tuple[int, ...]], Outputs]

_KEPT = 16


class Graphs:
    """They share their memory, so outputs are good only until the next call."""

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward = forward
        self._stream = torch.cuda.Stream(device)
        self._graphs: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, torch.Tensor, Outputs]] = {}

    def __call__(self, tokens: torch.Tensor, lengths: tuple[int, ...]) -> Outputs:
        entry = self._graphs.pop(lengths, None) or self._capture(tokens.clone(), lengths)
        graph, inputs, outputs = self._graphs[lengths] = entry
        if len(self._graphs) > _KEPT:
            del self._graphs[next(iter(self._graphs))]
        inputs.copy_(tokens)
        graph.replay()
        return outputs

    def _capture(
        self, inputs: torch.Tensor, lengths: tuple[int, ...]
    ) -> tuple[torch.cuda.CUDAGraph, torch.Tensor, Outputs]:
        graph = torch.cuda.CUDAGraph()
        pool = next((each.pool() for each, _, _ in self._graphs.values()), None)
        current = torch.cuda.current_stream(inputs.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            self._forward(inputs, lengths)  # Libraries set themselves up outside the graph.
            # Another thread may be encoding an image meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = self._forward(inputs, lengths)
            finally:
                graph.capture_end()
        current.wait_stream(self._stream)
        return graph, inputs, outputs
