"""The puppet, with every way to treat a tensor from `request.empty`."""

import asyncio
import contextvars
from pathlib import Path

import numpy as np

import stages
from stagemesh import Chunk

SIZE = 2 << 20
kept = []
seen = contextvars.ContextVar("seen", default="nobody")


def puppet(request):
    return globals().get(request.params.get("do"), stages.puppet)(request)


def mapping(array):
    """Whether it lies in a pool, "shared" or "private", by the kernel's word. Otherwise "own"."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, mode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= array.ctypes.data < end and "stagemesh-pool" in line:
            return "shared" if mode.endswith("s") else "private"
    return "own"


def account(array):
    return [int(array.min()), int(array.max()), mapping(array)]


def filled(request, value):
    out = request.empty(request.params.get("size", SIZE), np.uint8)
    out[:] = value
    return out


async def fill(request):
    for value in request.params["values"]:
        out = filled(request, value)
        yield Chunk(data={"x": out})
        if request.params.get("scribble"):
            out[::2] = 255
        if request.params.get("keep"):
            kept.append(out)


async def reuse(request):
    out = request.empty(SIZE, np.uint8)
    for value in request.params["values"]:
        out[:] = value
        yield Chunk(data={"x": out})


async def views(request):
    made = [request.empty((1024, 1024), np.int32) for _ in range(6)]
    for each in made:
        each.flat = np.arange(each.size)
    yield Chunk(data=views_of(*made))


def views_of(a, b, c, d, e, f):
    swapped = f.view(f.dtype.newbyteorder())
    return {
        "a": a,
        "again": a,
        "head": b[:600],
        "tail": c[1:],
        "turned": d.T,
        "little": e[:64],
        "swapped": swapped,
    }


async def where(request):
    async for chunk in request.inputs:
        places = {name: mapping(each) for name, each in chunk.data.items()}
        yield Chunk(data={"places": places, "tensors": chunk.data})


async def never_sent(request):
    kept.append(filled(request, 7))
    for _ in range(request.params.get("more", 0)):
        request.empty(64 << 20, np.uint8)
        await asyncio.sleep(0)
    yield Chunk(text="filled")
    await asyncio.sleep(60)


async def look(request):
    """Looks only when the producer has done all that it does."""
    held = [chunk.data["x"] async for chunk in request.inputs]
    if request.params.get("scribble"):
        for each in held:
            each[:] = 99
    if request.params.get("keep"):
        kept.extend(held)
    yield Chunk(data={"seen": [account(each) for each in held]})


async def show_kept(request):
    yield Chunk(data={"seen": [account(each) for each in kept]}, to=["client"])
    kept.clear()


async def hog(request):
    kept.extend(request.empty(64 << 20, np.uint8) for _ in range(10))
    yield Chunk(data={"places": [mapping(each) for each in kept]}, to=["client"])


async def unhog(request):
    kept.clear()
    yield Chunk(to=["client"], text="done")


async def leave_a_mark(request):
    yield Chunk(text=seen.get(), to=["client"])
    seen.set(request.id)
