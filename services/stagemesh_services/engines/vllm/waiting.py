"""Charges the time that requests wait inside vLLM to their meters."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from stagemesh.telemetry.meter import Meter


class Waiting:
    """Requests go by their numbers."""

    def __init__(self) -> None:
        self._meters: dict[int, Meter] = {}
        self._charged: set[int] = set()
        self._by_scheduler: dict[int, set[int]] = {}

    @contextmanager
    def answering(self, number: int, meter: Meter, is_queued: bool) -> Iterator[None]:
        """`is_queued` holds until the present step ends, when vLLM says who waits."""
        self._meters[number] = meter
        self._charge(self._charged | {number} if is_queued else self._charged)
        try:
            yield
        finally:
            self._charge(self._charged - {number})
            del self._meters[number]

    def report(self, scheduler: int, names: Collection[str]) -> None:
        self._by_scheduler[scheduler] = {int(name.split("-")[1]) for name in names}
        self._charge(set().union(*self._by_scheduler.values()) & self._meters.keys())

    def _charge(self, numbers: set[int]) -> None:
        for number in numbers - self._charged:
            self._meters[number].enter_queue()
        for number in self._charged - numbers:
            self._meters[number].leave_queue()
        self._charged = numbers
