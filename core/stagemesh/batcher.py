"""The batch engine: gathers waiting calls into one, on a thread of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from stagemesh.stepper import Stepper

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """`await batcher(item)` runs `fn([item, ...])` with whatever else is waiting.

    `fn` returns one result per item, in order. No timer is involved: a batch is what queued while
    the last one ran, the most urgent first. An item takes `size(item)` of its places. When `fn`
    raises, its items are tried one by one, so a bad item fails alone. `name` is the metrics'
    `engine` label.
    """

    def __init__(
        self,
        fn: Callable[[list[Item]], Sequence[Result]],
        max_batch_size: int = 8,
        *,
        name: str = "batch",
        size: Callable[[Item], int] = lambda item: 1,
    ) -> None:
        # Jobs of one step. The result is boxed, since it may be None.
        self._stepper: Stepper[Item, tuple[Result]] = Stepper(
            fn, lambda _, result: ((result,), True), max_batch_size, name=name, size=size
        )

    async def __call__(self, item: Item) -> Result:
        [(result,)] = [boxed async for boxed in self._stepper(item)]
        return result
