"""Replays a model's layers as CUDA graphs, one for each of a few numbers of rows.

The model's head stays outside, so a plugin's `postprocess` is plain Python. Launching what follows
the layers costs nothing either: it happens while the GPU runs them.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from stagemesh_services.engines.cuda_graph import Recorder, cause
from stagemesh_services.engines.hooks import Hooks
from stagemesh_services.engines.torch.attention import Piece
from stagemesh_services.engines.torch.gpu.paged_batch import SMALL_STEP, PagedBatch, plan_length
from stagemesh_services.engines.torch.kv_cache import KVCache

logger = logging.getLogger(__name__)

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, *range(256, 1792, 128))
_LARGEST = 1792
# The inputs that can differ between replays, each with the axis of its rows.
_ROW_AXES = {"inputs_embeds": 1, "position_ids": -1}
_MOST_FORMS = 4


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: dict[str, torch.Tensor]
    output: Any
    attention_calls: int
    layer_output: torch.Tensor | None


class LayerGraphs:
    """A stand-in for `layers.forward`. A step that no graph fits runs as it did before."""

    def __init__(
        self,
        layers: Any,
        cache: KVCache,
        windows: list[int | None],
        hooks: Hooks | None,
        most_pieces: int,
        most_rows: int,
        context_length: int,
    ) -> None:
        self._layers = layers
        self._eager = layers.forward
        self._names = list(inspect.signature(layers.forward).parameters)
        self._device = next(layers.parameters()).device
        self._cache, self._windows, self._hooks = cache, windows, hooks
        self._most_pieces = most_pieces
        # A plugin's own tensors have their rows where the embeddings do, if it shows them at load.
        examples = hooks.example_inputs.items() if hooks else ()
        own = [name for name, each in examples if getattr(each, "shape", ())[1:2] == (1,)]
        self._row_axes = dict.fromkeys(own, 1) | _ROW_AXES
        largest = min(most_rows, _LARGEST)
        self.sizes = [size for size in _SIZES if size < 0.95 * largest] + [largest]
        # A step of single tokens has graphs of its own, which spare it a launch in every layer.
        self._most_singles = next((size for size in self.sizes if size >= most_pieces), 0)
        length = plan_length(cache, largest, most_pieces, context_length)
        self._plan = torch.zeros(length, dtype=torch.long, device=self._device)
        self._recorder = Recorder(self._device)
        # By the form of the layers' arguments, then by size and whether all rows are singles.
        self.by_form: dict[tuple[Any, ...], dict[tuple[int, bool], _Graph]] = {}
        self.replays = 0
        layers.forward = self._forward

    def batch(self, pieces: list[Piece]) -> PagedBatch:
        rows = sum([len(piece.token_ids) for piece in pieces])
        size = next((size for size in self.sizes if size >= rows), None)
        return self._batch(pieces, size, rows == len(pieces) <= self._most_singles)

    def _batch(self, pieces: list[Piece], size: int | None, only_singles: bool) -> PagedBatch:
        static = (self._plan, size, self._most_pieces) if size else None
        return PagedBatch(pieces, self._cache, self._windows, self._device, static, only_singles)

    def _forward(self, *args: Any, **named: Any) -> Any:
        given = dict(zip(self._names, args, strict=False)) | named
        batch = given.pop("packed_batch", None)
        is_static = getattr(batch, "is_static", False)
        form = _form(given, batch.row_count, self._row_axes) if is_static else None
        if form is not None and form not in self.by_form and len(self.by_form) < _MOST_FORMS:
            self.by_form[form] = self._capture_all(given)
        graphs = self.by_form.get(form) if form is not None else None
        if not graphs or not (graph := graphs.get((batch.size, batch.only_singles))):
            return self._eager(*args, **named)

        rows = batch.row_count
        for name, static in graph.inputs.items():
            static.narrow(self._row_axes[name], 0, rows).copy_(given[name], non_blocking=True)
            if rows < batch.size and name != "position_ids":
                # Rows left from earlier steps would each call for experts of their own.
                static[:, rows:].zero_()
        graph.replay()
        self.replays += 1
        batch.attention_calls = graph.attention_calls
        if self._hooks:
            self._hooks.layer_output = graph.layer_output
        # A copy, since a plugin may keep it.
        return type(graph.output)(last_hidden_state=graph.output[0][:, :rows].clone())

    def _capture_all(self, given: dict[str, Any]) -> dict[tuple[int, bool], _Graph]:
        """Every size at once, so that no later step waits for a capture."""
        graphs: dict[tuple[int, bool], _Graph] = {}
        step_plan = self._plan.clone()
        try:
            self._check_no_hooks()
            for size in self.sizes:
                if size <= max(SMALL_STEP, self._most_singles):
                    graphs[size, True] = self._capture(given, size, True)
                if size > SMALL_STEP:
                    graphs[size, False] = self._capture(given, size, False)
        except Exception as error:
            sizes = sorted({size for size, _ in graphs})
            self.sizes = sizes if not self.by_form else self.sizes
            which = f"steps of more than {sizes[-1]} tokens" if graphs else "steps"
            logger.warning("%s run without CUDA graphs: %s", which, cause(error))
        self._plan.copy_(step_plan)
        return graphs

    def _capture(self, given: dict[str, Any], size: int, only_singles: bool) -> _Graph:
        batch = self._batch([], size, only_singles)  # all padding, so the cache stays as it is
        inputs = {}
        for name, axis in self._row_axes.items():
            if given.get(name) is not None:
                shape = list(given[name].shape)
                shape[axis] = size
                inputs[name] = torch.zeros(shape, dtype=given[name].dtype, device=self._device)

        def run() -> tuple[Any, torch.Tensor | None]:
            batch.attention_calls = 0
            output = self._eager(**given | inputs, packed_batch=batch)
            if list(output.keys()) != ["last_hidden_state"]:
                raise NotImplementedError("the model's layers give more than hidden states")
            return output, self._hooks.layer_output if self._hooks else None

        # The check is for the whole process, so it is made only before any request is served.
        replay, (output, layer_output) = self._recorder.record(run, check=not self.by_form)
        return _Graph(replay, inputs, output, batch.attention_calls, layer_output)

    def _check_no_hooks(self) -> None:
        for name, module in self._layers.named_modules():
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                ours = isinstance(getattr(hook, "__self__", None), Hooks)
                if name and not ours and not hook.__module__.startswith("transformers."):
                    raise NotImplementedError(f"a replay would skip the forward hook on {name}")


def _form(given: dict[str, Any], rows: int, axes: dict[str, int]) -> tuple[Any, ...] | None:
    """What a graph takes for granted about its arguments. None if no graph can take these."""
    form: list[Any] = []
    for name, value in given.items():
        if value is None:
            continue
        if isinstance(value, bool | int | float | str):
            form.append((name, value))
        elif name in axes and isinstance(value, torch.Tensor) and value.dim() > 1:
            shape = list(value.shape)
            if shape.pop(axes[name]) != rows:
                return None
            form.append((name, value.dtype, *shape))
        else:
            return None
    return tuple(form)
