"""Voices whose sound spells out the parameters that they got. `heard` reads it back.

A recording that begins with "silent" is refused. A text with "endless" in it is cut short. The
release's workers can run these too.
"""

import hashlib
import json
import os

import numpy as np
from grpc import StatusCode

from stagemesh import Audio, Chunk, MeshError, Param

_STEP = 64
_ALWAYS = {"language": Param(str, "auto"), "max_tokens": Param(int, 0), "top_k": Param(int, 9)}


def digest(recording):
    return hashlib.sha256(recording).hexdigest()[:12]


def heard(pcm):
    return json.loads(bytes(np.rint(np.frombuffer(pcm, "<i2") / _STEP).astype(np.uint8)))


def _refusal(why):
    return MeshError(StatusCode.INVALID_ARGUMENT, why, param="ref_audio")


async def _speak(request, params):
    if text := "".join([chunk.text async for chunk in request.inputs]):
        spelt = json.dumps(params | {"pid": os.getpid()}).encode()
        pcm = (np.frombuffer(spelt, np.uint8).astype("<i2") * _STEP).tobytes()
        yield Chunk(audio=Audio(pcm=pcm, sample_rate=24000))
        if "endless" in text:
            yield Chunk(finish_reason="length")


async def cloner(request):
    if (recording := request.params["ref_audio"]) is None:
        raise _refusal("give 'ref_audio'")
    if recording.startswith(b"silent"):
        raise _refusal("'ref_audio' is silent")
    async for chunk in _speak(request, request.params | {"ref_audio": digest(recording)}):
        yield chunk


async def presets(request):
    async for chunk in _speak(request, request.params):
        yield chunk


async def vocoder(request):
    async for chunk in request.inputs:
        yield chunk


async def think(request):
    """It says all that the user has said."""
    async for chunk in request.inputs:
        for said in [*(m["content"] for m in chunk.messages if m["role"] == "user"), chunk.text]:
            if said:
                yield Chunk(text=said + " ")


cloner.openai_tasks = presets.openai_tasks = ("speak",)
think.openai_tasks = ("chat",)
cloner.params = _ALWAYS | {"ref_audio": Param(bytes), "ref_text": Param(str, "of another")}
presets.params = _ALWAYS | {
    "voice": Param(str, "ryan", choices=("ryan", "vivian")),
    "instructions": Param(str, ""),
}
