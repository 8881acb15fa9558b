"""The stages of the soak and overload benchmarks."""

import time

import numpy as np

from stagemesh import Batcher, Chunk


async def source(request):
    first = request.params["first"]
    for token in range(first, first + request.params["count"]):
        tensor = (
            np.full(request.params["size"], token, np.int32) if request.params["size"] else None
        )
        yield Chunk(token_ids=[token], embeds=tensor)


async def relay(request):
    async for chunk in request.inputs:
        yield chunk


async def check(request):
    async for chunk in request.inputs:
        intact = chunk.embeds is None or (chunk.embeds == chunk.token_ids[0]).all()
        yield Chunk(token_ids=chunk.token_ids if intact else [-1])


class Model:
    """Stands for a GPU: 50 ms a batch of up to 8, during which the CPU is free."""

    def __init__(self, model, device, args):
        self.batcher = Batcher(self.compute, max_batch_size=8)

    def compute(self, chunks):
        time.sleep(0.05)
        return chunks

    async def __call__(self, request):
        async for chunk in request.inputs:
            yield await self.batcher(chunk)
