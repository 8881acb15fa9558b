"""A program that makes every kind of call with both clients, to the address in its argument."""

import asyncio
import sys

import numpy as np

from stagemesh import AsyncClient, Audio, Chunk, Client, MeshError
from stagemesh.client.shared_stream import SharedCall

ADDRESS = sys.argv[1]
LARGE = Chunk(embeds=np.arange(1 << 20, dtype=np.float32))
ECHO = {"entry": "echo", "timeout": 60}
SILENCE = Audio(pcm=bytes(3200), sample_rate=16000)


def said(events):
    assert any(event.audio for event in events)
    return "".join(event.text for event in events if event.kind == "text")


def blocking():
    with Client(ADDRESS) as client:
        assert client.describe().name == "test" and not client.cancel("nothing")
        for inputs in ("né 中", iter(["né ", "中"])):
            assert "".join(chunk.text for chunk in client.generate(inputs, **ECHO)) == "né 中"
        [chunk] = client.generate(LARGE, **ECHO)
        assert np.array_equal(chunk.embeds, LARGE.embeds)
        with client.call(turn_detection=False, timeout=60) as call:
            call.send(SILENCE)
            call.add("né")
            call.respond()
            events = [next(call)]
            while events[-1].kind != "answer_ended":
                events.append(next(call))
        assert said(events) == "You said: né "


async def with_asyncio():
    async with AsyncClient(ADDRESS) as client, asyncio.timeout(60):
        assert (await client.describe()).name == "test" and not await client.cancel("nothing")
        is_shared = False
        while not is_shared:
            stream = client.generate("né 中", **ECHO)
            is_shared = isinstance(stream._call, SharedCall)
            assert [chunk.text async for chunk in stream] == ["né 中"]
        assert [chunk.text async for chunk in client.generate(iter("ab"), **ECHO)] == ["a", "b"]
        [chunk] = [chunk async for chunk in client.generate(LARGE, **ECHO)]
        assert np.array_equal(chunk.embeds, LARGE.embeds)
        try:
            await anext(client.generate("", entry="nowhere"))
            raise AssertionError("it was not refused")
        except MeshError as error:
            assert "nowhere" in error.message
        async with client.call(turn_detection=False) as call:
            await call.send(SILENCE)
            await call.add("né")
            await call.respond()
            events = [await anext(call)]
            while events[-1].kind != "answer_ended":
                events.append(await anext(call))
        assert said(events) == "You said: né "


blocking()
asyncio.run(with_asyncio())
print("done")
