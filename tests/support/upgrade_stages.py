"""Stages whose output names their version. The release can run all but the detector.

Each word of an answer is like "2+/2": the version of `answer`, a plus if the edge has `mark`, and
the version of `say`.
"""

import asyncio
import time

from stagemesh import Audio, Chunk, Param

WORDS = 3


class Versioned:
    def __init__(self, model, device, args):
        self.version = args.get("version")
        time.sleep(args.get("load_seconds", 0))


class Hear(Versioned):
    openai_tasks = ("transcribe",)

    async def __call__(self, request):
        async for chunk in request.inputs:
            if chunk.audio:
                yield Chunk(text="a sound")


class Answer(Versioned):
    openai_tasks = ("chat",)
    params = {"max_tokens": Param(int, 100)}  # noqa: RUF012

    async def __call__(self, request):
        await request.gather()
        for _ in range(WORDS):
            await asyncio.sleep(0.05)
            yield Chunk(text=f"{self.version} ")


class Say(Versioned):
    openai_tasks = ("speak",)

    async def __call__(self, request):
        async for chunk in request.inputs:
            for word in chunk.text.split():
                text = f"{word}/{self.version} "
                # A live call gets only the sound, so its bytes are the text too.
                yield Chunk(text=text, audio=Audio(pcm=text.encode().ljust(480), sample_rate=24000))


async def mark(request):
    async for chunk in request.inputs:
        yield Chunk(text=chunk.text.replace(" ", "+ "))


class Detect(Versioned):
    """A turn is sound that is not silence."""

    openai_tasks = ("detect",)

    async def __call__(self, request):
        ms, was_loud = 0, False
        async for chunk in request.inputs:
            samples, start = chunk.audio.samples(), ms
            ms += 1000 * len(samples) // chunk.audio.sample_rate
            is_loud = bool(samples[-1])
            if is_loud and not was_loud:
                yield Chunk(data={"event": "speech", "ms": start})
            elif was_loud and not is_loud:
                yield Chunk(data={"event": "pause", "ms": start})
                yield Chunk(data={"event": "end", "ms": ms})
            elif not is_loud:
                yield Chunk(data={"event": "quiet", "ms": ms})
            was_loud = is_loud
