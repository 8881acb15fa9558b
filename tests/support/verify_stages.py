"""Stages for `stagemesh verify` to judge."""

import os
import sys

import numpy as np

from stagemesh import Audio, Chunk
from stagemesh_services.verify import Reference


async def measure(request):
    async for chunk in request.inputs:
        yield Chunk(text=chunk.text, embeds=np.full((300, 100), len(chunk.text), np.float32))
        yield Chunk(audio=Audio.from_samples(np.linspace(0, 1, 50), 8000), to=["client"])


async def upper(request):
    async for chunk in request.inputs:
        yield Chunk(text=chunk.text.upper() + request.params.get("suffix", ""), embeds=chunk.embeds)


async def join(request):
    for source, chunks in (await request.gather()).items():
        for chunk in chunks:
            yield Chunk(text=f"{source}:{chunk.text} ", data={source: chunk.embeds is None})


async def dice(request):
    yield Chunk(text="same", data={"roll": os.urandom(8)})


async def two_faced(request):
    yield Chunk(text="in the worker" if "verify" not in sys.argv[0] else "in the reference")


async def silent(request):
    for chunk in ():
        yield chunk


async def double(request):
    async for chunk in request.inputs:
        yield Chunk(text=chunk.text * request.params.get("times", 2), data={"extra": 1})


double.reference = Reference(
    "repetition by hand",
    lambda case, stage: {stage: [Chunk(text=chunk.text + chunk.text) for chunk in case.inputs]},
    inputs=lambda: [Chunk(text="ab")],
)
