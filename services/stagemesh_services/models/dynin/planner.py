"""Turns what a client sends into one plan for each turn."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stagemesh import Audio, Batcher, Chunk, Conversation, Image, Request, Turn, invalid, parts_of
from stagemesh_services.kit import Checkpoint, MediaCache, decode_image
from stagemesh_services.models.dynin.config import Config
from stagemesh_services.models.dynin.files import codec
from stagemesh_services.models.dynin.image_codec import STRIDE, ImageEncoder, square
from stagemesh_services.models.dynin.plan import Plan, choose_task, made_by, make_plan, resolution
from stagemesh_services.models.dynin.prompts import (
    SPEECH_UNITS,
    TRANSCRIBE,
    Vocabulary,
    checked_codes,
)

_UNITS = "speech_units"
_CODE_BYTES = 40  # a Python int, and its place in a list


class Planner:
    """All of the model that comes before the backbone."""

    def __init__(self, checkpoint: Checkpoint, args: Mapping[str, Any]) -> None:
        self.config = Config.read(checkpoint)
        self.vocabulary = Vocabulary(checkpoint.folder, self.config)
        encoder = ImageEncoder(codec("image_codec", checkpoint.name, checkpoint.device, args))
        # A request queues one frame at a time, so requests take turns.
        self._encode: Batcher[tuple[Image, int], list[int]] = Batcher(
            lambda items: [encoder(square(decode_image(image), side)) for image, side in items], 1
        )
        self._media: MediaCache[list[int]] = MediaCache(args, lambda c: _CODE_BYTES * len(c))

    def conversation(self, request: Request) -> Conversation:
        context, takes = self.config.context, ("image", f"data.{_UNITS}")
        return Conversation(request, context, takes=takes, inputs=_checked(request.inputs, context))

    async def plan(
        self, request: Request, turn: Turn, params: dict[str, Any], outputs: Collection[str]
    ) -> Plan:
        codes = [unit for chunk in turn.chunks for unit in chunk.data[_UNITS]]
        question, context = turn.messages[-1], self.config.context
        makes = made_by(params["task"], outputs)
        # The model has one place for media. A question in words may be about an earlier picture.
        looks_back = makes == "text" and not codes and params["task"] != "t2t"
        seen = turn.messages if looks_back else [question]
        pictures = ([p for p in parts_of(each) if isinstance(p, Image)] for each in reversed(seen))
        images: list[Image] = next(filter(None, pictures), [])
        task = choose_task(params["task"], len(images), bool(codes), makes)
        if makes != "text" and not question["content"].strip():
            raise invalid(f"task {task} needs text", "text")
        if codes and not question["content"]:
            question["content"] = TRANSCRIBE  # in the history too
        if images:
            side, count = resolution(task, params), min(len(images), params["frames"])
            if (tokens := count * (side // STRIDE) ** 2) > context:
                raise invalid(
                    f"{count} images of {side} pixels take {tokens} tokens, "
                    f"but the context holds {context}",
                    "image",
                )
            frames = [images[at] for at in np.linspace(0, len(images) - 1, count, dtype=int)]
            digests = await self._media.digests(request, frames)
            for frame, digest in zip(frames, digests, strict=True):
                codes += await self._media.get((digest, side), partial(self._encode, (frame, side)))
        return await asyncio.to_thread(
            make_plan, self.vocabulary, task, params, turn.messages, codes
        )


async def _checked(inputs: AsyncIterator[Chunk], context: int) -> AsyncIterator[Chunk]:
    """Refuses a waveform and any wrong data as they come, before a turn has collected them."""
    units = 0
    async for chunk in inputs:
        parts = [chunk.audio, *(part for each in chunk.messages for part in parts_of(each))]
        if any(isinstance(part, Audio) for part in parts):
            raise invalid(
                "this model takes speech as units, not as a waveform: its speech encoder needs an "
                "environment of its own. Run the EMOVA speech tokenizer there, and send its result "
                "as data={'speech_units': [...]}",
                "audio",
            )
        if unknown := sorted(chunk.data.keys() - {_UNITS}):
            raise invalid(f"the only data taken here is speech_units, got {unknown[0]!r:.80}")
        if chunk.data:
            chunk = replace(chunk, data={_UNITS: _units(chunk.data[_UNITS], context - units)})
        units = 0 if chunk.segment_end else units + len(chunk.data.get(_UNITS, ()))
        yield chunk


def _units(value: Any, room: int) -> list[int]:
    if isinstance(value, np.ndarray) and value.size in value.shape:  # [n] or [1, n]
        value = value.ravel()[: room + 1].tolist()
    if not isinstance(value, list) or not value:
        raise invalid("speech_units must be a list or a one-row tensor of integers, and not empty")
    if len(value) > room:
        raise invalid("there are more speech_units than the context holds")
    return checked_codes(_UNITS, value, SPEECH_UNITS)
