"""Attention inside the graph. It reads and writes the engine's own KV cache, in place.

A loop takes a step's runs in turn. A run is some neighbouring tokens of one sequence, whose keys
are padded to one span. As in `PackedBatch`, that span depends on a token's position alone, so that
neither a neighbour nor a hit in the prefix cache changes its rounding.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagemesh_services.engines.torch.attention import Piece
from stagemesh_services.engines.torch.int8.graph import TYPES, Graph
from stagemesh_services.engines.torch.int8.tracing import Tracer
from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS

_SPAN_STEP = 64


class Plan(NamedTuple):
    """What a layer must know of a step: arrays, or the names of the graph's inputs for them.

    Queries, keys and values are tables with a line for each head of each row or cell.
    """

    written: Any  # [rows, key heads, 1]: the lines of the cache that the step fills
    queries: Any  # [key heads, of all runs]: the lines that ask each key head
    keys: Any  # [key heads, of all runs]: the lines of the cache that they ask
    masks: Any  # [of all runs], added to the scores
    bounds: Any  # [runs, 8]: where a run starts and ends in those three, and its mask's shape
    order: Any  # [rows, heads]: where each head's result is among those of all runs


class Form(NamedTuple):
    """Layers of one form share a plan."""

    heads: int
    key_heads: int
    window: int | None
    # A layer with a window may have pages of its own.
    layer: int | None


class Layer(NamedTuple):
    form: Form
    # For its keys and its values: no rows of their kind, and the table's names before and after.
    tables: list[tuple[Tensor, str, str]]


class TracedBatch:
    """Stands for a `PackedBatch` while a model is traced."""

    def __init__(self, tracer: Tracer, windows: list[int | None]) -> None:
        self._tracer, self._graph, self._windows = tracer, tracer.graph, windows
        self.layers: list[Layer] = []
        self.plans: dict[Form, Plan] = {}
        # The size of the largest number that a step adds to each table.
        self.peaks: list[str] = []

    @property
    def attention_calls(self) -> int:
        return len(self.layers)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        softcap: float | None,
    ) -> Tensor:
        graph, window = self._graph, self._windows[layer]
        rows, heads, width = query.shape
        form = Form(heads, key.shape[1], window, window and len(self.layers))
        if form not in self.plans:
            self.plans[form] = _inputs(graph, form)
        plan = self.plans[form]
        tables = [self._store(each, plan) for each in (key, value)]
        self.layers.append(Layer(form, tables))

        queries = self._tracer.reshaped(self._tracer.value(query), (rows * heads, width))
        keys, values = (after for _, _, after in tables)
        body = _body(graph, plan, queries, keys, values, scale or width**-0.5, softcap)
        runs = graph.add("Gather", graph.add("Shape", plan.bounds), graph.constant(0))
        nothing = graph.constant(np.zeros((form.key_heads, 0, value.shape[2]), np.float32))
        mixed = graph.add("Loop", runs, "", nothing, body=body)
        lines = self._tracer.reshaped(mixed, (rows * heads, value.shape[2]))
        result = torch.zeros(rows, heads, value.shape[2])
        self._tracer.known[result] = graph.add("Gather", lines, plan.order)
        return result

    def _store(self, new: Tensor, plan: Plan) -> tuple[Tensor, str, str]:
        graph = self._graph
        before = graph.input("float16", (None, new.shape[2]))
        value = self._tracer.value(new)
        self.peaks.append(graph.add("ReduceMax", graph.add("Abs", value)))
        halved = graph.add("Cast", value, to=TYPES["float16"])
        after = graph.output(graph.add("ScatterND", before, plan.written, halved), "float16")
        return torch.empty(0, *new.shape[1:], dtype=torch.float16), before, after


def _inputs(graph: Graph, form: Form) -> Plan:
    return Plan(
        written=graph.input("int64", (None, form.key_heads, 1)),
        queries=graph.input("int64", (form.key_heads, None)),
        keys=graph.input("int64", (form.key_heads, None)),
        masks=graph.input("float32", (None,)),
        bounds=graph.input("int64", (None, 8)),
        order=graph.input("int64", (None, form.heads)),
    )


def _body(
    outer: Graph, plan: Plan, queries: str, keys: str, values: str, scale: float, cap: float | None
) -> Graph:
    """Appends one run's results to those so far, which are [key heads, queries, width]."""
    body = Graph(outer)
    run, goes_on = body.input("int64", ()), body.input("bool", ())
    so_far = body.input("float32", (None, None, None))
    sizes, last_axis = body.constant([1, 1, 1, 1, 1, 1, 2]), body.constant([-1])
    bounds = body.add_several(7, "Split", body.add("Gather", plan.bounds, run), sizes)
    asking, asked, mask = (
        body.add("Slice", whole, *bounds[2 * at : 2 * at + 2], last_axis)
        for at, whole in enumerate((plan.queries, plan.keys, plan.masks))
    )
    query = body.add("Gather", queries, asking)
    key, value = (
        body.add("Cast", body.add("Gather", table, asked), to=TYPES["float32"])
        for table in (keys, values)
    )
    scores = body.add("com.microsoft.FusedMatMul", query, key, transB=1, alpha=scale / (cap or 1))
    if cap:
        scores = body.add("Mul", body.add("Tanh", scores), body.constant(np.float32(cap)))
    shares = body.add("Softmax", body.add("Add", scores, body.add("Reshape", mask, bounds[6])))
    body.output(goes_on, "bool")
    body.output(body.add("Concat", so_far, body.add("MatMul", shares, value), axis=1))
    return body


