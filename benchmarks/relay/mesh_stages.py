from benchmarks.relay.workload import make_tensor, next_token, read_tensor

from stagemesh import Chunk


async def source(request):
    params = request.params
    if "size" in params:
        yield Chunk(data={"tensor": make_tensor(params["size"], request.empty)})
        return
    start, interval = params["start"], params["interval"]
    for index in range(params["count"]):
        yield Chunk(token_ids=[await next_token(index, start, interval)])


async def middle(request):
    async for chunk in request.inputs:
        yield chunk


async def last(request):
    async for chunk in request.inputs:
        yield Chunk(token_ids=[read_tensor(chunk.data["tensor"])]) if chunk.data else chunk
