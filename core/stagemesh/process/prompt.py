"""`breakpoint()` in a mesh process: pdb, on the terminal that the mesh was started from.

A child's standard input is its settings and its session is its own, so it is told the path.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import sys
import time
from typing import Any

log = logging.getLogger(__name__)

_TERMINAL = "STAGEMESH_TERMINAL"

# When this process last left a prompt. Infinite while it is at one.
left_at = -math.inf


def environment() -> dict[str, str]:
    """This process's own, for a child. A PYTHONBREAKPOINT of the user's stands."""
    return {"PYTHONBREAKPOINT": f"{__name__}.set_trace", **os.environ, _TERMINAL: _terminal()}


def _terminal() -> str:
    with contextlib.suppress(OSError, AttributeError):  # Windows has no names for them.
        return os.ttyname(0)
    return os.environ.get(_TERMINAL, "")


def _open(mode: str) -> Any:
    return open(os.open(_terminal(), os.O_RDWR | os.O_NOCTTY), mode, errors="replace")


def is_open() -> bool:
    """Whether any process has a prompt on this terminal."""
    import fcntl  # Not at the top: clients import this module, on Windows too.

    try:
        with _open("r") as terminal:
            fcntl.flock(terminal, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def set_trace(*, header: str = "") -> None:
    import fcntl
    import pdb

    class Prompt(pdb.Pdb):
        def interaction(self, *args: Any) -> None:
            global left_at
            with _open("r") as lock:  # One at a time, or two would share what is typed.
                fcntl.flock(lock, fcntl.LOCK_EX)
                left_at = math.inf
                try:
                    super().interaction(*args)
                finally:
                    left_at = time.monotonic()

    frame = sys._getframe(1)
    try:
        prompt = Prompt(stdin=_open("r"), stdout=_open("w"), nosigint=True)
    except OSError:
        where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return log.warning("skipping the breakpoint() at %s: there is no terminal", where)
    prompt.message(header)
    prompt.set_trace(frame)
