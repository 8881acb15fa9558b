"""The encoder stage: each turn's pictures and words become one sequence of embeddings."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar

import torch
from transformers import Idefics3Model

from stagemesh import Chunk, Conversation, Image, Param, Request, invalid
from stagemesh_services.kit import Checkpoint, MediaCache
from stagemesh_services.kit import Encoder as TileEncoder
from stagemesh_services.models.smolvlm.config import open_checkpoint
from stagemesh_services.models.smolvlm.prompt import (
    Expanded,
    Message,
    check_length,
    expand,
    pieces_of,
)
from stagemesh_services.models.smolvlm.reference import REFERENCE

# A picture at the pixel limit takes most of a gigabyte on its way to tiles.
_DECODING_THREADS = 2


class _Picture:
    """One of a prompt's. It is decoded only for what the cache lacks, and then once."""

    def __init__(self, decode: Callable[[], Awaitable[Expanded]], encoder: TileEncoder) -> None:
        self._decode, self._encoder = decode, encoder
        self._expanded: Expanded | None = None

    async def ids(self) -> torch.Tensor:
        self._expanded = await self._decode()
        return torch.tensor(self._expanded[0])

    async def rows(self) -> torch.Tensor:
        """One for each image token among its ids."""
        _, tiles = self._expanded or await self._decode()
        rows = await asyncio.gather(*(self._encoder(tile[None]) for tile in tiles))
        return await asyncio.to_thread(torch.cat, rows)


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
        size, most = (
            self._processor.image_processor.max_image_size["longest_edge"],
            args["max_batch_size"],
        )
        # An item is one tile, so its length is 1.
        self._blank = torch.zeros(1, 3, size, size)
        self._positions = _position_embeddings(self._model.vision_model, self._blank)
        self._tiles = TileEncoder(
            self._encode_tiles,
            device,
            [self._blank],
            [(min(2**power, most), 1) for power in range(most.bit_length() + 1)],
            rows=lambda _: self._processor.image_seq_len,
            name="batch",
        )
        self._media: MediaCache[torch.Tensor] = MediaCache(args, lambda each: each.nbytes)

    async def warmup(self) -> None:
        messages = [{"role": "user", "content": "Hi"}]
        ids: Any = pieces_of(self._processor, messages, True, self._context)
        await asyncio.to_thread(self._merge, ids, [])
        await self._tiles(self._blank)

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
        pictures: list[tuple[bytes, _Picture]] = []
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._decoding)
        for piece in pieces:
            if isinstance(piece, int):
                ids.append(piece)
                continue
            decode = partial(in_thread, expand, self._processor, len(pictures) + 1, piece, split)
            digest, picture = next(digests), _Picture(decode, self._tiles)
            pictures.append((digest, picture))
            # One at a time, so that only one is ever in memory at its full size.
            ids += (await self._media.get((digest, split, "ids"), picture.ids)).tolist()
            check_length(len(ids), self._context, True)
        # Only now, so that a bad prompt is refused before the slow part, and pictures share passes.
        rows = (self._media.get((digest, split, "rows"), each.rows) for digest, each in pictures)
        return await asyncio.to_thread(self._merge, ids, await asyncio.gather(*rows))

    def _encode_tiles(self, lengths: torch.Tensor, tiles: torch.Tensor) -> torch.Tensor:
        vision = self._model.vision_model
        patches = vision.embeddings.patch_embedding(tiles[:, 0].to(self._positions.dtype))
        hidden = vision.encoder(inputs_embeds=patches.flatten(2).transpose(1, 2) + self._positions)
        return self._model.connector(vision.post_layernorm(hidden.last_hidden_state))

    @torch.inference_mode()
    def _merge(self, ids: list[int], features: list[torch.Tensor]) -> torch.Tensor:
        tokens = torch.tensor(ids, device=self._model.device)
        embeds = self._model.get_input_embeddings()(tokens)
        if features:
            embeds[tokens == self._model.config.image_token_id] = torch.cat(features)
        return embeds


@torch.inference_mode()
def _position_embeddings(vision: Any, tile: torch.Tensor) -> torch.Tensor:
    """Those of every tile. transformers finds them in each pass, and waits for the GPU to do so."""
    found: list[torch.Tensor] = []
    table, side = vision.embeddings.position_embedding, tile.shape[-1] // vision.patch_size
    is_seen = table.weight.new_ones(1, side, side, dtype=torch.bool)
    with table.register_forward_hook(lambda module, given, output: found.append(output)):
        vision.embeddings(tile.to(table.weight), is_seen)
    return found[0]
