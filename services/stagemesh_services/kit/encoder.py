"""One pass of a network over inputs of any length, shared by requests and run as CUDA graphs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from stagemesh import Batcher
from stagemesh_services.engines import cuda_graph

Item = tuple[torch.Tensor, ...]
# How many items, and how long.
Bucket = tuple[int, int]


class Encoder:
    """`await encoder(*tensors)` gives one item's rows, on `device`, from a pass that others share.

    An item is CPU tensors with the same first axis, its length, and otherwise like `example`.
    `fn(lengths, *tensors)` gets `[batch, length, ...]` padded with zeros, and returns
    `[batch, rows, ...]`, of which an item owns the first `rows(length)`. It must keep items apart,
    and never wait for the GPU. A place with no item holds zeros of the full length.

    `buckets` are the passes, as `(batch, length)`, which a GPU captures at once: make an `Encoder`
    while the stage loads. An item too long for them runs alone, unpadded and with no graph. A CPU
    pads nothing, so only items of one length share a pass. `name` is the metrics' `engine` label.
    """

    def __init__(
        self,
        fn: Callable[..., torch.Tensor],
        device: torch.device | str,
        example: Sequence[torch.Tensor],
        buckets: Iterable[Bucket],
        *,
        rows: Callable[[int], int] = lambda length: length,
        name: str = "encoder",
    ) -> None:
        self._buckets = sorted(set(buckets), key=lambda each: (math.prod(each), each))
        if not self._buckets or min(map(min, self._buckets)) < 1:
            raise ValueError(f"buckets must be pairs of at least 1, got {self._buckets}")
        self._device, self._rows = torch.device(device), rows
        self._forms = [(each.shape[1:], each.dtype) for each in example]
        self._pads = cuda_graph._has_graphs(self._device)
        self._stream: torch.cuda.Stream | None = None
        if self._device.type == "cuda":
            # Somebody waits for each of these short passes, so they go ahead of an engine's step.
            self._stream = torch.cuda.Stream(self._device, priority=-1)
            self._stream.wait_stream(torch.cuda.current_stream(self._device))  # for the weights
        # Pinned once, since pinning is slow and can stall the GPU.
        self._staging: list[torch.Tensor] = []
        if self._pads:
            most = max(batch for batch, _ in self._buckets), math.prod(self._buckets[-1])
            self._staging = self._allocate(*most, pinned=self._stream is not None)
        with self._on_stream():
            examples = (self._padded([], each, self._staging) for each in self._buckets)
            # Copies, since each example is written over the last.
            copies = ([tensor.clone() for tensor in each] for each in examples)
            self._run = cuda_graph.graphed(fn, self._device, copies)
            # A graph's first replay uploads it.
            for bucket in self._buckets if self._stream is not None else ():
                self._pass([], bucket)
        self._places = math.lcm(*(batch for batch, _ in self._buckets))
        self._batcher = Batcher(self._encode, self._places, size=self._size, name=name)

    async def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        got = [tuple(each.shape) for each in tensors]
        length = got[0][0] if got and got[0] else 0
        if not length or got != [(length, *shape) for shape, _ in self._forms]:
            wanted = [("n", *shape) for shape, _ in self._forms]
            raise ValueError(f"an item's shapes must be {wanted}, with n at least 1, got {got}")
        return await self._batcher(tensors)

    def _size(self, item: Item) -> int:
        """Its share of the fullest pass that it fits in, so that a batch is about one pass."""
        batches = (batch for batch, length in self._buckets if length >= len(item[0]))
        return self._places // max(batches, default=1)

    def _encode(self, items: list[Item]) -> list[torch.Tensor]:
        done: dict[int, torch.Tensor] = {}
        with self._on_stream():
            for chosen, bucket in self._plan([len(item[0]) for item in items]):
                done.update(
                    zip(chosen, self._pass([items[at] for at in chosen], bucket), strict=True)
                )
        return [done[at] for at in range(len(items))]

    def _plan(self, lengths: list[int]) -> Iterator[tuple[list[int], Bucket]]:
        """Each pass takes the longest item left, in the least bucket that holds the most others."""
        left = sorted(range(len(lengths)), key=lambda at: -lengths[at])
        while left:
            longest = lengths[left[0]]
            if self._pads:
                fitting = [each for each in self._buckets if each[1] >= longest]
                bucket = max(fitting or [(1, longest)], key=lambda each: min(each[0], len(left)))
            else:
                bucket = lengths.count(longest), longest
            yield left[: bucket[0]], bucket
            left = left[bucket[0] :]

    @torch.inference_mode()
    def _pass(self, items: list[Item], bucket: Bucket) -> list[torch.Tensor]:
        is_staged = self._pads and bucket in self._buckets
        memory = self._staging if is_staged else self._allocate(bucket[0], math.prod(bucket))
        try:
            output = self._run(*self._padded(items, bucket, memory))
            # Copies, since the next pass writes over these, and a view would keep all of them.
            own = [output[at, : self._rows(len(item[0]))].clone() for at, item in enumerate(items)]
        finally:
            if self._stream is not None:
                self._stream.synchronize()  # The rows are ready, and the staging is free again.
        for each in own if self._stream is not None else ():
            each.record_stream(torch.cuda.default_stream(self._device))
        return own

    def _allocate(self, items: int, rows: int, pinned: bool = False) -> list[torch.Tensor]:
        forms = [((items,), torch.long), *(((rows, *shape), dtype) for shape, dtype in self._forms)]
        return [torch.empty(shape, dtype=dtype, pin_memory=pinned) for shape, dtype in forms]

    @staticmethod
    def _padded(
        items: list[Item], bucket: Bucket, memory: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """The lengths and tensors of a whole bucket, so that a graph keeps nothing of the last."""
        batch, length = bucket
        lengths = [len(item[0]) for item in items]
        # Not 0, for which attention has no keys.
        inputs = [memory[0][:batch].copy_(torch.tensor(lengths + [length] * (batch - len(items))))]
        for index, flat in enumerate(memory[1:]):
            padded = flat[: batch * length].unflatten(0, bucket).zero_()
            for at, item in enumerate(items):
                padded[at, : lengths[at]] = item[index]
            inputs.append(padded)
        return inputs

    def _on_stream(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
