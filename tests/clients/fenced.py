"""Runs a program that may reach only OPENAI_BASE_URL, and lists the addresses that it tried.

python fenced.py LIST PROGRAM [ARGUMENT ...]

It sees Python's sockets, but not those of a native library.
"""

import gc
import os
import runpy
import sys
from urllib.parse import urlsplit

SERVER = urlsplit(os.environ["OPENAI_BASE_URL"]).netloc
_, LIST, *sys.argv = sys.argv


def fence(event, args):
    if event == "socket.getaddrinfo":
        target = args[:2]
    elif event in ("socket.connect", "socket.sendto"):
        target = args[1]
    else:
        return
    address = ":".join(map(str, target)) if isinstance(target, tuple) else str(target)
    with open(LIST, "a") as tried:
        print(address, file=tried)
    if address != SERVER:
        raise PermissionError(f"{address} is not the test's server")


gc.set_threshold(100_000)  # Or a third of the imports' time would go to the collector.
sys.path[0] = os.path.dirname(sys.argv[0])
sys.addaudithook(fence)
runpy.run_path(sys.argv[0], run_name="__main__")
