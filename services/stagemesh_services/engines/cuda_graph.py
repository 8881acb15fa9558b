"""CUDA graphs for any function of tensors, and the one routine that captures them."""

from __future__ import annotations

import logging
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

logger = logging.getLogger(__name__)

T = TypeVar("T")
_KEPT = 16


def graphed(
    fn: Callable[..., T],
    device: torch.device | str,
    buckets: Iterable[Sequence[torch.Tensor]] | None = None,
) -> Callable[..., T]:
    """`fn` in inference mode, replayed as CUDA graphs on a GPU. Tensors are moved to `device`.

    `buckets` are example inputs, smallest first. A call's tensors go into the corner of the first
    that they fit in, so `fn` must ignore padding, and its outputs keep theirs. Give them while the
    stage loads: they are captured at once, under a check that holds for the whole process.

    Without buckets, a graph is captured for each set of shapes and other arguments as it comes.
    Either way, outputs are good until the next call, and one thread calls at a time.
    """
    graphs = _Graphed(fn, torch.device(device))
    if not _has_graphs(torch.device(device)):
        return graphs.plain
    if buckets is None:
        return graphs.by_shape
    graphs.capture_buckets(list(buckets))
    return graphs.by_bucket


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _fits(shape: torch.Size, room: torch.Size) -> bool:
    return len(shape) == len(room) and all(map(operator.le, shape, room))


class _Graph(NamedTuple):
    inputs: list[Any]
    replay: Callable[[], None]
    outputs: Any


class _Graphed:
    def __init__(self, fn: Callable[..., Any], device: torch.device) -> None:
        self._fn, self._device = fn, device
        self._recorder = Recorder(device) if _has_graphs(device) else None
        self._buckets: list[_Graph] = []
        self._shapes: dict[tuple[Any, ...], _Graph] = {}

    @torch.inference_mode()
    def plain(self, *inputs: Any) -> Any:
        return self._fn(*self._moved(inputs, copy=False))

    @torch.inference_mode()
    def capture_buckets(self, examples: list[Sequence[torch.Tensor]]) -> None:
        # The largest first, so that the others fit in its memory.
        graphs = [self._capture(example, check=True) for example in reversed(examples)]
        self._buckets = [graph for graph in reversed(graphs) if graph]
        torch.cuda.empty_cache()  # No other stream could use what the trial runs left.

    @torch.inference_mode()
    def by_bucket(self, *inputs: torch.Tensor) -> Any:
        for buffers, replay, outputs in self._buckets:
            pairs = list(zip(buffers, inputs, strict=True))
            # By shapes alone, since every operation on a tensor hands the GIL to another thread.
            if all(_fits(each.shape, buffer.shape) for buffer, each in pairs):
                for buffer, each in pairs:
                    is_whole = buffer.shape == each.shape
                    corner = buffer if is_whole else buffer[tuple(map(slice, each.shape))]
                    corner.copy_(each, non_blocking=True)
                replay()
                return outputs
        return self.plain(*inputs)

    @torch.inference_mode()
    def by_shape(self, *inputs: Any) -> Any:
        key = tuple([(x.dtype, x.shape) if torch.is_tensor(x) else (type(x), x) for x in inputs])
        # Requests are being served, so a wait is found only by the capture's own failure.
        if not (graph := self._shapes.pop(key, None) or self._capture(inputs, check=False)):
            return self.plain(*inputs)
        self._shapes[key] = graph
        if len(self._shapes) > _KEPT:
            del self._shapes[next(iter(self._shapes))]
        for buffer, each in zip(graph.inputs, inputs, strict=True):
            if torch.is_tensor(each):
                buffer.copy_(each, non_blocking=True)
        graph.replay()
        return graph.outputs

    def _capture(self, example: Sequence[Any], check: bool) -> _Graph | None:
        if self._recorder is None:
            return None
        inputs = self._moved(example, copy=True)
        try:
            return _Graph(inputs, *self._recorder.record(lambda: self._fn(*inputs), check))
        except Exception as error:
            self._fn(*inputs)  # Raises if the fault is not the capture's.
            self._recorder = None
            name = getattr(self._fn, "__qualname__", self._fn)
            logger.warning("%s runs without CUDA graphs: %s", name, cause(error))
            return None

    def _moved(self, inputs: Sequence[Any], copy: bool) -> list[Any]:
        return [x.to(self._device, copy=copy) if torch.is_tensor(x) else x for x in inputs]


class Recorder:
    """Captures graphs that share their memory: what one gives is good until the next replay."""

    def __init__(self, device: torch.device) -> None:
        # A graph's kernels keep the priority of the stream that captured them.
        self._stream = torch.cuda.Stream(device, torch.cuda.current_stream(device).priority)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], Any], check: bool) -> tuple[Callable[[], None], Any]:
        """`check` makes a wait an error in every thread, so it is only for use while loading."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                run()  # Libraries compile and set themselves up outside the graph.
                if check:
                    # A capture's failure can leave torch's random generator unusable.
                    _run_without_waits(run)
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    result = run()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(self._stream)
        return graph.replay, result


def cause(error: BaseException) -> str:
    """Why a capture failed. Ending a spoiled capture raises a second, vaguer error."""
    return str(error.__context__ or error).strip().partition("\n")[0]


def _run_without_waits(run: Callable[[], Any]) -> None:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode(before)
