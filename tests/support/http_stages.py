"""Plain stages that play each part of the OpenAI API."""

import asyncio
import io
import json
import wave

import numpy as np
import PIL.Image
from grpc import StatusCode

from stagemesh import Audio, Chunk, Image, MeshError, Param, parts_of
from stagemesh.telemetry.meter import current_meter

RATE = 22050
PITCH = 440
CALLS = [{"id": f"call_{n}", "name": "weather", "arguments": {"days": n}} for n in (1, 2)]


def declares(task, **params):
    def decorate(function):
        function.openai_tasks, function.params = (task,), params
        return function

    return decorate


@declares("transcribe", language=Param(str, ""), temperature=Param(float, 0.0))
async def hear(request):
    """The "recording" is its own transcript, unless it is a real one."""
    async for chunk in request.inputs:
        if chunk.audio.file.startswith(b"RIFF"):
            with wave.open(io.BytesIO(chunk.audio.file)) as sound:
                samples = np.frombuffer(sound.readframes(-1), "<i2")
            yield Chunk(text="a sound" if samples.std() > 30 else "silence")
            continue
        yield Chunk(text=chunk.audio.file.decode())
        yield Chunk(text=request.params["language"])
        if chunk.audio.file == b"forever":
            await asyncio.Event().wait()


@declares(
    "chat",
    max_tokens=Param(int, 1000, minimum=1),
    temperature=Param(float, 1.0),
    tools=Param(list, []),
    enable_thinking=Param(bool, True),
)
async def answer(request):
    chunks = [chunk async for chunk in request.inputs]
    text = "".join(chunk.text for chunk in chunks)
    messages = [message for chunk in chunks for message in chunk.messages]
    images = [[c.image.mime_type, len(c.image.data)] for c in chunks if c.image]
    current_meter().input_tokens += len(text)
    if text.startswith("report") or images or not text:
        seen = {"text": text, "messages": messages, "images": images, "params": request.params}
        yield Chunk(text=json.dumps(seen))
        return
    if request.params["tools"]:
        yield Chunk(data={"reasoning": "Let me "})
        yield Chunk(data={"reasoning": "look."})
        for call in CALLS:
            yield Chunk(data={"tool_calls": [call]})
        return
    for count, word in enumerate(text.split(" "), 1):
        if word in StatusCode.__members__:
            await asyncio.sleep(0.3 * (count > 1))  # so that the words before it get out
            raise MeshError(StatusCode[word], "as asked")
        last = count == request.params["max_tokens"]
        yield Chunk(text=word + " ", token_ids=[count], finish_reason="length" * last)
        if last:
            return
        if word == "forever":
            await asyncio.Event().wait()


async def recount(request):
    """Tells each message's parts, and then what came beside the messages."""

    def shown(part):
        if isinstance(part, str):
            return part
        return (
            f"<image {part.data.decode()}>"
            if isinstance(part, Image)
            else f"<audio {part.file.decode()}>"
        )

    told, beside = [], []  # They may come by two edges, and either may be the quicker.
    async for chunk in request.inputs:
        told += [[shown(part) for part in parts_of(message)] for message in chunk.messages]
        beside += [shown(part) for part in (chunk.image, chunk.audio, chunk.text) if part]
    yield Chunk(text=json.dumps(told + beside))


def reading(*kinds):
    stage = declares("chat")(lambda request: recount(request))
    stage.message_parts = kinds
    return stage


reads, sees, sees_and_hears = reading("text"), reading("image"), reading("image", "audio")


@declares("speak", speed=Param(float, 1.0), voice=Param(str, "plain", choices=("plain", "high")))
async def say(request):
    """Half a second of a tone for each word."""
    pitch = PITCH * (2 if request.params["voice"] == "high" else 1)
    times = np.arange(int(RATE / 2 / request.params["speed"])) / RATE
    audio = Audio.from_samples(np.sin(2 * np.pi * pitch * times) / 2, RATE)
    async for chunk in request.inputs:
        for word in chunk.text.split():
            if word == "break":
                await asyncio.sleep(0.3)
                raise MeshError(StatusCode.INTERNAL, "as asked")
            yield Chunk(text=word, audio=audio, finish_reason="length" * (word == "cut"))
            if word == "forever":
                await asyncio.Event().wait()


@declares("draw", resolution=Param(int, 8), seed=Param(int, 0))
async def paint(request):
    async for _ in request.inputs:
        for side in (1, request.params["resolution"]):
            noise = np.random.default_rng(request.params["seed"]).bytes(side * side)
            PIL.Image.frombytes("L", (side, side), noise).save(file := io.BytesIO(), "PNG")
            yield Chunk(image=Image(file.getvalue(), "image/png"))


def _square(side, format="PNG"):
    PIL.Image.new("L", (side, side)).save(file := io.BytesIO(), format)
    return Image(file.getvalue(), f"image/{format.lower()}")


@declares(
    "draw",
    previews=Param(int, 1),
    n=Param(int, 1),
    seed=Param(int, 0),
    partial_images=Param(int, 0),
)
async def sketch(request):
    """It sends a draft before each result, or, asked for steps, progress as diffusion does."""
    params, text = request.params, "".join([chunk.text async for chunk in request.inputs])
    for index in range(params["n"]):
        if "steps" in text:
            yield Chunk(data={"progress": {"step": 1, "steps": 2}, "preview": _square(2).data})
            yield Chunk(data={"progress": {"step": 2, "steps": 2}})
        else:
            yield Chunk(image=_square(1, "JPEG"))
        if "forever" in text:
            await asyncio.Event().wait()
        yield Chunk(image=_square(params["seed"] + params["partial_images"] + index, "JPEG"))


async def shout(request):
    async for chunk in request.inputs:
        yield Chunk(text=chunk.text.upper())
        if chunk.text == "flood":
            while True:
                yield Chunk(text="x" * 2**20)


async def vocode(request):
    async for _ in request.inputs:
        yield Chunk(audio=Audio.from_samples(np.zeros(12000), 24000))
