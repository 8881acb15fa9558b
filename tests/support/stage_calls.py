"""Talks to a stage in the test's own process, under the worker's real task and codec.

`run_stage` does for one plain request. This is for those that overlap, pause or are interrupted.
"""

import asyncio
import contextlib

from stagemesh import Chunk
from stagemesh.wire import codec
from stagemesh.wire.flow import parcel
from stagemesh.wire.signal import Signal
from stagemesh_services.worker.loading import as_code, construct
from stagemesh_services.worker.outlet import Target
from stagemesh_services.worker.stage_request import Ticket
from stagemesh_services.worker.task import StageTask


def loaded(stage, model, device="cpu", **args):
    """A context manager for the stage, made as a worker makes it."""
    made = construct(stage, model and str(model), device, args)
    return contextlib.closing(made) if hasattr(made, "close") else contextlib.nullcontext(made)


class _Sink(asyncio.Queue):
    credit, granted = 1, Signal()

    def put(self, payload):
        self.put_nowait(codec.load(payload))

    async def send(self, payload, detached=()):
        self.put(codec.inline(payload, detached))


class Call:
    """One request. Iterating gives what its first target gets, and raises what it ended with."""

    def __init__(self, stage, *chunks, params=None, targets=("client",), outputs=()):
        code = as_code("stage", stage, {})
        params = code.params(params or {})
        self.task = StageTask("stage", code, ["input"], {*targets, "client"}, 1024)
        self.sinks = {name: _Sink() for name in targets}
        self._lane = self.task.inbox.add_lane("input")
        self._first = self.sinks[targets[0]]
        for name, sink in self.sinks.items():
            self.task.outlet.targets[name] = Target(sink, lambda: None)
        self.task.start(Ticket("test", outputs=frozenset(outputs)), params, self._first.put_nowait)
        self.send(*chunks)

    def send(self, *chunks):
        """None ends the input."""
        for chunk in chunks:
            if chunk is None:
                self._lane.end()
            else:
                self._lane.put([parcel(codec.encode(chunk).SerializeToString())])

    async def interrupt(self, turn, heard=""):
        """As a client does, once the stage has had the time to read what was sent."""
        await asyncio.sleep(0.01)
        self.task.interrupt(turn, heard)
        if self._lane.turn <= turn:
            self.send(Chunk(segment_end=True))

    async def turn(self):
        """The chunks up to the end of a turn."""
        chunks = [await anext(self)]
        while not chunks[-1].segment_end:
            chunks.append(await anext(self))
        return chunks

    def __aiter__(self):
        return self

    async def __anext__(self):
        item = await self._first.get()
        if isinstance(item, Chunk):
            return item
        raise item or StopAsyncIteration


async def call(stage, chunks, targets=("client",), **params):
    return [each async for each in Call(stage, *chunks, None, params=params, targets=targets)]


def ids_of(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)
