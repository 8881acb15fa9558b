"""A voice whose pace the test chooses, by what it asks.

"stutter" is heard late for ever, "priority" answers with the request's priority as its stage sees
it, and anything else is a second of sound.
"""

import asyncio

from http_stages import declares
from stagemesh import Audio, Chunk
from stagemesh.telemetry.meter import current_meter

RATE = 24_000
STAGES = {
    "answer": {"uses": "admission_stages:answer", "output": "text"},
    "say": {"uses": "admission_stages:say", "output": "audio"},
}
EDGES = ["answer say"]


def _sound(seconds):
    return Chunk(audio=Audio(pcm=bytes(2 * int(seconds * RATE)), sample_rate=RATE))


@declares("chat")
async def answer(request):
    async for chunk in request.inputs:
        if chunk.text == "priority":
            yield Chunk(text=str(current_meter().urgency.priority))
        elif chunk.text:
            yield Chunk(text=chunk.text)


@declares("speak")
async def say(request):
    async for chunk in request.inputs:
        while chunk.text == "stutter":
            yield _sound(0.01)
            await asyncio.sleep(0.05)
        if chunk.text:
            yield _sound(1)
