"""The stages of the coordinator's benchmark."""

import asyncio
import itertools
import os
import time

from stagemesh import Audio, Chunk

STEP_SECONDS = 0.02
RATE, FRAME_SECONDS, LEAD_SECONDS = 24_000, 0.08, 2

_streams = itertools.count(os.getpid())


async def relay(request):
    async for chunk in request.inputs:
        yield chunk


async def next_step(seconds, clock):
    """Those with the same `clock` step together, and others are spread over the step."""
    phase = clock * 0.618 % 1
    await asyncio.sleep(seconds - (time.monotonic() + phase * seconds) % seconds + 0.001)


async def decode(request):
    """A replica's requests step together, as a batch does. A token tells when it was made."""
    while True:
        yield Chunk(text=f" {time.monotonic():.5f}", token_ids=[1234])
        await next_step(STEP_SECONDS, os.getpid())


async def answer(request):
    yield Chunk(text="Hello.")


async def speak(request):
    """It gets ahead of its listener, as a voice does, and then sends each frame on its own."""
    clock, frame = next(_streams), os.urandom(2 * int(RATE * FRAME_SECONDS))
    yield Chunk(audio=Audio(pcm=frame * int(LEAD_SECONDS / FRAME_SECONDS), sample_rate=RATE))
    while True:
        yield Chunk(audio=Audio(pcm=frame, sample_rate=RATE))
        await next_step(FRAME_SECONDS, clock)
