"""A system is a tree of processes, with its client at the root. Linux only."""

import contextlib
import os
import socket
import time
from pathlib import Path


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def status(pid, field):
    """A number from /proc/PID/status."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"\n{field}:")[2].split()[0])


def tree(root):
    """By parent, not by process group: most systems give each worker a group of its own."""
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            parents[int(name)] = status(name, "PPid")
    pids = [root]
    for pid in pids:
        pids += [child for child, parent in parents.items() if parent == pid]
    return pids


def cpu_seconds(root):
    """Of every thread in the tree, but for the time that this call takes."""
    global _own_seconds
    began, total = time.thread_time(), 0.0
    for pid in tree(root):
        with contextlib.suppress(OSError):
            total += time.clock_gettime(
                ~pid << 3 | 2
            )  # clock_getcpuclockid; /proc counts in 10 ms.
    _own_seconds += time.thread_time() - began
    return total - _own_seconds


_own_seconds = 0.0


def send_signal(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
