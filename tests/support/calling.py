"""Calls a stage in the test's own process."""

from contextlib import suppress
from types import SimpleNamespace

from stagemesh.params import resolve


class Interruption(BaseException):
    """Among a request's chunks, it is raised where the stage reads it."""


class _Inputs:
    """Unlike a generator, it can be read on after raising."""

    def __init__(self, chunks):
        self._chunks = iter(chunks)

    def __aiter__(self):
        return self

    async def __anext__(self):
        chunk = next(self._chunks, StopAsyncIteration)
        if chunk is StopAsyncIteration or chunk is Interruption:
            raise chunk
        return chunk


def request_for(stage, chunks, params, **more):
    """`chunks` is any iterable, async or not."""
    return SimpleNamespace(
        id="id",
        inputs=chunks if hasattr(chunks, "__anext__") else _Inputs(chunks),
        params=resolve(getattr(stage, "params", {}), params),
        heard={},
        interruptible=lambda: suppress(Interruption),
        **more,
    )


async def call(stage, chunks, **params):
    return [chunk async for chunk in stage(request_for(stage, chunks, params))]


def ids_of(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)
