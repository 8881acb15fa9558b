"""The talker stage: the thinker's embeddings in, one frame of codes a step out."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, ClassVar

import torch

from stagemesh import Chunk, Param, Request
from stagemesh.errors import invalid, unknown_name
from stagemesh.pipeline.spec import CodeSpec
from stagemesh_services.models.chat import Chat
from stagemesh_services.models.qwen3_omni.network import load_config, load_talker, on_torch
from stagemesh_services.models.qwen3_omni.one_turn import one_turn
from stagemesh_services.models.qwen3_omni.reference import REFERENCE

_PLUGIN = CodeSpec("stagemesh_services.models.qwen3_omni.talker_plugin:TalkerPlugin")
_OPENING_ROWS = 9


class Talker(Chat):
    openai_tasks = ()
    reference = REFERENCE
    params: ClassVar[dict[str, Param]] = {
        "voice": Param(str, "ethan", "One of the checkpoint's speakers."),
        "max_tokens": Param(int, 4096, "The most steps, of 80 ms of speech each.", minimum=1),
        "temperature": Param(float, 0.9, "0 is greedy, for every code.", minimum=0, maximum=100),
        "top_p": Param(float, 1.0, "1 keeps every code.", minimum=0, maximum=1),
        "top_k": Param(int, 50, "0 keeps every code.", minimum=0),
        "repetition_penalty": Param(float, 1.05, "1 is none.", minimum=0.01, maximum=100),
        "seed": Chat.params["seed"],
        "ignore_eos": Param(bool, False, "Carries on past the end of the speech."),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        self._config = load_config(model, speaks=True).talker_config
        super().__init__(model, device, {"plugin": _PLUGIN} | on_torch(args))
        self._eos_ids = frozenset([self._config.codec_eos_token_id])

    def torch_model(self, checkpoint: str, dtype: torch.dtype) -> Any:
        return load_talker(checkpoint, dtype)

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        if (voice := request.params["voice"]).lower() not in self._config.speaker_id:
            raise invalid(unknown_name("voice", voice, self._config.speaker_id))
        async for first in request.inputs:
            if first.embeds is None and (first.finish_reason or not first.text):
                continue  # The reply is empty.
            turn = one_turn(request, self._reply(self._prompt(first), first, request.inputs))
            turn.params = request.params | {"system": None, "stop": []}
            async with aclosing(super().__call__(turn)) as chunks:  # type: ignore[type-var]
                async for chunk in chunks:
                    yield chunk

    async def parse_answer(
        self, chunks: AsyncGenerator[Chunk, None], params: dict[str, Any]
    ) -> AsyncGenerator[Chunk, None]:
        async for chunk in chunks:
            chunk.text = ""  # Its ids are codes.
            yield chunk

    def _prompt(self, first: Chunk) -> Chunk:
        """Blank rows, which the plugin fills in from `data`."""
        data, width = first.data, self._config.thinker_hidden_size
        is_media = _checked(data.get("is_media"), "is_media", None)
        rows, media = len(is_media), int(is_media.count_nonzero())
        shapes = {
            "user_text": (rows - media, width),
            "user_media": (media, width),
            "positions": (rows, 3),
            "header": (3, width),
            "marks": (3, width),
        }
        given = {name: _checked(data.get(name), name, *shape) for name, shape in shapes.items()}
        opening = [given.pop("header"), _checked(first.embeds, "embeds", 1, width)]
        given |= {"opening": torch.cat(opening), "is_media": (is_media != 0).long()}
        given["positions"] = given["positions"].long()
        blank = torch.zeros(1, self._config.text_config.hidden_size)
        return Chunk(embeds=blank.expand(rows + _OPENING_ROWS, -1), data=given)

    async def _reply(
        self, prompt: Chunk, chunk: Chunk, inputs: AsyncIterator[Chunk]
    ) -> AsyncIterator[Chunk]:
        yield prompt
        while not chunk.segment_end:
            chunk = await anext(inputs, Chunk(segment_end=True))
            if chunk.embeds is not None:
                text = _checked(chunk.embeds, "embeds", None, self._config.thinker_hidden_size)
                yield Chunk(data={"text": text})
        yield Chunk(segment_end=True)


def _checked(value: Any, name: str, *shape: int | None) -> torch.Tensor:
    """None in `shape` is any size."""
    got = list(value.shape) if isinstance(value, torch.Tensor) else None
    sizes = zip(got or (), shape, strict=False)
    if got is None or len(got) != len(shape) or any(b not in (a, None) for a, b in sizes):
        wanted = ", ".join("n" if size is None else str(size) for size in shape)
        raise invalid(f"the talker takes a thinker's chunks: {name} must be [{wanted}], got {got}")
    return value