def plan_for(pieces: list[Piece], form: Form) -> Plan:
    key_heads, sharing = form.key_heads, form.heads // form.key_heads
    each_head = np.arange(key_heads)[:, None]
    queries, keys, masks, bounds, kept = [], [], [], [], []
    starts = np.zeros(3, np.int64)
    for row, at, key_at, blocks in _runs(pieces, form.window):
        own = np.arange(len(at) * sharing)
        kept.append(starts[0] + own)
        own = own if len(own) > 1 else own.repeat(2)  # A lone query is added up in another order.
        queries.append((row + own // sharing) * form.heads + each_head * sharing + own % sharing)
        behind = at[own // sharing, None] - key_at
        hidden = (behind < 0) | (behind >= form.window) if form.window else behind < 0
        masks.append(np.where(hidden, np.float32(-np.inf), np.float32(0)).ravel())
        # Padding repeats the sequence's own last cell: any other may hold a NaN.
        block, within = np.divmod(key_at.clip(max=at[-1]), BLOCK_TOKENS)
        keys.append((blocks[block] * BLOCK_TOKENS + within) * key_heads + each_head)
        ends = starts + np.array([len(own), len(key_at), hidden.size])
        bounds.append([*np.stack([starts, ends], 1).flat, *hidden.shape])
        starts = ends
    cells = np.array([cell for piece in pieces for cell in piece.cells])
    order = np.concatenate(kept).reshape(-1, 1, sharing) + each_head * starts[0]
    return Plan(
        cells[:, None, None] * key_heads + each_head,
        np.concatenate(queries, 1),
        np.concatenate(keys, 1),
        np.concatenate(masks),
        np.array(bounds),
        order.reshape(-1, form.heads),
    )


def _runs(
    pieces: list[Piece], window: int | None
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """For each: its first row, the positions of its queries and of its keys, and its blocks."""
    row = 0
    for piece in pieces:
        start, blocks = piece.start, np.array(piece.blocks)
        while start < piece.end:
            end = min(piece.end, _padded(start + 1))
            first = max(0, start + 1 - window) if window else 0
            yield row, np.arange(start, end), first + np.arange(_padded(end - first)), blocks
            row, start = row + end - start, end


def _padded(keys: int) -> int:
    return keys + -keys % _SPAN_STEP
