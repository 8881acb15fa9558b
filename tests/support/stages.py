"""Stages and transforms, as a user would write them."""

import asyncio
import contextlib
import ctypes
import hashlib
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import grpc
import numpy as np

from stagemesh import Audio, Batcher, Chunk, MeshError, Param, right_of_way


def note(request, event):
    """Leaves a trace that a test can read without going through the mesh."""
    if path := request.params.get("log"):
        with Path(path).open("a") as file:
            file.write(f"{event}\n")


async def relay(request):
    async for chunk in request.inputs:
        yield chunk


async def shout(request):
    async for chunk in request.inputs:
        yield Chunk(text=chunk.text.upper() + request.params.get("suffix", ""))


def puppet(request):
    """Relays, or does what its `do` parameter names."""
    chunks = globals()[request.params.get("do", "relay")](request)
    return noted(request, chunks) if "log" in request.params else chunks


async def noted(request, chunks):
    note(request, "start")
    try:
        async for chunk in chunks:
            yield chunk
    except asyncio.CancelledError:
        note(request, "cancelled")
        raise


async def count(request):
    params = request.params
    for number in range(params.get("n", 10**9)):
        if number % 1000 == 0:
            note(request, number)
        yield Chunk(token_ids=[number], text="x" * params.get("size", 0))
        if "pause" in params:
            await asyncio.sleep(params["pause"])


async def ones(request):
    """Numbered tensors, all from one buffer that is overwritten for the next."""
    buffer = np.empty(request.params["size"], np.uint8)
    for number in range(request.params.get("n", 1)):
        buffer[:] = number
        yield Chunk(data={"x": buffer})


async def hoard(request):
    """Holds a view of every tensor until the input has ended."""
    held = [chunk.data["x"][1:] async for chunk in request.inputs]
    yield Chunk(data={"ranges": [[int(view.min()), int(view.max())] for view in held]})


async def digest(request):
    async for chunk in request.inputs:
        yield Chunk(text=hashlib.sha256(chunk.data["x"]).hexdigest())


async def first_only(request):
    async for chunk in request.inputs:
        yield chunk
        return


async def sleep(request):
    await asyncio.sleep(request.params.get("seconds", 3600))
    async for chunk in request.inputs:
        yield chunk


async def block(request):
    time.sleep(request.params["seconds"])
    yield Chunk(text="done")


async def fail(request):
    yield Chunk(text="before")
    raise {
        "bug": ValueError("boom"),
        "chosen": MeshError(grpc.StatusCode.OUT_OF_RANGE, "too far"),
        "unavailable": MeshError(grpc.StatusCode.UNAVAILABLE, "not now"),
        "long": ValueError("é\ud800" * 100_000),
        "exit": SystemExit(3),
        "cancelled": asyncio.CancelledError(),
    }[request.params["how"]]


async def yield_junk(request):
    yield {"string": "text", "set": Chunk(data={"a": {1}}), "to": Chunk(to=["nobody"])}[
        request.params["what"]
    ]


async def gathered(request):
    inputs = await request.gather()
    yield Chunk(data={"inputs": [[name, [c.text for c in got]] for name, got in inputs.items()]})


async def one_by_one(request):
    for source in request.params["order"]:
        total = sum([len(chunk.text) async for chunk in request.inputs_from(source)])
        yield Chunk(data={source: total})


async def narrowed(request):
    async for chunk in request.inputs:
        yield Chunk(text=chunk.text, to=request.params["to"], segment_end=chunk.segment_end)


async def introspect(request):
    facts = {"id": request.id, "targets": sorted(request.targets), "pid": os.getpid()}
    yield Chunk(data={**facts, "params": request.params, "torch": "torch" in sys.modules})


async def environment(request):
    yield Chunk(data={name: os.environ.get(name) for name in request.params["names"]})


async def media(request):
    async for chunk in request.inputs:
        print("a stage may print")
        yield Chunk(text=chunk.text, image=chunk.image)
    for _ in range(2):
        yield Chunk(audio=Audio.from_samples(np.full(800, 0.5), 8000))


async def prefix(request):
    async for chunk in request.inputs:
        yield Chunk(text=request.params["with"] + chunk.text, token_ids=[1])


class Doubler:
    params = {  # noqa: RUF012
        "factor": Param(int, 2, "what to multiply by", minimum=0),
        "seconds": Param(float, 0.0, "how long the batch takes"),
    }

    def __init__(self, model, device, args):
        self.facts = {"model": model, "device": device, "args": args}
        self.batcher = Batcher(self.multiply, max_batch_size=4)

    def warmup(self):
        self.facts["warm"] = True

    def close(self):
        if path := self.facts["args"].get("closed"):
            Path(path).touch()

    def multiply(self, items):
        time.sleep(max(params["seconds"] for _, params in items))
        return [(int(text) * params["factor"], len(items)) for text, params in items]

    async def __call__(self, request):
        async for chunk in request.inputs:
            product, size = await self.batcher((chunk.text, request.params))
            yield Chunk(text=str(product), data={**self.facts, "batch": size})


class SlowToLoad:
    def __init__(self, model, device, args):
        for event in (f"loading-on-{device}", "loaded"):
            with open(args["log"], "a") as log:
                print(event, file=log)
            time.sleep(event != "loaded")

    async def __call__(self, request):
        yield Chunk()


