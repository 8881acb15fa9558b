"""Has the kernel kill processes that a library starts, when this one dies."""

from __future__ import annotations

import fcntl
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_POLL_SECONDS = 0.02


class Lifelines:
    """Holds both ends of a pipe for each child: when either closes, the other sends SIGKILL.

    That needs nothing of the child, so it holds while the child is importing, or stuck.
    """

    def __init__(self) -> None:
        self._pipes: dict[int, tuple[int, int]] = {}

    @contextmanager
    def tying_new_children(self) -> Iterator[None]:
        """For a block that starts children with multiprocessing, and then waits for them."""
        earlier, done = set(multiprocessing.active_children()), threading.Event()

        def poll() -> None:
            while not done.wait(_POLL_SECONDS):
                for child in set(multiprocessing.active_children()) - earlier:
                    if child.pid and child.pid not in self._pipes:
                        self._tie(child.pid)

        thread = threading.Thread(target=poll, name="lifelines", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def cut(self) -> None:
        while self._pipes:
            for end in self._pipes.popitem()[1]:
                os.close(end)

    def _tie(self, pid: int) -> None:
        self._pipes[pid] = os.pipe()
        for end in self._pipes[pid]:
            with suppress(ProcessLookupError):
                fcntl.fcntl(end, fcntl.F_SETOWN, pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
