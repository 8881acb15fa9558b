"""The signals that ask a mesh process to stop."""

from __future__ import annotations

import asyncio
import os
import signal
import threading

_STOPPING = (signal.SIGTERM, signal.SIGINT)
# What a stuck worker sends its children. Those that have no handler for it ignore it.
SHOW_STACKS = getattr(signal, "SIGURG", 0)


def stop_signal() -> asyncio.Event:
    """Set by the first SIGTERM or SIGINT. A second SIGINT ends the process at once."""
    event = asyncio.Event()
    loop = asyncio.get_running_loop()

    def stop() -> None:
        event.set()
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    for number in _STOPPING:
        loop.add_signal_handler(number, stop)
    return event


def spare_forked_children() -> None:
    """Has a fork of this process take those signals as any program does.

    It would inherit our handlers, which ignore the signal there and pass it to our event loop.
    They are held back during the fork, since the child may be sent one before it first runs.
    """
    forking, ours = threading.local(), os.getpid()

    def hold() -> None:
        forking.is_ours = os.getpid() == ours  # A child's own handlers are its own business.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)

    def let_through() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        if forking.is_ours:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
        let_through()

    os.register_at_fork(before=hold, after_in_parent=let_through, after_in_child=reset)
