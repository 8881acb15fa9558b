"""The stages of tones.yaml."""

import re
from typing import ClassVar

import numpy as np

from stagemesh import Audio, Chunk, Param

RATE = 16000


async def words(request):
    """Streams the text back, a word at a time."""
    async for chunk in request.inputs:
        for word in re.findall(r"\s*\S+", chunk.text):
            yield Chunk(text=word)


async def speak(request):
    """A fifth of a second of sound for each word: the longer the word, the higher."""
    seconds = np.arange(RATE // 5) / RATE
    async for chunk in request.inputs:
        pitch = 200 + 40 * len(chunk.text.strip())
        yield Chunk(audio=Audio.from_samples(0.3 * np.sin(2 * np.pi * pitch * seconds), RATE))


class Embed:
    """One tensor with a row for each word, whose elements count up from 0."""

    params: ClassVar = {"width": Param(int, 4, "Elements in a row.", minimum=1, maximum=1_000_000)}

    def __init__(self, model, device, args):
        pass

    async def __call__(self, request):
        rows, width = len([chunk async for chunk in request.inputs]), request.params["width"]
        yield Chunk(embeds=np.arange(rows * width, dtype=np.float32).reshape(rows, width))
