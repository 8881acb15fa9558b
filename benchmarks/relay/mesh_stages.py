import asyncio

from stagemesh import Chunk


async def source(request):
    for token in range(request.params["count"]):
        if token:
            await asyncio.sleep(0)  # Requests take turns, as they do in a model's batch.
        yield Chunk(token_ids=[token])


async def relay(request):
    async for chunk in request.inputs:
        yield chunk
