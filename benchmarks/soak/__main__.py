"""python -m benchmarks.soak: requests by every door, through an upgrade and then among faults.

No request may fail during the upgrade. Afterwards workers are killed and frozen, while one client
after another stalls, floods or crawls. Linux only.
"""

import argparse
import os
import resource
import sys
import time

import uvloop
from benchmarks.soak.requests import UNSENT
from benchmarks.soak.run import HARMLESS, soak

ALLOWED_GROWTH = {"MB": 10, "descriptors": 0}


def report(title, outcomes, good):
    print(f"\n{title}: {sum(each.total() for each in outcomes.values())}")
    for door, counts in outcomes.items():
        print(f"  {door:22}{dict(counts.most_common())}")
    return all(counts.keys() <= good for counts in outcomes.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=300_000)
    parser.add_argument("--parts", type=int, default=3, help="after each, memory is measured")
    args, began = parser.parse_args(), time.monotonic()
    os.environ.setdefault("STAGEMESH_LOG_LEVEL", "error")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A freeze of nine seconds is found out, and one of a second is not.
    result = uvloop.run(soak(args.requests, args.parts, 5, freeze_seconds=(1, 9), rest=25))

    good = report("During the upgrade", result.upgrade, HARMLESS)
    title = f"With {result.kills} workers killed and {result.freezes} frozen"
    good &= report(title, result.faults, HARMLESS | {"unavailable", UNSENT})
    print(f"\nLeft behind: {dict(+result.left) or 'nothing'}")
    good &= not +result.left
    for name, samples in result.usage.items():
        for unit, allowed in ALLOWED_GROWTH.items():
            values = [sample[unit] for sample in samples]
            is_back = values[-1] - values[0] <= allowed
            print(f"{name:12} {unit:12} {values}  {'back' if is_back else 'GROWN'}")
            good &= is_back
    print(f"took {time.monotonic() - began:.0f} s")
    sys.exit(0 if good else 1)


main()
