"""Stages for the tests of the gRPC doors' limits."""

from pathlib import Path

import stages
from stagemesh import Chunk


def actor(request):
    own = {"note_end": note_end, "tally": tally}
    return own.get(request.params.get("do"), stages.puppet)(request)


async def note_end(request):
    """Says that it has begun to read, and writes down each input that it takes for whole."""
    async for _ in request.inputs:
        yield Chunk(text="reading")
    with Path(request.params["log"]).open("a") as file:
        file.write("whole\n")


async def tally(request):
    chunks = items = 0
    async for chunk in request.inputs:
        chunks += 1
        items += len((chunk.data or {}).get("x", ()))
    yield Chunk(token_ids=[chunks, items])
