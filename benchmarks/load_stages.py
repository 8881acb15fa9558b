"""The stages of the soak and overload benchmarks."""

import asyncio
import time

import numpy as np

from stagemesh import Audio, Batcher, Chunk, Conversation

ANSWER_WORDS = 40


async def source(request):
    first = request.params["first"]
    for token in range(first, first + request.params["count"]):
        tensor = (
            np.full(request.params["size"], token, np.int32) if request.params["size"] else None
        )
        yield Chunk(token_ids=[token], embeds=tensor)


async def relay(request):
    async for chunk in request.inputs:
        yield chunk


async def check(request):
    async for chunk in request.inputs:
        intact = chunk.embeds is None or (chunk.embeds == chunk.token_ids[0]).all()
        yield Chunk(token_ids=chunk.token_ids if intact else [-1])


class Model:
    """Stands for a GPU: 50 ms a batch of up to 8, during which the CPU is free."""

    def __init__(self, model, device, args):
        self.batcher = Batcher(self.compute, max_batch_size=8)

    def compute(self, chunks):
        time.sleep(0.05)
        return chunks

    async def __call__(self, request):
        async for chunk in request.inputs:
            yield await self.batcher(chunk)


async def hear(request):
    async for chunk in request.inputs:
        await asyncio.sleep(0.02)
        yield Chunk(text=f"{len(chunk.audio.pcm)} bytes")


async def answer(request):
    """The system message, the number of questions so far, and then a count."""
    async for turn in Conversation(request, 4096):
        questions = sum(message["role"] == "user" for message in turn.messages)
        for word in (turn.messages[0]["content"], questions, *range(ANSWER_WORDS)):
            await asyncio.sleep(0.01)
            yield Chunk(text=f"{word} ")


async def say(request):
    async for chunk in request.inputs:
        yield Chunk(text=chunk.text, audio=Audio(pcm=bytes(8820), sample_rate=22050))


hear.openai_tasks, answer.openai_tasks, say.openai_tasks = ("transcribe",), ("chat",), ("speak",)
