"""stagemesh with its defaults, through its public client."""

import contextlib
import itertools
import json
import tempfile
import time
from pathlib import Path

from benchmarks.relay import processes, workload

import stagemesh


class Client:
    def __init__(self, client, stages):
        self.client, self.stages = client, stages

    async def tokens(self, take, count, start, interval):
        params = {"source": {"count": count, "start": start, "interval": interval}}
        async for chunk in self.client.generate("", params=params):
            take(chunk.token_ids)

    async def tensor(self, size):
        (chunk,) = [
            each async for each in self.client.generate("", params={"source": {"size": size}})
        ]
        return chunk.token_ids[0]

    async def footprint(self):
        """Of a new mesh: the time to start it, and resident memory after the tokens/s workload."""
        began = time.perf_counter()
        async with start() as fresh:
            ready = time.perf_counter() - began
            await workload.tokens(fresh)
            workers = [stage.replicas[0].pid for stage in (await fresh.client.describe()).stages]
            pids = [processes.status(workers[0], "PPid"), *workers]
            coordinator, *others = (processes.status(pid, "VmRSS") * 1024 / 1e6 for pid in pids)
        return {
            "time to ready, s": ready,
            "coordinator, MB": coordinator,
            "largest worker, MB": max(others),
        }


def pipeline(length):
    uses = "benchmarks.relay.mesh_stages:"
    stages = {
        "source": {"uses": uses + "source"},
        **{f"middle{n}": {"uses": uses + "middle"} for n in range(length - 2)},
        "last": {"uses": uses + "last", "output": "text"},
    }
    edges = [{"from": source, "to": target} for source, target in itertools.pairwise(stages)]
    return {"name": "relay", "stages": stages, "edges": edges}


@contextlib.asynccontextmanager
async def start(stages=3):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "relay.yaml")
        path.write_text(json.dumps(pipeline(int(stages))))
        with stagemesh.launch(path) as launched:
            async with stagemesh.AsyncClient(launched.address) as client:
                yield Client(client, int(stages))
