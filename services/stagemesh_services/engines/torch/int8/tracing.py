"""Turns what a model's own code does to its inputs into a graph, operator by operator.

So no architecture is described here, and one that does anything unknown is refused. Every value in
the graph is float32. Only the number of rows may vary, so it is traced with a number that divides
no other size.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from stagemesh_services.engines.torch.int8.graph import Graph
from stagemesh_services.engines.torch.int8.weights import Weights

_COPIES = {"to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach", "dropout"}
_RESHAPES = {"view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "flatten", "unflatten"}
_LAYOUTS = {*_COPIES, *_RESHAPES, "slice", "select", "expand", "transpose"}
_PLAIN = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "pow": "Pow", "matmul": "MatMul",
    "neg": "Neg", "cos": "Cos", "sin": "Sin", "tanh": "Tanh", "sigmoid": "Sigmoid", "relu": "Relu",
}  # fmt: skip


class Tracer(TorchDispatchMode):
    """Inside it, whatever is computed from a `known` tensor is added to `graph`.

    The tensors have the right shapes, but their numbers mean nothing.
    """

    def __init__(self, graph: Graph, weights: Weights, rows: int) -> None:
        super().__init__()
        self.graph, self._weights, self.rows = graph, weights, rows
        self.known = WeakIdKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled, and skipping it would import it.

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), named: Any = None
    ) -> Any:
        named, name = named or {}, operator.overloadpacket.__name__
        given = (each for each in tree_leaves((args, named)) if isinstance(each, Tensor))
        if not any(each in self.known for each in given):
            return operator(*args, **named)
        if name == "linear":
            return self._linear(*args, **named)
        rule: Callable[..., Any] | None = getattr(self, f"_on_{name}", None)
        if not (rule or name in _PLAIN or name in _LAYOUTS):
            return self._in_parts(operator, args, named)
        result = operator(*args, **named)
        results = list(result) if isinstance(result, list | tuple) else [result]
        # Positions are integers, which the graph has as floats. So they may only be moved about.
        is_moved = name in _LAYOUTS and not args[0].is_floating_point()
        if not (is_moved or results[0].is_floating_point()):
            raise NotImplementedError(f"it computes {name} on integers")
        if rule:
            made = rule(result, *args, **named)
        elif name in _PLAIN and not named:
            made = self.graph.add(_PLAIN[name], *map(self.value, args))
        elif name in _RESHAPES or (name == "select" and result.numel() == args[0].numel()):
            made = self.reshaped(self.value(args[0]), result.shape)
        elif name in _LAYOUTS and _is_alike(result, args[0]):
            made = self.value(args[0])
        else:
            raise NotImplementedError(f"it uses {operator} in an unusual way")
        self.known.update(zip(results, made if isinstance(made, list) else [made], strict=True))
        return result

    def value(self, given: Tensor | float) -> str:
        if not isinstance(given, Tensor):
            return self.graph.constant(np.float32(given))
        return self.known.get(given) or self.graph.constant(given.float())

    def reshaped(self, value: str, shape: Any) -> str:
        sizes = [-1 if size % self.rows == 0 else size for size in shape]
        return self.graph.add("Reshape", value, self.graph.constant(sizes))

    def _check_axes(self, given: Tensor, *axes: int) -> None:
        if any(given.shape[axis] % self.rows == 0 < given.shape[axis] for axis in axes):
            raise NotImplementedError("it mixes a step's rows outside its attention")

    def _in_parts(self, operator: Any, args: Any, named: Any) -> Any:
        with self:
            result = operator.decompose(*args, **named)
        if result is NotImplemented:
            raise NotImplementedError(f"it uses {operator}")
        return result

    def _linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = rows.new_zeros(*rows.shape[:-1], len(weight))
        self.known[result] = self._weights.add_linear(self.graph, self.value(rows), weight, bias)
        return result

    # Each rule takes the result, and then the operator's own arguments.

    def _on_transpose(self, result: Tensor, given: Tensor, first: int, second: int) -> str:
        order = list(range(given.dim()))
        order[first], order[second] = order[second], order[first]
        return self.graph.add("Transpose", self.value(given), perm=order)

    def _on_slice(
        self, result: Tensor, given: Tensor, axis: int = 0, start: Any = None, end: Any = None,
        step: int = 1,
    ) -> str:  # fmt: skip
        if result.shape == given.shape:
            return self.value(given)
        self._check_axes(given, axis)
        start, end, step = slice(start, end, step).indices(given.shape[axis])
        bounds = (self.graph.constant([each]) for each in (start, end, axis, step))
        return self.graph.add("Slice", self.value(given), *bounds)

    def _on_split_with_sizes(
        self, results: list[Tensor], given: Tensor, _: Any, axis: int = 0
    ) -> list[str]:
        self._check_axes(given, axis)
        sizes = self.graph.constant([each.shape[axis] for each in results])
        return self.graph.add_several(len(results), "Split", self.value(given), sizes, axis=axis)

    _on_split = _on_split_with_sizes

    def _on_cat(self, result: Tensor, parts: list[Tensor], axis: int = 0) -> str:
        for part in parts:
            self._check_axes(part, axis)
        return self.graph.add("Concat", *map(self.value, parts), axis=axis)

    def _on_mean(self, result: Tensor, given: Tensor, axes: Any = None, keeps: bool = False) -> str:
        if not axes:
            raise NotImplementedError("it takes a mean of all that a step has")
        self._check_axes(given, *axes)
        return self.graph.add("ReduceMean", self.value(given), axes=axes, keepdims=int(keeps))

    def _on_rsqrt(self, result: Tensor, given: Tensor) -> str:
        return self.graph.add("Reciprocal", self.graph.add("Sqrt", self.value(given)))

    def _on_silu(self, result: Tensor, given: Tensor) -> str:
        return self.graph.add("com.microsoft.QuickGelu", self.value(given), alpha=1.0)

    def _on_gelu(self, result: Tensor, given: Tensor, approximate: str = "none") -> str:
        kind = "Gelu" if approximate == "none" else "FastGelu"
        return self.graph.add(f"com.microsoft.{kind}", self.value(given))

    def _on_rms_norm(
        self, result: Tensor, given: Tensor, shape: list[int], weight: Any = None, eps: Any = None
    ) -> str:
        scale = self.value(torch.ones(shape) if weight is None else weight)
        how = {"axis": -len(shape), "epsilon": torch.finfo().eps if eps is None else eps}
        return self.graph.add("SimplifiedLayerNormalization", self.value(given), scale, **how)

    def _on_layer_norm(
        self, result: Tensor, given: Tensor, shape: list[int], weight: Any = None, bias: Any = None,
        eps: float = 1e-5, *_: Any,
    ) -> str:  # fmt: skip
        scale = self.value(torch.ones(shape) if weight is None else weight)
        shift = self.value(torch.zeros(shape) if bias is None else bias)
        how = {"axis": -len(shape), "epsilon": eps}
        return self.graph.add("LayerNormalization", self.value(given), scale, shift, **how)


def _is_alike(result: Tensor, given: Tensor) -> bool:
    return result.shape == given.shape and result.dtype in (given.dtype, torch.float32)


def rows_to_trace(model: torch.nn.Module) -> int:
    """A number of rows that cannot be taken for one of the model's sizes."""
    sizes = math.lcm(*(size or 1 for weight in model.parameters() for size in weight.shape))
    return next(rows for rows in range(11, 1000) if math.gcd(rows, sizes * 210) == 1)
