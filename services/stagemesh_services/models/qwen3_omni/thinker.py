"""The thinker stage: text and media in; text out, with embeddings for a talker."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from stagemesh import Audio, Chunk, Image, Request, Turn, Video
from stagemesh_services.kit import (
    CausalModel,
    ChatModel,
    Checkpoint,
    LanguageModel,
    MediaCache,
    run_stage,
)
from stagemesh_services.models.qwen3_omni.network import (
    MODEL_TYPE,
    load_encoders,
    load_part,
    rehearses,
)
from stagemesh_services.models.qwen3_omni.prompt import (
    FEW_ROWS,
    Deepstack,
    Media,
    Pieces,
    length,
    placed,
    prompt_of,
    talker_positions,
)
from stagemesh_services.models.qwen3_omni.reference import REFERENCE
from stagemesh_services.models.qwen3_omni.senses import Senses
from stagemesh_services.models.qwen3_omni.watching import PARAMS as VIDEO_PARAMS

_CONTEXT = ("user_text", "user_media", "is_media", "positions", "header", "marks")
# The talker reads one token for each frame.
_FRAME_SECONDS = 0.08
_AROUND_SOUND = ["<|audio_start|>", "<|audio_end|>"]
T = TypeVar("T")


class Thinker:
    tensors = "torch"
    openai_tasks = ("chat",)
    message_parts = ("image", "audio", "video")
    internal = ("embeds", *(f"data.{name}" for name in _CONTEXT))
    reference = REFERENCE
    args: ClassVar = {
        **{n: p for n, p in LanguageModel.args.items() if not n.startswith("hidden_")},
        # vLLM only when it is asked for: there it has neither graphs nor a prefix cache.
        "engine": replace(LanguageModel.args["engine"], default="torch"),
        **MediaCache.args,
    }
    params = ChatModel.params | VIDEO_PARAMS

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        checkpoint = Checkpoint(model, device, args, model_type=MODEL_TYPE)
        self._config = config = checkpoint.config
        self._speaks = config.enable_audio_output
        if not self._speaks and checkpoint.generation_config.temperature is not None:
            # Thinking and Captioner leave this out, but their makers sample with their values.
            checkpoint.generation_config.do_sample = True
        layer = config.talker_config.accept_hidden_layer if self._speaks else None
        args = args | {"hidden_states": self._speaks, "hidden_layer": layer}
        options: dict[str, Any] = {"position_axes": 3}
        if args["engine"] == "vllm":
            thinker, embeddings = load_encoders(checkpoint, args["load_format"] == "dummy")
            torch.cuda.empty_cache()  # of the weights' copies
            options["vllm_model"] = f"{__package__}.vllm_model:Qwen3OmniThinkerText"
        else:
            thinker = load_part(checkpoint, "thinker")
            # transformers' own picks rows by a mask, which waits for the GPU.
            thinker.model._deepstack_process = lambda hidden, mask, added: hidden + added
            embeddings = thinker.model.get_input_embeddings().weight
            options["load"] = partial(CausalModel, thinker.model, thinker.lm_head)
        # Before the engine, which sizes its cache by the memory that their graphs leave.
        self._senses = Senses(checkpoint, thinker, args)
        plugin = Deepstack(embeddings, len(thinker.visual.deepstack_visual_indexes))
        args = {name: value for name, value in args.items() if name not in MediaCache.args}
        self._chat = ChatModel(checkpoint, args, plugin=plugin, **options)
        self._chat.model.stop_ids |= {config.im_end_token_id}
        self.watch, self.close = self._chat.watch, self._chat.close
        self._rehearses = rehearses(device, args, self._chat.model)
        # On the host: reading one row from a GPU would wait for the step that is running there.
        self._embeddings = embeddings.cpu()
        self._around_sound = checkpoint.tokenizer.convert_tokens_to_ids(_AROUND_SOUND)
        marks = [config.tts_pad_token_id, config.tts_bos_token_id, config.tts_eos_token_id]
        self._marks = self._embeddings[marks if self._speaks else []]

    async def warmup(self) -> None:
        """Libraries and kernels load when they are first used, and so does each thread's state."""
        question = [{"role": "user", "content": [*await self._senses.warmup(), "Hi"]}]
        if self._rehearses:
            how: dict[str, Any] = {"params": {"max_tokens": 3}, "targets": ["talker", "client"]}
            await asyncio.to_thread(run_stage, self, Chunk(messages=question), **how)

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        async for turn in self._chat.turns(request, *self.message_parts):
            pieces = await self._pieces(request, turn)
            is_short = length(pieces) < FEW_ROWS
            prompt = await _run(partial(prompt_of, pieces), is_short)
            hidden: list[torch.Tensor] | None = []
            is_heard = self._speaks and request.targets != {"client"}
            answer = self._chat.answer(
                request, turn, prompt, text_ids=is_heard, token_seconds=_FRAME_SECONDS
            )
            async with aclosing(answer) as chunks:
                async for chunk in chunks:
                    chunk.data.pop("hidden_start", None)
                    states = chunk.data.pop("hidden_states", None)
                    if hidden is not None and states is not None and prompt.rows is not None:
                        hidden.append(states)
                    for each, token in _spoken(chunk):
                        each.embeds = self._embeddings[token : token + 1]
                        if hidden is not None:
                            is_quick = is_short and all(part.is_cpu for part in hidden)
                            context = partial(self._context, pieces, hidden)
                            each.data |= await _run(context, is_quick)
                            hidden = None
                        if each is not chunk:
                            yield each
                    if chunk.token_ids or chunk.data:
                        yield chunk

    async def _pieces(self, request: Request, turn: Turn) -> Pieces:
        """The conversation's ids and media."""
        thinker = self._config.thinker_config
        marks: dict[int, type] = {thinker.audio_token_id: Audio, thinker.image_token_id: Image}
        marks[thinker.video_token_id] = Video
        pieces = await self._chat.pieces(request, turn, marks)
        parts = {at: piece for at, piece in enumerate(pieces) if not isinstance(piece, int)}
        media = await self._senses(request, list(parts.values()), self._chat.model.context_length)
        start, end = self._around_sound
        for at, each in reversed(list(zip(parts, media, strict=True))):
            pieces[at : at + 1] = [each] if each.is_heard is None else [start, each, end]
        return pieces

    def _context(self, pieces: Pieces, hidden: list[torch.Tensor]) -> dict[str, Any]:
        """What a talker needs before the reply: the user's words as embeddings, media as states."""
        start_id, user_id = self._config.im_start_token_id, self._config.user_token_id
        is_user, at, header = False, 0, 0
        users: Pieces = []
        spans: list[slice] = []
        for index, piece in enumerate(pieces):
            if isinstance(piece, Media):
                spans += [slice(at, at + len(piece.rows))] * is_user
                at += len(piece.rows)
            else:
                at += 1
                if piece == start_id:
                    is_user, header = pieces[index + 1 : index + 2] == [user_id], index
            if is_user:
                users.append(piece)
        is_media = np.zeros(length(users), bool)
        for start, media in placed(users):
            is_media[start : start + len(media.rows)] = True
        return {
            "user_text": self._embedded(users),
            "user_media": _gathered(hidden, spans) if spans else self._embeddings[:0],
            "is_media": torch.from_numpy(is_media),
            "positions": torch.from_numpy(talker_positions(users)),
            "header": self._embedded(pieces[header : header + 3]),
            "marks": self._marks,
        }

    def _embedded(self, pieces: Pieces) -> torch.Tensor:
        ids = np.array([each for each in pieces if isinstance(each, int)], np.int64)
        return self._embeddings.index_select(0, torch.from_numpy(ids))


async def _run(work: Callable[[], T], is_quick: bool) -> T:
    return work() if is_quick else await asyncio.to_thread(work)


def _gathered(hidden: list[torch.Tensor], spans: list[slice]) -> torch.Tensor:
    """The rows in `spans` of all the parts as one. The engine may leave large parts on the GPU."""
    states = torch.cat([each.to(hidden[0].device) for each in hidden]) if hidden[1:] else hidden[0]
    return torch.cat([states[each] for each in spans])


def _spoken(chunk: Chunk) -> list[tuple[Chunk, int]]:
    """The tokens that the talker may now have, each with the chunk that takes it there.

    Those that were held back, since they might have begun a call, go in chunks of their own.
    """
    if not (ids := chunk.data.pop("text_ids", None)):
        return []
    # As in transformers, the token that ends the reply is not spoken.
    own = [] if chunk.finish_reason else [(chunk, ids[-1])]
    return [(Chunk(), token) for token in ids[:-1]] + own
