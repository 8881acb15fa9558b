"""Transcripts, responses and voices. The hub keeps them, so they outlast any front."""

from __future__ import annotations

from collections.abc import Callable

from stagemesh_coordinator.mesh.voice_store import MemoryVoices, Voice
from stagemesh_coordinator.multiprocess.line import BlockingLine, Line
from stagemesh_coordinator.tasks.gateway import new_memories


class Stores:
    def __init__(self, on_growth: Callable[[], None]) -> None:
        self._memories, self._voices = new_memories(), MemoryVoices()
        self._on_growth = on_growth

    def offer(self, line: Line, blocking: Line) -> None:
        blocking.serve(self.get_text, self.put_text, self.forget_text)
        line.serve(self.voice_names, self.get_voice, self.add_voice, self.remove_voice)

    def get_text(self, memory: int, key: str) -> str | None:
        return self._memories[memory].get(key)

    def put_text(self, memory: int, key: str, text: str) -> None:
        self._memories[memory].put(key, text)
        self._on_growth()

    def forget_text(self, memory: int, key: str) -> None:
        self._memories[memory].forget(key)

    async def voice_names(self) -> list[str]:
        return await self._voices.names()

    async def get_voice(self, name: str) -> Voice | None:
        return await self._voices.get(name)

    async def add_voice(self, voice: Voice) -> None:
        await self._voices.add(voice)
        self._on_growth()

    async def remove_voice(self, name: str) -> bool:
        return await self._voices.remove(name)


class RemoteTexts:
    """One of `new_memories`, by its place. A `put` waits, so the client's next request finds it."""

    def __init__(self, hub: BlockingLine, memory: int) -> None:
        self._hub, self._memory = hub, memory

    def get(self, key: str) -> str | None:
        return self._hub.ask("get_text", self._memory, key)

    def put(self, key: str, text: str) -> None:
        self._hub.ask("put_text", self._memory, key, text)

    def forget(self, key: str) -> None:
        self._hub.ask("forget_text", self._memory, key)


class RemoteVoices:
    is_durable = False

    def __init__(self, hub: Line) -> None:
        self._hub = hub

    async def names(self) -> list[str]:
        return await self._hub.ask("voice_names")

    async def get(self, name: str) -> Voice | None:
        return await self._hub.ask("get_voice", name)

    async def add(self, voice: Voice) -> None:
        await self._hub.ask("add_voice", voice)

    async def remove(self, name: str) -> bool:
        return await self._hub.ask("remove_voice", name)
