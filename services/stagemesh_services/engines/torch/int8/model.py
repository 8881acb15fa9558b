"""Gives one of transformers' causal models 8-bit weights: a graph for its layers, one for its head.

Python's part of a step in transformers' layers takes longer than the products do in 8 bits. So all
the layers are one call, and only what the model does around them stays its own code.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from stagemesh_services.engines.torch.attention import IMPLEMENTATION, PackedBatch
from stagemesh_services.engines.torch.int8.attention import Form, Plan, TracedBatch, plan_for
from stagemesh_services.engines.torch.int8.graph import Graph
from stagemesh_services.engines.torch.int8.reference import float32_logits, widen
from stagemesh_services.engines.torch.int8.tracing import Tracer, rows_to_trace
from stagemesh_services.engines.torch.int8.weights import Weights
from stagemesh_services.engines.torch.kv_cache import KVCache

_LARGEST_KEPT = torch.finfo(torch.float16).max


@contextmanager
def converted(model: Any, windows: list[int | None], tokens: Tensor) -> Iterator[Tensor]:
    """Converts it for good. Gives its float32 logits for `tokens`, for the block to check it by."""
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if type(head).forward is not nn.Linear.forward or model.base_model is model:
        raise NotImplementedError("it is not made of layers and a linear head")
    widen(model)
    weights = Weights(model, tokens)
    model.set_attn_implementation(IMPLEMENTATION)
    layers = _Layers(model.base_model, embeddings, weights, windows)
    with weights.opened(lambda: float32_logits(model, tokens)) as (folder, expected):
        model.set_attn_implementation(IMPLEMENTATION)
        head_graph = Graph()
        states = head_graph.input("float32", (1, None, head.in_features), "states")
        head_graph.output(weights.add_linear(head_graph, states, head.weight, head.bias))
        kept = set(embeddings.parameters())
        for weight in model.parameters():
            # A copy, since any weight may keep the whole of a checkpoint's file in memory.
            weight.data = weight.data.clone() if weight in kept else weight.new_empty(0)
        threads = torch.get_num_threads()
        layers.start(folder, threads)
        model.base_model.forward = layers
        head.forward = partial(_head, head_graph.session(folder, threads))
        yield expected.view(*tokens.shape, -1)


def _head(session: Any, states: Tensor) -> Tensor:
    return torch.from_numpy(session.run(None, {"states": states.numpy()})[0])


class _Layers:
    """Takes the place of the `forward` that it has traced."""

    def __init__(
        self, layers: Any, embeddings: Any, weights: Weights, windows: list[int | None]
    ) -> None:
        self._embeddings = embeddings
        self._graph = graph = Graph()
        rows, width = rows_to_trace(layers), embeddings.weight.shape[1]
        tracer = Tracer(graph, weights, rows)
        batch = TracedBatch(tracer, windows)
        with torch.inference_mode():
            embeds, positions = torch.zeros(1, rows, width), torch.arange(rows)[None]
            tracer.known[embeds] = graph.input("float32", (1, None, width), "embeds")
            tracer.known[positions] = graph.input("float32", (1, None), "positions")
            with tracer:
                hidden = layers(
                    inputs_embeds=embeds,
                    position_ids=positions,
                    use_cache=False,
                    packed_batch=batch,
                )[0]
        self._layers, self._plans = batch.layers, batch.plans
        self._hidden, self._width = graph.output(tracer.known[hidden]), hidden.shape[-1]
        self._peak = graph.output(graph.add("Max", *batch.peaks))
        self._cache: KVCache | None = None
        self._groups: list[int] = []

    def start(self, folder: Path, threads: int) -> None:
        self._session = self._graph.session(folder, threads)
        self._binding = self._session.io_binding()

    def __call__(
        self,
        input_ids: Tensor | None = None,
        *,
        position_ids: Tensor,
        packed_batch: PackedBatch,
        inputs_embeds: Tensor | None = None,
        **_: Any,
    ) -> BaseModelOutputWithPast:
        embeds = self._embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        if packed_batch.cache is not self._cache:
            self._bind(packed_batch.cache)
        inputs = {"embeds": embeds.numpy(), "positions": position_ids.float().numpy()}
        # Masks are large, so the layers that use the same pages share them.
        plans: dict[tuple[Form, int], Plan] = {}
        for form, names in self._plans.items():
            group = 0 if form.layer is None else self._groups[form.layer]
            if (key := (form._replace(layer=None), group)) not in plans:
                plans[key] = plan_for(packed_batch.paged[group], form)
            inputs.update(zip(names, plans[key], strict=True))
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        hidden, peak = torch.empty(1, embeds.shape[1], self._width), torch.empty(1, 1, 1)
        self._binding.bind_output(self._hidden, *_place(hidden, np.float32))
        self._binding.bind_output(self._peak, *_place(peak, np.float32))
        self._session.run_with_iobinding(self._binding)
        # The logits may not show it, since rounding to 8 bits can make an infinity finite again.
        if peak.item() > _LARGEST_KEPT:
            raise FloatingPointError("its keys or values overflow float16; set a `dtype`")
        packed_batch.attention_calls = len(self._layers)
        return BaseModelOutputWithPast(last_hidden_state=hidden)

    def _bind(self, cache: KVCache) -> None:
        """Each table is an input and an output at once, so a step copies none of it."""
        self._cache, self._groups = cache, []
        for index, (form, tables) in enumerate(self._layers):
            *own, group = cache.layer(index, tables[0][0], tables[1][0], form.window)
            self._groups.append(group)
            for table, (_, before, after) in zip(own, tables, strict=True):
                place = _place(table.flatten(0, 1), np.float16)
                self._binding.bind_input(before, *place)
                self._binding.bind_output(after, *place)


def _place(tensor: Tensor, dtype: type) -> tuple[Any, ...]:
    return "cpu", 0, dtype, tuple(tensor.shape), tensor.data_ptr()
