"""A chain that tells what it knows of its listener, and whose engines only sleep.

A sentence such as "600." is that many seconds of sound. `data["ask"]` has each writer add its
slack, `data["work"]` names an engine to go through, and `data["wait_for_hold"]` is answered once
an engine is held. With `data["linger"]` the turn lasts until it is interrupted.
"""

import asyncio
import itertools
import threading
import time

from stagemesh import Audio, Batcher, Chunk, Stepper
from stagemesh.telemetry.meter import current_meter

RATE = 100
STAGES = {
    "first": {"uses": "deadline_stages:write", "output": "text"},
    "second": {"uses": "deadline_stages:write", "output": "text"},
    "say": {"uses": "deadline_stages:say", "output": "audio"},
}
EDGES = [
    {"from": "first", "to": "second", "receive": "stages:relay"},
    {"from": "second", "to": "say", "send": "sentences"},
]

_meters, _numbers, _held = set(), itertools.count(), threading.Semaphore(0)


def _sleep(works):
    """One with `until` keeps the engine until so many wait. Each learns when its turn came."""
    [work], limit = works, time.monotonic() + 30
    if "until" in work:
        _held.release()
    while sum(e.waiting for e in list(_meters)) < work.get("until", 0) and time.monotonic() < limit:
        time.sleep(0.002)
    return [next(_numbers)]


_batcher = Batcher(_sleep, 1)
_stepper = Stepper(_sleep, lambda work, number: (number, True), 1)


async def write(request):
    _meters.add(meter := current_meter())
    async for chunk in request.inputs:
        if chunk.data.get("linger"):
            await asyncio.Event().wait()
        elif "ask" in chunk.data:
            urgency = meter.urgency
            chunk.data |= {"slack": urgency.slack(time.monotonic()), "heard": urgency.is_heard}
        elif chunk.data.pop("wait_for_hold", False):
            chunk.data["held"] = await asyncio.to_thread(_held.acquire, timeout=30)
        elif (engine := chunk.data.pop("work", None)) == "batcher":
            chunk.data["number"] = await _batcher(chunk.data)
        elif engine == "stepper":
            [chunk.data["number"]] = [each async for each in _stepper(chunk.data)]
        yield Chunk(text=chunk.text, data=chunk.data, segment_end=chunk.segment_end)


async def say(request):
    async for chunk in request.inputs:
        if seconds := int(chunk.text.strip(". \n") or 0):
            yield Chunk(audio=Audio(pcm=bytes(2 * RATE * seconds), sample_rate=RATE))
