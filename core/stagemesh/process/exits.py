"""Keeps `sys.exit()` in a stage's code from ending more than its request, or its own fork."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import sys
import threading
import traceback
from typing import Any

log = logging.getLogger(__name__)

_pid: int | None = None


def note_worker() -> None:
    """From now on, any other process that runs this one's code is a stage's fork."""
    global _pid
    _pid = os.getpid()


def run_until_done(loop: asyncio.AbstractEventLoop, work: asyncio.Future[Any]) -> None:
    """asyncio stops its loop at a SystemExit or KeyboardInterrupt in any task or callback.

    It loses nothing by that, and a task keeps the error for whoever awaits it. So going on makes
    them errors like any other, at no cost to the tasks that raise none.
    """
    work.add_done_callback(lambda _: loop.stop())
    while not work.done():
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            end_if_forked(error)
            log.warning("a task or a callback tried to exit, which ends only that", exc_info=error)


def end_if_forked(error: BaseException) -> None:
    """Call it on catching a stage's error: after `os.fork`, a second worker would carry on."""
    # The thread that forked is the child's main one. Any other is the child's own.
    if _pid in (None, os.getpid()) or threading.current_thread() is not threading.main_thread():
        return
    code = error.code if isinstance(error, SystemExit) else error
    try:
        if not isinstance(code, int | None):
            traceback.print_exception(error)
        flush_output()
    finally:
        os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def flush_output() -> None:
    """What `os._exit` would lose."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # A stage may have closed or replaced it.
            stream.flush()
