"""Turns what a client sends into one plan for each turn."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any

import numpy as np
import torch

from stagemesh import Batcher, Chunk, Image
from stagemesh.errors import invalid
from stagemesh_services.kit.turns import Message
from stagemesh_services.media.images import decode_image
from stagemesh_services.models.dynin import files
from stagemesh_services.models.dynin.config import Config
from stagemesh_services.models.dynin.image_codec import STRIDE, ImageEncoder, square
from stagemesh_services.models.dynin.inputs import Turn, read_inputs
from stagemesh_services.models.dynin.plan import TASKS, Plan, choose_task, make_plan, resolution
from stagemesh_services.models.dynin.prompts import TRANSCRIBE, Messages, Vocabulary


class Planner:
    """Holds all of the checkpoint that comes before the backbone."""

    def __init__(self, model: str, device: str, args: dict[str, Any]) -> None:
        self.folder = files.locate(model)
        self.config = Config.read(self.folder)
        self.vocabulary = Vocabulary(self.folder, self.config)
        codec = files.locate_codec("image_codec", model, args)
        self._image_encoder = ImageEncoder(codec, device, torch.float32)
        # A request queues one frame at a time, so requests take turns.
        self._encode: Batcher[tuple[Image, int], list[int]] = Batcher(self._encode_images, 1)

    def turns(self, inputs: AsyncIterator[Chunk], unfinished: list[Message]) -> AsyncIterator[Turn]:
        return read_inputs(inputs, self.config.context, self.vocabulary.longest_token, unfinished)

    async def plan(
        self, turn: Turn, messages: Messages, params: dict[str, Any], outputs: Collection[str]
    ) -> Plan:
        task = choose_task(params["task"], len(turn.images), bool(turn.units), outputs)
        if TASKS[task].makes != "text" and not messages[-1]["content"].strip():
            raise invalid(f"task {task} needs text")
        codes, context = list(turn.units), self.config.context
        if turn.images:
            side, count = resolution(task, params), min(len(turn.images), params["frames"])
            if (tokens := count * (side // STRIDE) ** 2) > context:
                raise invalid(
                    f"{count} images of {side} pixels take {tokens} tokens, "
                    f"but the context holds {context}"
                )
            for index in np.linspace(0, len(turn.images) - 1, count, dtype=int):
                codes += await self._encode((turn.images[index], side))
        return await asyncio.to_thread(
            make_plan, self.vocabulary, context, task, params, messages, codes
        )

    def _encode_images(self, items: list[tuple[Image, int]]) -> list[list[int]]:
        return [self._image_encoder(square(decode_image(image), side)) for image, side in items]


def question(history: Messages, turn: Turn) -> Messages | None:
    """The conversation up to what `turn` asks, or None if it asks nothing."""
    if not turn.text and turn.messages and turn.messages[-1]["role"] == "user":
        return turn.messages
    if not (turn.text or turn.images or turn.units):
        return None
    text = turn.text or (TRANSCRIBE if turn.units else "")
    return [*(turn.messages or history), {"role": "user", "content": text}]
