"""The talker stage: the thinker's embeddings in, one frame of codes a step out."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import torch

from stagemesh import Chunk, Param, Request, invalid, unknown_name
from stagemesh_services.kit import CausalModel, Checkpoint, LanguageModel, Prompt
from stagemesh_services.models.qwen3_omni.network import MODEL_TYPE, load_part
from stagemesh_services.models.qwen3_omni.reference import REFERENCE
from stagemesh_services.models.qwen3_omni.talker_plugin import TalkerPlugin

# The talker reads a token a frame, far ahead of what it says, and tells nobody where it is. So
# text leaves at about the pace of speech, which is 4 tokens a second.
_FRAMES_A_TOKEN = 3


class Talker:
    tensors = "torch"
    reference = REFERENCE
    args = LanguageModel.torch_args
    params = LanguageModel.code_params | {
        "voice": Param(str, "ethan", "One of the checkpoint's speakers."),
        "max_tokens": Param(int, 4096, "The most steps, of 80 ms of speech each.", minimum=1),
        "temperature": Param(float, 0.9, "0 is greedy, for every code.", minimum=0, maximum=100),
        "top_p": Param(float, 1.0, "1 keeps every code.", minimum=0, maximum=1),
        "top_k": Param(int, 50, "0 keeps every code.", minimum=0),
        "repetition_penalty": Param(float, 1.05, "1 is none.", minimum=0.01, maximum=100),
        "ignore_eos": Param(bool, False, "Carries on past the end of the speech."),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        checkpoint = Checkpoint(model, device, args, model_type=MODEL_TYPE)
        self._talker = talker = load_part(checkpoint, "talker")
        self._config, self._device, self._dtype = talker.config, device, checkpoint.dtype
        network = CausalModel(talker.model, talker.codec_head)
        self._model = LanguageModel(
            checkpoint,
            args,
            lambda: network,
            plugin=TalkerPlugin(network, talker),
            position_axes=3,
            stop_ids=[self._config.codec_eos_token_id],
        )
        self.watch, self.close = self._model.watch, self._model.close

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        if (voice := request.params["voice"]).lower() not in self._config.speaker_id:
            raise invalid(unknown_name("voice", voice, self._config.speaker_id), "voice")
        async for first in request.inputs:
            if first.embeds is None and (first.finish_reason or not first.text):
                continue  # The reply is empty.
            prompt = await asyncio.to_thread(self._prompt, first, voice.lower())
            texts, sent, steps = [first.text], 0, 0
            reply = self._reply(first, request.inputs, texts)
            async with aclosing(self._model.generate(request, prompt, reply)) as chunks:
                async for chunk in chunks:
                    steps += len(chunk.token_ids)
                    # In the end, all that it has read: speech that ends early has not said more.
                    due = steps if chunk.finish_reason else -(-steps // _FRAMES_A_TOKEN)
                    chunk.text, sent = "".join(texts[sent:due]), min(due, len(texts))
                    yield chunk

    async def _reply(
        self, chunk: Chunk, inputs: AsyncIterator[Chunk], texts: list[str]
    ) -> AsyncIterator[Chunk]:
        """The reply's chunks for the plugin. The first one's embedding is in the prompt."""
        yield replace(chunk, embeds=None)
        async for chunk in inputs:
            if chunk.embeds is not None:
                _checked(chunk.embeds, "embeds", None, self._config.thinker_hidden_size)
            if chunk.embeds is not None or chunk.text:  # not reasoning, a call or another choice
                texts.append(chunk.text)
            yield chunk

    @torch.inference_mode()
    def _prompt(self, first: Chunk, voice: str) -> Prompt:
        """The user's rows, the reply's three header tokens, and six that add control codes."""
        talker, config, data = self._talker, self._config, first.data

        # A projection rounds by how many rows it is given, so rows are keyed by what went into it.
        keys: dict[str, list[bytes]] = {}

        def rows(name: str, count: int) -> torch.Tensor:
            given = first.embeds if name == "embeds" else data.get(name)
            given = _checked(given, name, count, config.thinker_hidden_size).to(self._dtype)
            contents = given.cpu().contiguous().view(torch.uint8).numpy()
            keys[name] = [name.encode() + row.tobytes() for row in contents]
            return given.to(self._device, non_blocking=True)

        is_media = _checked(data.get("is_media"), "is_media", None) != 0
        count, media = len(is_media), int(is_media.sum())
        user = talker.text_projection(rows("user_text", count - media))
        if media:
            order = is_media.long().argsort(stable=True).argsort()
            user = torch.cat([user, talker.hidden_projection(rows("user_media", media))])[order]
        pad, start, _ = rows("marks", 3).split(1)
        opening = talker.text_projection(
            torch.cat([rows("header", 3), pad, pad, pad, pad, start, rows("embeds", 1)])
        )
        codes = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        codes += [config.speaker_id[voice], config.codec_pad_id, config.codec_bos_id]
        embed = talker.model.get_input_embeddings()
        opening[3:] += embed(torch.tensor(codes).to(self._device, non_blocking=True))
        positions = _checked(data.get("positions"), "positions", count, 3).long().tolist()
        sources = iter(keys["user_text"]), iter(keys.get("user_media", ()))
        ordered = [next(sources[each]) for each in is_media.tolist()]
        closing = b"".join([*keys["marks"], *keys["embeds"], voice.encode()])
        ordered += keys["header"] + [b"code%d%b" % (at, closing) for at in range(len(codes))]
        return Prompt.of([user, opening], keys=ordered, positions=positions, data=data)


def _checked(value: Any, name: str, *shape: int | None) -> torch.Tensor:
    """None in `shape` is any size."""
    got = list(value.shape) if isinstance(value, torch.Tensor) else None
    sizes = zip(got or (), shape, strict=False)
    if got is None or len(got) != len(shape) or any(b not in (a, None) for a, b in sizes):
        wanted = ", ".join("n" if size is None else str(size) for size in shape)
        raise invalid(f"the talker takes a thinker's chunks: {name} must be [{wanted}], got {got}")
    return value
