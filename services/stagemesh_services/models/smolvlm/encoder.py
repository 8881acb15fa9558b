"""The encoder stage: each turn's pictures and words become one sequence of embeddings."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import torch
from transformers import AutoProcessor, Idefics3Model

from stagemesh import Batcher, Chunk, Param, Request
from stagemesh.params import resolve
from stagemesh_services.engines.torch.runner import choose_dtype
from stagemesh_services.kit.checkpoint import load_model
from stagemesh_services.models.smolvlm.config import load_config
from stagemesh_services.models.smolvlm.prompt import Prompter, Turn
from stagemesh_services.models.smolvlm.reference import REFERENCE

ARGS = {
    "dtype": Param(str, "auto", choices=("auto", "float32", "bfloat16", "float16")),
    "max_batch_size": Param(int, 8, "The most tiles encoded at once.", minimum=1),
}
# A picture at the pixel limit takes most of a gigabyte on its way to tiles.
_DECODING_THREADS = 2


class _WithoutDecoder(Idefics3Model):
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"text_model\.layers\.", r"lm_head\."]


class Encoder:
    params: ClassVar[dict[str, Param]] = {
        "split_images": Param(
            bool, None, "Adds tiles of each picture: sharper, slower. Default: the checkpoint's."
        ),
    }
    reference = REFERENCE

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        args, config = resolve(ARGS, args, "argument"), load_config(model)
        assert model
        config.text_config.num_hidden_layers = 0  # of the language model, only the embeddings
        dtype = choose_dtype(args["dtype"], device)
        self._model = load_model(model, dtype, _WithoutDecoder, config=config).to(device)
        processor = AutoProcessor.from_pretrained(model, trust_remote_code=False)
        self._prompter = Prompter(processor, config.text_config.max_position_embeddings)
        self._decoding = ThreadPoolExecutor(_DECODING_THREADS, "decoding")
        self._batcher = Batcher(self._encode_tiles, args["max_batch_size"])

    async def warmup(self) -> None:
        size = self._model.config.vision_config.image_size
        await self._batcher(torch.zeros(3, size, size))

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        turn, split = Turn(), request.params["split_images"]
        while True:
            with request.interruptible():
                async for chunk in request.inputs:
                    self._prompter.add(turn, chunk)
                    if chunk.segment_end and _asks(turn):
                        embedded, turn = await self._embed(turn, split), Turn(is_first=False)
                        yield embedded
                if _asks(turn):
                    yield await self._embed(turn, split)
                return
            turn = self._prompter.after_interruption(turn)

    async def _embed(self, turn: Turn, split: bool | None) -> Chunk:
        loop = asyncio.get_running_loop()
        ids, tiles = await loop.run_in_executor(self._decoding, self._prompter.encode, turn, split)
        features = await asyncio.gather(*map(self._batcher, tiles))
        return Chunk(embeds=await asyncio.to_thread(self._merge, ids, features), segment_end=True)

    @torch.inference_mode()
    def _encode_tiles(self, tiles: list[torch.Tensor]) -> list[torch.Tensor]:
        model = self._model
        pixels = torch.stack(tiles).to(model.device, model.dtype)
        return list(model.connector(model.vision_model(pixel_values=pixels).last_hidden_state))

    @torch.inference_mode()
    def _merge(self, ids: list[int], features: list[torch.Tensor]) -> torch.Tensor:
        tokens = torch.tensor(ids, device=self._model.device)
        embeds = self._model.get_input_embeddings()(tokens)
        if features:
            embeds[tokens == self._model.config.image_token_id] = torch.cat(features)
        return embeds


def _asks(turn: Turn) -> bool:
    """A turn that does not is context for the next."""
    ends_with_user = bool(turn.messages) and turn.messages[-1]["role"] == "user"
    return bool(turn.texts or turn.images) or ends_with_user
