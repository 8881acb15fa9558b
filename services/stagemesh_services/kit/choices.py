"""Several answers to one prompt in one stream, in which the first flows as if it were alone."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from stagemesh import Chunk

_CARRIED = ("reasoning", "tool_calls", "logprobs")


async def merged(answers: Sequence[AsyncGenerator[Chunk, None]]) -> AsyncGenerator[Chunk, None]:
    """The others' chunks go in `data["choice"]`. The chunk that closes the turn comes last."""
    # So short that a slow reader pauses the engine.
    queue: asyncio.Queue[tuple[int, Chunk | Exception | None]] = asyncio.Queue(len(answers))

    async def run(index: int) -> None:
        try:
            async with aclosing(answers[index]) as chunks:
                async for chunk in chunks:
                    await queue.put((index, chunk))
        except Exception as error:
            await queue.put((index, error))
        else:
            await queue.put((index, None))

    tasks = [asyncio.create_task(run(index)) for index in range(len(answers))]
    running, closing = len(tasks), []
    try:
        while running:
            index, item = await queue.get()
            if isinstance(item, Exception):
                raise item
            if item is None:
                running -= 1
            elif index:
                yield _wrapped(index, item)
            elif item.segment_end:
                closing.append(item)
            else:
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for chunk in closing:
        yield chunk


def _wrapped(index: int, chunk: Chunk) -> Chunk:
    choice = {
        "index": index,
        "text": chunk.text,
        "token_ids": chunk.token_ids,
        "finish_reason": chunk.finish_reason,
    }
    carried = {name: chunk.data[name] for name in _CARRIED if name in chunk.data}
    return Chunk(data={"choice": choice | carried}, to=chunk.to)
