"""The encoder stage: each turn's pictures and words become one sequence of embeddings."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from transformers import Idefics3Model

from stagemesh import Batcher, Chunk, Conversation, Image, Param, Request, invalid
from stagemesh_services.kit import Checkpoint, MediaCache
from stagemesh_services.models.smolvlm.config import open_checkpoint
from stagemesh_services.models.smolvlm.prompt import Message, check_length, expand, pieces_of
from stagemesh_services.models.smolvlm.reference import REFERENCE

# A picture at the pixel limit takes most of a gigabyte on its way to tiles.
_DECODING_THREADS = 2


class _Seen(NamedTuple):
    """The ids that stand for a picture, and a row for each image token among them."""

    ids: list[int]
    features: torch.Tensor


class _WithoutDecoder(Idefics3Model):
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"text_model\.layers\.", r"lm_head\."]


class Encoder:
    """Makes each turn's embeddings. The language stage has the answers, which only end a turn."""

    message_parts = ("image",)
    internal = ("data.earlier",)
    args: ClassVar = {
        **Checkpoint.args,
        **MediaCache.args,
        "max_batch_size": Param(int, 8, "The most tiles encoded at once.", minimum=1),
    }
    params: ClassVar[dict[str, Param]] = {
        "split_images": Param(
            bool, None, "Adds tiles of each picture: sharper, slower. Default: the checkpoint's."
        ),
    }
    reference = REFERENCE

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        checkpoint = open_checkpoint(model, device, args)
        config, self._processor = checkpoint.config, checkpoint.processor
        self._context = config.text_config.max_position_embeddings
        config.text_config.num_hidden_layers = 0  # of the language model, only the embeddings
        self._model = checkpoint.load(_WithoutDecoder, config=config).to(device)
        self._decoding = ThreadPoolExecutor(_DECODING_THREADS, "decoding")
        self._batcher = Batcher(self._encode_tiles, args["max_batch_size"])
        self._media: MediaCache[_Seen] = MediaCache(args, lambda seen: seen.features.nbytes)

    async def warmup(self) -> None:
        messages = [{"role": "user", "content": "Hi"}]
        ids: Any = pieces_of(self._processor, messages, True, self._context)
        await asyncio.to_thread(self._merge, ids, [])
        size = self._model.config.vision_config.image_size
        await self._batcher(torch.zeros(3, size, size))

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        done: dict[int, torch.Tensor] = request.kept(self, dict)
        async for turn in Conversation(request, self._context, takes=self.message_parts):
            for replaced in done.keys() - turn.answers.keys():
                del done[replaced]
            # An interruption may have left an earlier turn undone.
            ends = {id(message): at for at, message in enumerate(turn.messages)}
            start = 0
            for number, answer in turn.answers.items():
                end = ends.get(id(answer.message), len(turn.messages))
                if number not in done:
                    done[number] = await self._embed(request, turn.messages[start:end], not start)
                start = end + 1
            if (tokens := sum(map(len, done.values()))) >= self._context:
                raise invalid(
                    f"the prompt has {tokens} tokens, but the context holds {self._context}"
                )
            earlier = [[number, rows] for number, rows in done.items() if number != turn.number]
            yield Chunk(embeds=done[turn.number], data={"earlier": earlier}, segment_end=True)

    async def _embed(self, request: Request, messages: list[Message], first: bool) -> torch.Tensor:
        split = request.params["split_images"]
        pieces = await asyncio.to_thread(pieces_of, self._processor, messages, first, self._context)
        images = [piece for piece in pieces if isinstance(piece, Image)]
        digests = iter(await self._media.digests(request, images))
        ids: list[int] = []
        features: list[torch.Tensor] = []
        for piece in pieces:
            if isinstance(piece, int):
                ids.append(piece)
                continue
            # One at a time, so that only one is ever in memory at its full size.
            see = partial(self._see, piece, len(features) + 1, split, len(ids))
            seen = await self._media.get((next(digests), split), see)
            ids += seen.ids
            features.append(seen.features)
            check_length(len(ids), self._context, True)
        return await asyncio.to_thread(self._merge, ids, features)

    async def _see(self, image: Image, number: int, split: bool | None, start: int) -> _Seen:
        ids, tiles = await asyncio.get_running_loop().run_in_executor(
            self._decoding, expand, self._processor, number, image, split
        )
        check_length(start + len(ids), self._context, True)
        features = await asyncio.gather(*map(self._batcher, tiles))
        return _Seen(ids, await asyncio.to_thread(torch.cat, features))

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
