"""Caps on a server's memory and time, under which a leak or a hang fails and harms nothing."""

import contextlib
import threading
import time

import psutil

MIB = 1 << 20


def resident_mib(pid):
    return psutil.Process(pid).memory_info().rss / MIB


def descriptors(pid):
    return psutil.Process(pid).num_fds()


@contextlib.contextmanager
def capped(pid, mib, seconds=90):
    """Kills the server and fails if it or a child grows by over `mib`, or the block is too long.

    The limit on time is against hangs, not a measure of speed.
    """
    server = psutil.Process(pid)
    before = {each: each.memory_info().rss for each in (server, *server.children())}
    deadline, over, broken = time.monotonic() + seconds, threading.Event(), []

    def watch():
        while not (broken or over.wait(0.05)):
            for process, rss in before.items():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if (grown := (process.memory_info().rss - rss) / MIB) > mib:
                        broken.append(f"{process.cmdline()} grew by {grown:.0f} MiB, over {mib}")
            if time.monotonic() > deadline:
                broken.append(f"it took over {seconds} s")
        if broken:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.kill()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        assert not broken, broken[0]
