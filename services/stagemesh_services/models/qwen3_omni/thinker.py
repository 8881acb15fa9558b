"""The thinker stage: text, sounds and pictures in; text out, with embeddings for a talker."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any, ClassVar

import torch

from stagemesh import Audio, Batcher, Chunk, Image, Request, Turn
from stagemesh_services.kit import (
    CausalModel,
    ChatModel,
    Checkpoint,
    LanguageModel,
    MediaCache,
    Prompt,
)
from stagemesh_services.models.qwen3_omni.network import MODEL_TYPE, load_part
from stagemesh_services.models.qwen3_omni.prompt import (
    PICTURES,
    Deepstack,
    Encoder,
    Media,
    check_room,
    length,
    positions,
)
from stagemesh_services.models.qwen3_omni.reference import REFERENCE

_CONTEXT = ("user_text", "user_media", "is_media", "positions", "header", "marks")
Pieces = list[int | Media]


class Thinker:
    tensors = "torch"
    openai_tasks = ("chat",)
    message_parts = ("image", "audio")
    internal = ("embeds", *(f"data.{name}" for name in _CONTEXT))
    reference = REFERENCE
    args: ClassVar = {
        n: p for n, p in LanguageModel.torch_args.items() if not n.startswith("hidden_")
    } | MediaCache.args
    params = ChatModel.params

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        checkpoint = Checkpoint(model, device, args, model_type=MODEL_TYPE)
        self._config = config = checkpoint.config
        self._speaks = config.enable_audio_output
        if not self._speaks and checkpoint.generation_config.temperature is not None:
            # Thinking and Captioner leave this out, but their makers sample with their values.
            checkpoint.generation_config.do_sample = True
        layer = config.talker_config.accept_hidden_layer if self._speaks else None
        args = args | {"hidden_states": self._speaks, "hidden_layer": layer}
        thinker = load_part(checkpoint, "thinker")
        network = CausalModel(thinker.model, thinker.lm_head)
        self._chat = ChatModel(
            checkpoint, args, lambda: network, plugin=Deepstack(), position_axes=3
        )
        self._chat.model.stop_ids |= {config.im_end_token_id}
        self.watch, self.close = self._chat.watch, self._chat.close
        encoder = Encoder(checkpoint, thinker)
        self._encode: Batcher[tuple[Audio | Image, bytes, int], Media] = Batcher(
            lambda items: [encoder.encode(*each) for each in items], 1
        )
        self._media: MediaCache[Media] = MediaCache(args, attrgetter("nbytes"))
        # On the host: reading one row from a GPU would wait for the step that is running there.
        self._embeddings = network.get_input_embeddings().weight.cpu()

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        async for turn in self._chat.turns(request, *self.message_parts):
            pieces: Any = await self._pieces(request, turn)
            has_media = Media in map(type, pieces)
            # Text alone needs no positions, nor a wait for a thread.
            prompt = await asyncio.to_thread(_prompt, pieces) if has_media else Prompt(pieces)
            hidden: list[torch.Tensor] | None = []
            is_heard = self._speaks and request.targets != {"client"}
            answer = self._chat.answer(request, turn, prompt, text_ids=is_heard)
            async with aclosing(answer) as chunks:
                async for chunk in chunks:
                    chunk.data.pop("hidden_start", None)
                    states = chunk.data.pop("hidden_states", None)
                    if hidden is not None and states is not None and prompt.rows is not None:
                        hidden.append(states)
                    for each, token in _spoken(chunk):
                        each.embeds = self._embeddings[[token]]
                        if hidden is not None:
                            each.data |= await asyncio.to_thread(self._context, pieces, hidden)
                            hidden = None
                        if each is not chunk:
                            yield each
                    if chunk.token_ids or chunk.data:
                        yield chunk

    async def _pieces(self, request: Request, turn: Turn) -> Pieces:
        """The conversation's ids and media."""
        thinker, room = self._config.thinker_config, self._chat.model.context_length
        marks = {thinker.audio_token_id: Audio, thinker.image_token_id: Image}
        pieces = await self._chat.pieces(request, turn, marks)
        parts = {at: piece for at, piece in enumerate(pieces) if not isinstance(piece, int)}
        digests = await self._media.digests(request, list(parts.values()))
        for (at, part), digest in zip(parts.items(), digests, strict=True):
            encode = partial(self._encode, (part, digest, room))
            pieces[at] = media = await self._media.get(digest, encode)
            # It may have been encoded for a request with more room.
            check_room("image" if media.grid else "audio", len(media.rows), room)
            room -= len(media.rows)
        return pieces

    def _context(self, pieces: Pieces, hidden: list[torch.Tensor]) -> dict[str, Any]:
        """What a talker needs before the reply: the user's words as embeddings, media as states."""
        config, is_user, at, header = self._config, False, 0, 0
        users: Pieces = []
        media_rows: list[int] = []
        for index, piece in enumerate(pieces):
            if piece == config.im_start_token_id:
                is_user = pieces[index + 1 : index + 2] == [config.user_token_id]
                header = index
            if is_user:
                users.append(piece)
                media_rows += () if isinstance(piece, int) else range(at, at + length(piece))
            at += length(piece)
        # The engine leaves large pieces on the GPU.
        states = torch.cat([each.to(hidden[0].device) for each in hidden] or [self._embeddings[:0]])
        is_media = [isinstance(each, Media) for each in users for _ in range(length(each))]
        marks = [config.tts_pad_token_id, config.tts_bos_token_id, config.tts_eos_token_id]
        return {
            "user_text": self._embeddings[[each for each in users if isinstance(each, int)]],
            "user_media": states[media_rows],
            "is_media": torch.tensor(is_media, dtype=torch.bool),
            "positions": torch.tensor(positions(users), dtype=torch.long).view(-1, 3),
            "header": self._embeddings[pieces[header : header + 3]],
            "marks": self._embeddings[marks],
        }


def _spoken(chunk: Chunk) -> list[tuple[Chunk, int]]:
    """The tokens that the talker may now have, each with the chunk that takes it there.

    Those that were held back, since they might have begun a call, go in chunks of their own.
    """
    if not (ids := chunk.data.pop("text_ids", None)):
        return []
    # As in transformers, the token that ends the reply is not spoken.
    own = [] if chunk.finish_reason else [(chunk, ids[-1])]
    return [(Chunk(), token) for token in ids[:-1]] + own


def _prompt(pieces: Pieces) -> Prompt:
    starts = zip(accumulate(map(length, pieces), initial=0), pieces, strict=False)
    pictures = {at: each for at, each in starts if isinstance(each, Media) and each.deepstack}
    rows = (each if isinstance(each, int) else each.rows for each in pieces)
    media = (each for each in pieces if isinstance(each, Media))
    keys = [b"%b%d" % (each.digest, row) for each in media for row in range(len(each.rows))]
    return Prompt.of(rows, keys=keys, positions=positions(pieces), data={PICTURES: pictures})
