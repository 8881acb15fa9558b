"""The encoder stage: each turn's media and words become one sequence of embeddings."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count, cycle
from typing import Any, ClassVar

import PIL.Image
import torch
from transformers import Idefics3Model, SmolVLMModel

from stagemesh import Chunk, Conversation, Image, Param, Request, Video, invalid, parts_of
from stagemesh_services.kit import Checkpoint, Clip, MediaCache
from stagemesh_services.kit import Encoder as TileEncoder
from stagemesh_services.models.smolvlm.clips import (
    MOST_FRAMES,
    Chosen,
    choose,
    read_sampling,
    with_frames,
)
from stagemesh_services.models.smolvlm.config import is_second, open_checkpoint, open_processor
from stagemesh_services.models.smolvlm.prompt import (
    FRAME,
    Expanded,
    Message,
    check_length,
    expand,
    numbered,
    pieces_of,
    tiled,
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


class _SecondWithoutDecoder(SmolVLMModel):
    _keys_to_ignore_on_load_unexpected = _WithoutDecoder._keys_to_ignore_on_load_unexpected


class Encoder:
    """Makes each turn's embeddings. The language stage has the answers, which only end a turn."""

    message_parts: tuple[str, ...] = ("image",)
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
        "video_frames": Param(
            int,
            None,
            "The most frames taken from a clip. Default: the checkpoint's.",
            minimum=1,
            maximum=MOST_FRAMES,
        ),
    }
    reference = REFERENCE

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        checkpoint = open_checkpoint(model, device, args)
        config, self._processor = checkpoint.config, open_processor(checkpoint)
        self._context = config.text_config.max_position_embeddings
        config.text_config.num_hidden_layers = 0  # of the language model, only the embeddings
        network = _SecondWithoutDecoder if is_second(checkpoint) else _WithoutDecoder
        self._model = checkpoint.load(network, config=config).to(device)
        if is_second(checkpoint):
            self.message_parts += ("video",)
            self._sampling = read_sampling(checkpoint)
            blank = PIL.Image.new("RGB", (8, 8))
            self._frame_ids, _ = tiled(self._processor, blank, do_image_splitting=False)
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
        media = [part for each in messages for part in parts_of(each) if not isinstance(part, str)]
        digests = dict(zip(map(id, media), await self._media.digests(request, media), strict=True))
        clips = await self._clips(request, [each for each in media if isinstance(each, Video)])
        messages = [with_frames(each, clips) for each in messages]
        pieces = await asyncio.to_thread(pieces_of, self._processor, messages, first, self._context)
        images = [piece for piece in pieces if isinstance(piece, Image)]
        frames = {id(each.frame): (each, cycle(each.numbers)) for each in clips}
        ids: list[int] = []
        works: list[Callable[[], Awaitable[torch.Tensor]]] = []
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._decoding)
        numbers = count(1)
        for piece in pieces:
            if isinstance(piece, int):
                ids.append(piece)
            elif id(piece) in frames:
                ids += self._frame_ids
                chosen, left = frames[id(piece)]
                if next(left) == chosen.numbers[0]:
                    key = digests[id(chosen.video)], *chosen.numbers
                    watch = partial(self._watch, chosen)
                    works.append(partial(self._media.get, key, watch, lingers=False))
            else:
                decode = partial(in_thread, expand, self._processor, next(numbers), piece, split)
                digest, picture = digests[id(piece)], _Picture(decode, self._tiles)
                works.append(partial(self._media.get, (digest, split, "rows"), picture.rows))
                # One at a time, so that only one is ever in memory at its full size.
                ids += (await self._media.get((digest, split, "ids"), picture.ids)).tolist()
            check_length(len(ids), self._context, images)
        # Only now, so that a bad prompt is refused before the slow part, and pictures share passes.
        tasks = [asyncio.ensure_future(work()) for work in works]
        try:
            return await asyncio.to_thread(self._merge, ids, await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    async def _clips(self, request: Request, videos: list[Video]) -> list[Chosen]:
        clips: list[Chosen] = []
        for number, video in enumerate(videos, 1):
            with numbered("video", number):
                clip = await asyncio.to_thread(Clip, video)
            numbers = choose(clip, self._sampling, request.params["video_frames"])
            clips.append(Chosen(number, video, clip, numbers, replace(FRAME)))
            frames = sum(len(each.numbers) for each in clips)
            check_length(frames * len(self._frame_ids), self._context, [FRAME])
        return clips

    async def _watch(self, chosen: Chosen) -> torch.Tensor:
        def tile(frame: PIL.Image.Image) -> torch.Tensor:
            options = {"do_image_splitting": False, "size": self._sampling.size}
            return tiled(self._processor, frame, **options)[1][0][None]

        with numbered("video", chosen.number):
            rows = await chosen.clip.encode(chosen.numbers, tile, self._tiles)
        return await asyncio.to_thread(torch.cat, rows)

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
