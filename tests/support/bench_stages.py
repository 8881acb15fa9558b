"""Stages that only sleep, for callers to listen to."""

import asyncio
import hashlib
import json

from grpc import StatusCode

from http_stages import declares
from stagemesh import Audio, Chunk, MeshError, Param

RATE, FRAME_SECONDS = 8000, 0.1
FRAME = Audio(pcm=b"\1\0" * round(RATE * FRAME_SECONDS), sample_rate=RATE)


@declares(
    "speak",
    frames=Param(int, 5),
    wait=Param(float, 0.0),
    stall=Param(float, 0.0),
    fail=Param(str, ""),
    fail_at=Param(int, 0),
    log=Param(str, ""),
)
async def speak(request):
    """Waits, and makes its frames in two chunks with a `stall` between them."""
    params, heard = request.params, {"frames": request.params["frames"]}
    async for chunk in request.inputs:
        if chunk.audio:
            heard["seconds"] = len(chunk.audio.pcm) / 2 / chunk.audio.sample_rate
            heard["start"] = hashlib.sha256(chunk.audio.pcm[:320]).hexdigest()
        elif chunk.image:
            heard["image"] = hashlib.sha256(chunk.image.data).hexdigest()
        else:
            heard["text"] = chunk.text
    if params["log"]:
        with open(params["log"], "a") as log:
            print(json.dumps(heard), file=log)
    await asyncio.sleep(params["wait"])
    for at, frames in enumerate([params["frames"] - 1, 1]):
        if params["fail"] and at == params["fail_at"]:
            raise MeshError(StatusCode[params["fail"]], "as asked")
        yield Chunk(audio=Audio(pcm=FRAME.pcm * frames, sample_rate=RATE))
        await asyncio.sleep(0 if at else params["stall"])
