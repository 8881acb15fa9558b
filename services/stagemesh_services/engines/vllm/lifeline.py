"""Has processes that a library starts killed when this one dies."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stagemesh.process.children import kill_at_hangup

_POLL_SECONDS = 0.02


class Lifelines:
    """Holds both ends of a pipe for each child: when the pipe closes, the child gets SIGKILL.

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
        reader, writer = self._pipes[pid] = os.pipe()
        with suppress(ProcessLookupError):
            kill_at_hangup(reader, pid, writer)
