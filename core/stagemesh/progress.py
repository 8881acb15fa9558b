"""Lets a worker see what each of its engines is busy with, so that it can tell when one hangs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple
from weakref import WeakMethod


class Work(NamedTuple):
    # It changes whenever the engine has finished a piece of work.
    piece: Hashable
    # Whether this piece may take any time, as things stand.
    is_excused: bool = False


# Gives None while its engine is idle. It is asked about once a second, on the worker's event loop.
Probe = Callable[[], Work | None]

_names: dict[WeakMethod[Probe], str] = {}


def watch(name: str, probe: Probe) -> None:
    """`probe` is a method, and is asked for as long as its object lives."""
    _names[WeakMethod(probe, _names.pop)] = name


def work_in_hand() -> Iterator[tuple[Hashable, str, bool]]:
    """For each busy engine: a key that is the same until it moves on, its name, and its excuse."""
    for reference, name in _names.copy().items():
        if (probe := reference()) and (work := probe()):
            yield (id(reference), work.piece), name, work.is_excused
