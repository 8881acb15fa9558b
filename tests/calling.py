"""Calls a stage in the test's own process."""

from types import SimpleNamespace

from stagemesh.params import resolve


async def call(stage, chunks, **params):
    async def inputs():
        for chunk in chunks:
            yield chunk

    request = SimpleNamespace(id="test", inputs=inputs(), params=resolve(stage.params, params))
    return [chunk async for chunk in stage(request)]


def ids_of(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)
