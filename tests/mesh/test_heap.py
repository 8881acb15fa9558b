"""Freed memory is reused without page faults, and given back by a quiet process."""

import platform
import subprocess
import sys

import pytest

COUNT_FAULTS = """
import resource, threading
from stagemesh.process import heap
if {keeps}:
    heap.keep_freed_memory(128 << 20)
    heap.touch_memory(128 << 20)
faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
before = faults()
thread = threading.Thread(target=lambda: [b"x" * (1 << 20) for _ in range(100)])
thread.start()
thread.join()
print(faults() - before)
"""

FREE_A_LITTLE = """
import time, psutil
from stagemesh.process import heap
heap.QUIET_SECONDS = 0.1
heap.keep_freed_memory()
size = lambda: psutil.Process().memory_info().rss >> 20
before = size()
heap.give_back_when_quiet(worth=1 << 20)
heap.touch_memory(8 << 20)
while size() > before + 2:
    time.sleep(0.05)
"""

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="the settings are glibc's"
)


def test_a_new_threads_large_pieces_come_from_pages_that_are_in_place():
    plain, kept = (
        int(subprocess.check_output([sys.executable, "-c", COUNT_FAULTS.format(keeps=keeps)]))
        for keeps in (False, True)
    )
    assert kept < 100 and kept < plain / 2


def test_a_quiet_process_gives_back_as_little_as_it_finds_worth_it():
    subprocess.run([sys.executable, "-c", FREE_A_LITTLE], check=True, timeout=60)
