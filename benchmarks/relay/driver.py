"""One system and its client, in a process and an environment of their own.

It reads the name of a measure from standard input, and answers with a line of JSON.
"""

import asyncio
import importlib
import json
import os
import sys

import uvloop
from benchmarks.relay import workload

_HUNG_SECONDS = 180


async def main(answers, module, *args):
    async with importlib.import_module(f"benchmarks.relay.{module}").start(*args) as client:
        await asyncio.wait_for(workload.warm_up(client), _HUNG_SECONDS)
        print("{}", file=answers, flush=True)
        while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
            figures = await asyncio.wait_for(workload.MEASURES[name](client), _HUNG_SECONDS)
            print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    # Open until the process ends, so that a failure is in the log before it is noticed.
    with open(os.dup(1), "w", closefd=False) as answers:
        os.dup2(2, 1)  # What a system prints goes to its log.
        uvloop.run(main(answers, *sys.argv[1:]))
