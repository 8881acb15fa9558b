"""Freed memory is reused without page faults."""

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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_a_new_threads_large_pieces_come_from_pages_that_are_in_place():
    plain, kept = (
        int(subprocess.check_output([sys.executable, "-c", COUNT_FAULTS.format(keeps=keeps)]))
        for keeps in (False, True)
    )
    assert kept < 100 and kept < plain / 2
