"""Stages for the tests of what a client may make the HTTP side hold."""

import asyncio
import os

from grpc import StatusCode

from http_stages import declares
from stagemesh import Chunk, MeshError, Param


@declares("chat", tools=Param(list, []), schema=Param(dict, {}))
async def answer(request):
    """To "N M" it says N pieces of M KiB. To "wait" it says a dot now and then, for ever."""
    chunks = [chunk async for chunk in request.inputs]
    said = [m["content"] for chunk in chunks for m in chunk.messages]
    text = "".join(chunk.text for chunk in chunks) or said[-1]
    while text.startswith("wait"):
        yield Chunk(text=".")
        await asyncio.sleep(0.1)
    if len(text) < 20 and text.replace(" ", "").isdigit():
        count, kib = map(int, text.split())
        for _ in range(count):
            yield Chunk(text="x" * kib * 1024)
    else:
        yield Chunk(text=f"{len(text)} characters")


@declares("complete")
async def go_on(request):
    """To a path it says nothing, and fails once that exists. To anything else it says 20 MiB."""
    async for chunk in request.inputs:
        while chunk.text.startswith("/"):
            if os.path.exists(chunk.text):
                raise MeshError(StatusCode.UNAVAILABLE, "as asked")
            await asyncio.sleep(0.02)
        yield Chunk(text="x" * 20 * 2**20)


@declares("transcribe")
async def hear(request):
    async for chunk in request.inputs:
        yield Chunk(text=f"{len(chunk.audio.file or chunk.audio.pcm)} bytes")
