"""Replays a function of tensors as CUDA graphs, each captured for one set of shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

Tensors = tuple[torch.Tensor, ...]


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class Graphs:
    """Smaller inputs go into the corner of larger ones, so the function must ignore padding.

    Outputs come back with their padding, and are good until the next call.
    """

    def __init__(self, function: Callable[..., Tensors], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._graphs: list[_Graph] = []

    def capture(self, examples: Iterable[Tensors]) -> None:
        """A call takes the first example that it fits in. Without a GPU, this does nothing."""
        if self._device.type != "cuda":
            return
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)
        # The largest first, so that the others fit in its memory.
        for example in reversed(list(examples)):
            inputs = tuple(each.to(self._device) for each in example)
            stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(stream):
                self._function(*inputs)  # Libraries set themselves up outside the graph.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                outputs = self._function(*inputs)
            self._graphs.insert(0, _Graph(graph, inputs, outputs))

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        for graph, buffers, outputs in self._graphs:
            pairs = zip(buffers, inputs, strict=True)
            corners = [buffer[tuple(map(slice, each.shape))] for buffer, each in pairs]
            if [corner.shape for corner in corners] == [each.shape for each in inputs]:
                for corner, each in zip(corners, inputs, strict=True):
                    corner.copy_(each, non_blocking=True)
                graph.replay()
                return outputs
        return self._function(*(each.to(self._device) for each in inputs))
