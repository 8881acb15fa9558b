"""A turn's media as rows: from the cache, or through the encoders, all at once."""

from __future__ import annotations

import asyncio
import io
import wave
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import PIL.Image

from stagemesh import Audio, Image, MeshError, Request, Video
from stagemesh_services.kit import Checkpoint, MediaCache, encode_png
from stagemesh_services.models.qwen3_omni.ears import Ears
from stagemesh_services.models.qwen3_omni.eyes import Eyes
from stagemesh_services.models.qwen3_omni.prompt import Media, check_room
from stagemesh_services.models.qwen3_omni.watching import Watching

Part = Audio | Image | Video

_ANY_ROOM = 1 << 20


class _Room:
    """What the context has left, as a turn's media come to be measured."""

    def __init__(self, rows: int) -> None:
        self.left = rows
        # One is decoded at a time, so a turn that is too long is refused with the rest unread.
        self._decoding = asyncio.Lock()
        self._refusal: MeshError | None = None

    async def decode(self, sense: Any, part: Part) -> Any:
        async with self._decoding:
            if self._refusal:  # The next in line has the lock before it is cancelled.
                raise self._refusal
            try:
                prepared = await asyncio.to_thread(sense.prepare, part, self.left)
                self.take(part, prepared.rows)
            except MeshError as error:
                self._refusal = error
                raise
            return prepared

    def take(self, part: Part, rows: int) -> None:
        check_room(type(part).__name__.lower(), rows, self.left)
        self.left -= rows


class Senses:
    def __init__(self, checkpoint: Checkpoint, thinker: Any, args: dict[str, Any]) -> None:
        self._ears = Ears(checkpoint, thinker.audio_tower)
        self._eyes = Eyes(checkpoint, thinker.visual)
        self._per_second = checkpoint.config.thinker_config.position_id_per_seconds
        self._cache: MediaCache[Media] = MediaCache(args, attrgetter("nbytes"))

    async def __call__(
        self, request: Request, parts: Sequence[Part], context_length: int
    ) -> list[Media]:
        room, digests = _Room(context_length), await self._cache.digests(request, parts)
        works = [self._get(request, *each, room) for each in zip(parts, digests, strict=True)]
        if len(works) < 2:
            return [await each for each in works]
        tasks = list(map(asyncio.ensure_future, works))
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def warmup(self) -> list[Part]:
        """Runs the decoders and encoders, in several threads. Gives a picture and a sound."""
        picture, jpeg, wav = PIL.Image.new("RGB", (100, 70)), io.BytesIO(), io.BytesIO()
        picture.save(jpeg, "JPEG")
        with wave.open(wav, "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(bytes(8_000))
        with suppress(MeshError):  # Only those who send files need PyAV.
            await asyncio.to_thread(self._ears.prepare, Audio(file=wav.getvalue()), _ANY_ROOM)
        parts: list[Part] = [Image(jpeg.getvalue()), encode_png(picture)]
        # One of two windows, and one to resample.
        parts += [Audio.from_samples([0.0] * 136_000, rate) for rate in (16_000, 48_000)]
        senses = [self._eyes, self._eyes, self._ears, self._ears]
        pairs = zip(parts, senses, strict=True)
        await asyncio.gather(*(self._encode(*each, b"", _Room(_ANY_ROOM)) for each in pairs))
        return [parts[0], parts[-1]]

    async def _get(self, request: Request, part: Part, digest: bytes, room: _Room) -> Media:
        sense: Any = self._eyes if isinstance(part, Image) else self._ears
        if is_clip := isinstance(part, Video):
            sense = Watching(self._eyes, self._ears, self._per_second, request.params)
            digest = sense.key(digest)
        is_counted = False

        async def encode() -> Media:
            nonlocal is_counted
            is_counted = True
            return await self._encode(part, sense, digest, room)

        media = await self._cache.get(digest, encode, lingers=not is_clip)
        if not is_counted:  # It may have been encoded for a request with more room.
            room.take(part, len(media.rows))
        return media

    async def _encode(self, part: Part, sense: Any, digest: bytes, room: _Room) -> Media:
        return await sense.encode(await room.decode(sense, part), digest)
