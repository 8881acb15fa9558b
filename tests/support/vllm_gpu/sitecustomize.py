"""Has each process that is alive at `run`'s deadline write down where it is."""

import faulthandler
import os
import sys
import time

if deadline := os.environ.get("STAGEMESH_TEST_DEADLINE"):
    file = open(f"{os.environ['STAGEMESH_TEST_STACKS']}/{os.getpid()}", "w")  # noqa: SIM115
    print(*sys.orig_argv, file=file, flush=True)
    faulthandler.dump_traceback_later(max(1, int(deadline) - time.time()), file=file)
