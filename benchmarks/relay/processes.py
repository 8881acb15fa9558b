"""A system is a tree of processes, with its client at the root. Linux only."""

import contextlib
import itertools
import os
import secrets
import socket
import time
from pathlib import Path

# Below those that the kernel hands out, which it could give to another before we listen.
_PORTS = range(12_000, 30_000)
_next_port = itertools.count(secrets.randbelow(len(_PORTS)))


def free_ports(count):
    """None of which this process has had lately."""
    ports = []
    while len(ports) < count:
        port = _PORTS[next(_next_port) % len(_PORTS)]
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
    return ports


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
