"""Random weights never end their speech, so here `max_tokens` counts as its proper end."""

from __future__ import annotations

from collections.abc import AsyncIterator

from stagemesh import Chunk, Request
from stagemesh_services.models.qwen3_tts.vocoder import SpeechDecoder


class EndingDecoder(SpeechDecoder):
    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        async for chunk in super().__call__(request):
            chunk.finish_reason = chunk.finish_reason and "stop"
            yield chunk