class Broken:
    def __init__(self, model, device, args):
        if args.get("crash"):
            os.abort()
        raise OSError("the weights are missing")


def not_async(request):
    yield Chunk()


async def wants_torch(request):
    async for chunk in request.inputs:
        yield Chunk(
            text=f"{type(chunk.embeds).__name__} {chunk.embeds.dtype}", embeds=-chunk.embeds
        )


wants_torch.tensors = "torch"


async def tag(request):
    """Adds its name to each chunk's path, reading its input in the way that `how` names."""
    params = request.params
    if params["how"] == "gather":
        chunks = each([chunk for got in (await request.gather()).values() for chunk in got])
    elif params["how"] == "one_by_one":
        chunks = (c for source in params["order"] async for c in request.inputs_from(source))
    else:
        chunks = request.inputs
    async for chunk in chunks:
        await asyncio.sleep(params["pause"])
        yield Chunk(
            text=f"{chunk.text} {params['name']}", token_ids=chunk.token_ids, data=chunk.data
        )


async def each(items):
    for item in items:
        yield item


async def spawn(request):
    yield Chunk(data={"pid": subprocess.Popen(["sleep", "600"]).pid})


async def hold_the_gil(request):
    ctypes.PyDLL(None).sleep(request.params["seconds"])
    yield Chunk(text="done")


async def log_a_line(request):
    logging.getLogger("mine").warning("a line of the stage's own")
    yield Chunk(text=request.traceparent)


class Watched:
    def __init__(self, model, device, args):
        self.broken = asyncio.Event()

    async def watch(self):
        await self.broken.wait()
        raise RuntimeError("the engine died")

    async def __call__(self, request):
        async for chunk in request.inputs:
            if chunk.text == "break":
                self.broken.set()
                await asyncio.sleep(3600)
            yield chunk


async def ramble(request):
    """Answers "forever" without end and anything else once. It knows nothing of interruptions."""
    async for chunk in request.inputs:
        while chunk.text == "forever":
            yield Chunk(text="x" * request.params["size"])
            await asyncio.sleep(request.params["pause"])
        yield Chunk(text=chunk.text, messages=chunk.messages, segment_end=chunk.segment_end)


async def remember(request):
    seen = []
    while True:
        with request.interruptible():
            async for chunk in request.inputs:
                seen.append(chunk.text)
                yield Chunk(data={"seen": seen, "heard": list(request.heard.items())})
                while chunk.text == "forever":
                    yield Chunk(text="x" * 100_000)
            return


async def on_gpu(request):
    """Numbered GPU tensors, all from one buffer that is overwritten for the next."""
    import torch

    buffer = torch.empty(request.params["size"] // 4, dtype=torch.int32, device="cuda")
    for number in range(request.params["n"]):
        yield Chunk(embeds=buffer.fill_(number), data={"host": np.full(100_000, number)})


async def check_on_gpu(request):
    """Reports on each tensor only when the next has come, so that a reused block would show."""
    held = None
    async for chunk in request.inputs:
        if held is not None:
            values = [int(held.embeds.min()), int(held.embeds.max()), int(held.data["host"][-1])]
            yield Chunk(token_ids=values, text=str(getattr(held.embeds, "device", "cpu")))
        held = chunk


def check_in_torch(request):
    return check_on_gpu(request)


check_in_torch.tensors = "torch"


async def stutter(request):
    """Speaks 10 ms for each chunk of text, however late that comes."""
    async for _ in request.inputs:
        yield Chunk(audio=Audio.from_samples(np.zeros(80), 8000))


async def dawdle(request):
    async for chunk in request.inputs:
        await asyncio.sleep(0.1)
        yield chunk


async def read_ahead(request):
    """Reads in a task of its own, and never gets past the word "forever"."""
    queue = asyncio.Queue()

    async def read():
        source = request.params.get("source")
        async for chunk in request.inputs_from(source) if source else request.inputs:
            queue.put_nowait(chunk)
        queue.put_nowait(None)

    reader = asyncio.create_task(read())
    try:
        while chunk := await queue.get():
            yield Chunk(text=chunk.text, segment_end=chunk.text != "forever")
            if chunk.text == "forever":
                await asyncio.sleep(3600)
    finally:
        await asyncio.sleep(0.2)
        reader.cancel()


async def swallow_a_cancel(request):
    """Takes the interruption of "forever" for the end of a task of its own, and reads on."""
    source = request.params.get("source")
    async for chunk in request.inputs_from(source) if source else request.inputs:
        yield Chunk(text=chunk.text, segment_end=chunk.text != "forever")
        if chunk.text == "forever":
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(3600)


async def answer_early(request):
    """Closes each turn at its first chunk, and only then reads the rest of it."""
    async for chunk in request.inputs:
        yield Chunk(text=chunk.text, segment_end=True)
        while not chunk.segment_end:
            chunk = await anext(request.inputs)


async def gate(request):
    """Passes chunks on, up to one that asks to be held. An interruption frees it."""
    async for chunk in request.inputs:
        if chunk.data.get("hold"):
            await asyncio.Event().wait()
        yield chunk


async def mark(request):
    """Writes in its own seat on the GPU's board, and reports every mark that it finds."""
    async for _ in request.inputs:
        marks = None
        if seat := right_of_way._seat:
            seat.numbers[seat.own[0] + 1] = seat.depth + 1
            marks = sorted(filter(None, seat.numbers.tolist()))
        yield Chunk(data={"marks": marks})
