"""Finds that a replica can serve no more, because its event loop or one of its engines hangs.

Time is counted in the watchers' own rounds, so a process that was short of a CPU is not blamed.
"""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import logging
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

from stagemesh import progress
from stagemesh.process import prompt
from stagemesh.process.exits import end_if_forked
from stagemesh.process.signals import SHOW_STACKS

log = logging.getLogger(__name__)


class BreakdownError(Exception):
    """The replica has to be replaced, and there is little hope that its stage can close."""


class Threads(ThreadPoolExecutor):
    """The threads of `asyncio.to_thread`, which are stuck when a call waits and none returns."""

    def __init__(self) -> None:
        self._most = min(32, (os.cpu_count() or 1) + 4)  # asyncio's own
        super().__init__(self._most, "asyncio")
        self._calls: dict[int, object] = {}
        progress.watch(f"all {self._most} threads of asyncio.to_thread", self._work_in_hand)

    def submit(self, function: Callable[..., Any], /, *args: Any, **named: Any) -> Future[Any]:
        return super().submit(self._call, function, *args, **named)

    def _call(self, function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        self._calls[thread := threading.get_ident()] = object()
        try:
            return function(*args, **named)
        except BaseException as error:
            end_if_forked(error)
            raise
        finally:
            del self._calls[thread]

    def _work_in_hand(self) -> progress.Work | None:
        calls = frozenset(self._calls.copy().values())
        # A call that was given up stays in the queue, until a thread comes free.
        is_in_the_way = len(calls) == self._most and not self._work_queue.empty()
        return progress.Work(calls) if is_in_the_way else None


class Watchdog:
    """The loop watches the engines, a thread the loop, and faulthandler, with no GIL, the thread.

    Each waits a little over `stall_timeout`, so that the request at fault is first given its own
    status, which unlike UNAVAILABLE does not invite sending it again.
    """

    def __init__(self, stall_timeout: float, on_blocked: Callable[[str], NoReturn]) -> None:
        self._limit, self._on_blocked = stall_timeout, on_blocked
        self._interval = min(1, stall_timeout / 4)
        # A coordinator takes up to a tenth longer to find a blocked loop.
        self._blocked_seconds = 1.1 * stall_timeout + 2
        self._has_turned = True
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch_loop, name="watchdog", daemon=True)

    async def run(self) -> None:
        """Ends only by raising BreakdownError. Start it once the stage is ready."""
        self._thread.start()
        rounds: dict[Any, int] = {}
        while True:
            await asyncio.sleep(self._interval)
            self._has_turned = True
            busy = list(progress.work_in_hand())
            rounds = {key: rounds.get(key, -1) + 1 for key, _, _ in busy}
            if any(rounds.values()) and prompt.is_open():
                rounds = dict.fromkeys(rounds, 0)
            for key, name, is_excused in busy:
                if (rounds[key] - 2) * self._interval > self._limit and not is_excused:
                    raise BreakdownError(self._report(f"{name} made no progress"))

    def end_within(self, seconds: float) -> None:
        """Stops watching. A process that is still there after that long is ended."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(1)
        _end_unless_told_again(seconds)

    def _watch_loop(self) -> None:
        rounds = 0
        while True:
            _end_unless_told_again(self._blocked_seconds + 2 * self._interval + 1)
            if self._stopped.wait(self._interval):
                return
            rounds = 0 if self._has_turned or prompt.is_open() else rounds + 1
            self._has_turned = False
            if rounds * self._interval > self._blocked_seconds:
                self._on_blocked(self._report("its event loop was blocked"))

    def _report(self, what: str) -> str:
        why = f"{what} for {self._limit:g} s (limits.stall_timeout)"
        log.error("%s; the stacks of all threads follow", why)
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        for ident, frame in sys._current_frames().items():
            stack = "".join(traceback.format_stack(frame))
            log.error("thread %s:\n%s", names.get(ident, ident), stack)
        for child in multiprocessing.active_children():  # such as vLLM's core
            if child.pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child.pid, SHOW_STACKS)
        return why


def _end_unless_told_again(seconds: float) -> None:
    """Then all stacks go to standard error, and the exit status is 1."""
    # It starts a thread, for which there may be no memory, and takes no time beyond its clock's.
    with contextlib.suppress(RuntimeError, OverflowError):
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)
