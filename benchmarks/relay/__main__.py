"""python -m benchmarks.relay: stagemesh against the bare ring, interleaved."""

import contextlib
import statistics

import uvloop
from benchmarks.relay import mesh, ring, workload

MEASURES = {"round trip, ms": workload.round_trip_ms, "tokens/s": workload.tokens_per_second}
ROUNDS = 7


async def main():
    with contextlib.ExitStack() as stack:
        clients = {
            "ring": stack.enter_context(ring.start()),
            "stagemesh": stack.enter_context(mesh.start()),
        }
        for title, measure in MEASURES.items():
            results = {name: [] for name in clients}
            for _ in range(1 + ROUNDS):
                for name, client in clients.items():
                    results[name].append(await measure(client))
            print(title)
            limit = statistics.median(results["ring"][1:])
            for name, (_warm_up, *values) in results.items():
                median = statistics.median(values)
                spread = f"({min(values):,.2f} to {max(values):,.2f})"
                print(f"  {name:10} {median:12,.2f} {spread:28} {median / limit:.2f}x the ring")


uvloop.run(main())
