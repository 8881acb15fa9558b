"""Calls a stage in the test's own process."""

from contextlib import nullcontext
from types import SimpleNamespace

from stagemesh.params import resolve


def request_for(stage, chunks, params, **more):
    """`chunks` is any iterable, async or not."""

    async def inputs():
        for chunk in chunks:
            yield chunk

    return SimpleNamespace(
        id="id",
        inputs=chunks if hasattr(chunks, "__anext__") else inputs(),
        params=resolve(getattr(stage, "params", {}), params),
        heard={},
        interruptible=nullcontext,
        **more,
    )


async def call(stage, chunks, **params):
    return [chunk async for chunk in stage(request_for(stage, chunks, params))]


def ids_of(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)
