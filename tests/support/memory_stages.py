"""The puppet, with ways to hold memory, in a worker that gives idle memory back soon."""

import stages
from stagemesh import Chunk
from stagemesh.process import heap
from stagemesh.wire.memory import sharing

sharing.IDLE_SECONDS, sharing.CUDA_IDLE_SECONDS, heap.QUIET_SECONDS = 0.5, 3, 1
kept = []


def puppet(request):
    return globals().get(request.params.get("do"), stages.puppet)(request)


async def keep_last(request):
    held = [chunk.data["x"] async for chunk in request.inputs]
    kept.append(held[-1])
    yield Chunk(data={"ranges": [[int(view.min()), int(view.max())] for view in held]})


async def show_kept(request):
    yield Chunk(data={"range": [int(kept[-1].min()), int(kept[-1].max())]})


async def swallow(request):
    """Holds its input, in pieces between which something small stays for good."""
    held = []
    async for chunk in request.inputs:
        data = chunk.data["x"]
        for start in range(0, len(data), 100_000):
            held.append(data[start : start + 100_000])
            kept.append(data[:600])
        yield Chunk(text="held")
