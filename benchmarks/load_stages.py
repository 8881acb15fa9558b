"""The stages of the overload benchmark."""

import time

from stagemesh import Batcher


async def relay(request):
    async for chunk in request.inputs:
        yield chunk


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
