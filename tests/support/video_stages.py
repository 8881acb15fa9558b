"""Plain stages that watch a clip, or hand one back."""

import asyncio
import json

from clips import number_of
from stagemesh import Chunk, Conversation, Param, parts_of
from stagemesh_services.kit import Clip


def _told(part):
    if isinstance(part, str):
        return part
    clip = Clip(part)
    return [part.mime_type, *map(number_of, clip.frames([0, clip.count - 1]))]


async def watch(request):
    """Tells each of the user's parts. Of a clip, that is its type and its first and last frame."""
    async for turn in Conversation(request, 4096, takes=("video",)):
        parts = [p for each in turn.messages if each["role"] == "user" for p in parts_of(each)]
        told = await asyncio.to_thread(list, map(_told, parts))
        told += [f"{name}={value}" for name, value in request.params.items() if value is not None]
        yield turn.said(Chunk(text=json.dumps(told), segment_end=True))


watch.openai_tasks, watch.message_parts = ("chat",), ("video",)
watch.params = {"use_audio_in_video": Param(bool, None), "video_fps": Param(float, None)}


async def replay(request):
    async for chunk in request.inputs:
        yield Chunk(video=chunk.video)


async def chat(request):
    async for _ in Conversation(request, 4096):
        yield Chunk(text="Only words.")
