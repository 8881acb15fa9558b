"""Plain stages for live calls, beside the real detector.

    running, mesh = meshes.mesh_fixture(STAGES, EDGES)

A recording's words are "a sound of N ms". The answer is "You said:" and the last message, and then
`words` more. If that message is "report", it is the messages and parameters as JSON. With tools,
the user gets a call of the first. A status's name, such as INTERNAL, fails the answer. "forever"
holds it open. Each word is a quarter of a second of a tone.
"""

import asyncio
import json
import os

import numpy as np
from grpc import StatusCode

from http_stages import PITCH, RATE, declares
from stagemesh import Audio, Chunk, Conversation, MeshError, Param, parts_of

WORD_SECONDS = 0.25
STAGES = {
    "hear": {"uses": "live_stages:hear", "output": "text"},
    "answer": {"uses": "live_stages:answer", "output": "text"},
    "say": {"uses": "live_stages:say", "output": "audio"},
    "detect": {"uses": "detector", "devices": "cpu", "output": "data", "standalone": True},
}
EDGES = [
    {"from": "input", "to": "hear", "only": ["audio"]},
    {"from": "input", "to": "answer", "only": ["text", "messages", "image"]},
    "hear answer",
    "answer say",
]


@declares("transcribe", language=Param(str, ""), seconds=Param(float, 0.0))
async def hear(request):
    async for chunk in request.inputs:
        if audio := chunk.audio:
            await asyncio.sleep(request.params["seconds"])
            ms = len(audio.pcm) * 500 // audio.sample_rate if audio.pcm else 0
            yield Chunk(text=f"a sound of {ms} ms {request.params['language']}")


@declares(
    "chat",
    max_tokens=Param(int, 1000, minimum=1),
    words=Param(int, 0),
    tools=Param(list, []),
    tool_choice=Param(object, "auto"),
)
async def answer(request):
    params = request.params
    async for turn in Conversation(request, 4096, takes=("image",)):
        last = turn.messages[-1]
        if last["content"] == "report":
            messages = [[m["role"], *map(_shown, parts_of(m))] for m in turn.messages]
            seen = {"messages": messages, "params": params, "pid": os.getpid()}
            yield Chunk(text=json.dumps(seen))
        elif params["tools"] and params["tool_choice"] != "none" and last["role"] == "user":
            name = params["tools"][0]["function"]["name"]
            yield Chunk(data={"tool_calls": [{"name": name, "arguments": {"city": "Paris"}}]})
        else:
            more = (f"w{number}" for number in range(params["words"]))
            for count, word in enumerate(["You", "said:", *last["content"].split(), *more], 1):
                if word in StatusCode.__members__:
                    raise MeshError(StatusCode[word], "as asked")
                if word == "forever":
                    await asyncio.Event().wait()
                is_cut = count == params["max_tokens"]
                yield Chunk(text=word + " ", token_ids=[count], finish_reason="length" * is_cut)
                if is_cut:
                    break


answer.message_parts = ("image",)


def _shown(part):
    return part if isinstance(part, str) else f"<image of {len(part.data)} bytes>"


@declares("speak", speed=Param(float, 1.0), voice=Param(str, "plain", choices=("plain", "high")))
async def say(request):
    pitch = PITCH * (2 if request.params["voice"] == "high" else 1)
    times = np.arange(int(RATE * WORD_SECONDS / request.params["speed"])) / RATE
    audio = Audio.from_samples(np.sin(2 * np.pi * pitch * times) / 2, RATE)
    async for chunk in request.inputs:
        for word in chunk.text.split():
            yield Chunk(text=word + " ", audio=audio)
