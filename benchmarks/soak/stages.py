"""A spoken chat whose every word can be checked. The system message is the script."""

import asyncio

import numpy as np

from stagemesh import Audio, Chunk, Conversation


def script(name, words, pause=0.0, tensor_size=0, padding=0):
    return f"{name} {words} {pause} {tensor_size} {padding}"


def expected(name, words, questions=1):
    return [name, str(questions), *map(str, range(words))]


async def hear(request):
    async for chunk in request.inputs:
        await asyncio.sleep(0.02)
        yield Chunk(text=f"{len(chunk.audio.pcm)} bytes")


hear.openai_tasks = ("transcribe",)


class _Versioned:
    def __init__(self, model, device, args):
        self.version = args["version"]


class Answer(_Versioned):
    """The script's name, the number of questions so far, and then a count."""

    openai_tasks = ("chat",)

    async def __call__(self, request):
        async for turn in Conversation(request, 4096):
            name, words, pause, size, padding = turn.messages[0]["content"].split()
            questions = sum(message["role"] == "user" for message in turn.messages)
            for number, word in enumerate(expected(name, int(words), questions)):
                if float(pause):
                    await asyncio.sleep(float(pause))
                data = {"version": self.version, "number": number}
                if int(size):
                    data["tensor"] = np.full(int(size), number, np.int32)
                yield Chunk(text=word + " " * (1 + int(padding)), data=data)


class Say(_Versioned):
    """Says each word, unless its tensor is damaged or it is from another version."""

    openai_tasks = ("speak",)

    async def __call__(self, request):
        async for chunk in request.inputs:
            if data := chunk.data:
                is_intact = "tensor" not in data or (data["tensor"] == data["number"]).all()
                is_right = is_intact and data["version"] == self.version
                sound = Audio(pcm=bytes(4800), sample_rate=24_000)
                yield Chunk(text=chunk.text if is_right else "WRONG ", audio=sound)
