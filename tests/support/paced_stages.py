"""A stage that says the same in a burst or a token at a time."""

import asyncio
import itertools
from pathlib import Path

from grpc import StatusCode

from stagemesh import Chunk, MeshError

TEXTS = [
    "One",
    ' "%s" 100%',
    "\\n\n\ndata: x",
    " \u00e9\U0001f600\u2028\0",
    "x" * 127,
    "y" * 40_000,
    ".",
]
SCRIPT = [
    *(Chunk(text=text, token_ids=[7]) for text in TEXTS),
    Chunk(token_ids=[8]),
    Chunk(data={"reasoning": "Hmm."}),
    *(Chunk(text=text) for text in TEXTS[:3]),
]
SAID = "".join(chunk.text for chunk in SCRIPT)


async def recite(request):
    """To a path it talks without end, and counts its chunks there."""
    chunks = [chunk async for chunk in request.inputs]
    how = "".join(chunk.text for chunk in chunks)
    for number in itertools.count() if how.startswith("/") else ():
        Path(how).write_text(f"{number:9}")
        yield Chunk(text="x" * 30_000)
        await asyncio.sleep(0.002)
    for chunk in SCRIPT:
        yield chunk
        if "paced" in how:
            await asyncio.sleep(0.01)
    if "fail" in how:
        raise MeshError(StatusCode.INVALID_ARGUMENT, "as asked")
    yield Chunk(text="!", finish_reason="length")


recite.openai_tasks = ("chat", "complete")
