"""python -m benchmarks.gpu_edge: the time that a GPU tensor takes over one edge.

It runs from just before the producer yields a finished tensor until the consumer has it on its GPU.
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import torch

import stagemesh
from stagemesh import Chunk

PIPELINE = """
name: gpu-edge
stages:
  source: {uses: "benchmarks.gpu_edge:source", devices: 0}
  sink: {uses: "benchmarks.gpu_edge:sink", devices: 0, output: data}
edges:
  - {from: source, to: sink}
"""
TARGETS_MS = {16: 1.5, 256: 3}


async def source(request):
    tensor = torch.empty(request.params["mib"] << 20, dtype=torch.uint8, device="cuda")
    for number in range(110):
        tensor.fill_(number)
        torch.cuda.synchronize()
        yield Chunk(embeds=tensor, data={"sent": time.monotonic(), "number": number})
        await asyncio.sleep(0.01)


async def sink(request):
    async for chunk in request.inputs:
        torch.cuda.synchronize()
        seconds = time.monotonic() - chunk.data["sent"]
        assert chunk.embeds.is_cuda and (chunk.embeds == chunk.data["number"]).all()
        yield Chunk(data={"ms": seconds * 1000})


sink.tensors = "torch"


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pipeline.yaml")
        path.write_text(PIPELINE)
        with stagemesh.launch(path) as client:
            print(torch.cuda.get_device_name())
            for mib, target in TARGETS_MS.items():
                stream = client.generate("", params={"source": {"mib": mib}})
                times = sorted([chunk.data["ms"] for chunk in stream][10:])
                median = statistics.median(times)
                print(f"{mib} MiB: {median:.2f} ms, p90 {times[89]:.2f} ms (target {target} ms)")


if __name__ == "__main__":
    main()
