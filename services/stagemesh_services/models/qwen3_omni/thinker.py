"""The thinker stage: text, sounds and pictures in; text to the client, embeddings to the talker."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from stagemesh import Audio, Chunk, Image, Request
from stagemesh.chunk import CLIENT
from stagemesh.errors import invalid
from stagemesh.pipeline.spec import CodeSpec
from stagemesh_services.models.chat import Chat
from stagemesh_services.models.qwen3_omni.network import load_config, load_thinker, on_torch
from stagemesh_services.models.qwen3_omni.one_turn import one_turn
from stagemesh_services.models.qwen3_omni.prompt import (
    Encoder,
    Message,
    Prompt,
    Prompter,
    recordings,
)
from stagemesh_services.models.qwen3_omni.reference import REFERENCE

_PLUGIN = CodeSpec("stagemesh_services.models.qwen3_omni.thinker_plugin:ThinkerPlugin")
_MAX_MEDIA_BYTES = 256 << 20


@dataclass
class _Turn:
    messages: list[Message] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    media: list[Audio | Image] = field(default_factory=list)
    characters: int = 0
    media_bytes: int = 0
    is_last: bool = False


class Thinker(Chat):
    reference = REFERENCE

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        self._config = config = load_config(model)
        layer = config.talker_config.accept_hidden_layer
        own: dict[str, Any] = {"plugin": _PLUGIN}
        if config.enable_audio_output:
            own |= {"hidden_states": True, "hidden_layer": layer}
        if taken := sorted({"plugin", "hidden_states", "hidden_layer"} & args.keys()):
            raise invalid(f"the thinker sets its own {taken[0]}")
        super().__init__(model, device, on_torch(args) | own)
        assert model
        self._eos_ids |= {config.im_end_token_id}
        self._encoder = Encoder(model, self._network.whole, device)
        self._encoding = ThreadPoolExecutor(1, thread_name_prefix="encoder")
        self._prompter = Prompter(model, self._tokenizer, config)
        # On the host: reading one row from a GPU would wait for the step that is running there.
        self._embeddings = self._network.get_input_embeddings().weight.cpu()

    def torch_model(self, checkpoint: str, dtype: torch.dtype) -> Any:
        self._network = load_thinker(checkpoint, dtype)
        return self._network

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        history: list[Message] = []
        answers: dict[int, Message] = {}
        turn = _Turn()
        while not turn.is_last:
            with request.interruptible():
                turn, number = await self._read(request.inputs)
                for earlier in answers.keys() & request.heard.keys():
                    answers[earlier]["content"] = request.heard[earlier]
                if not await self._add(history, turn):
                    continue
                prompt = await asyncio.to_thread(self._prompt, history, request.params["system"])
                answer: Message = {"role": "assistant", "content": "", "media": []}
                answers[number] = answer
                history.append(answer)
                async with aclosing(self._reply(request, prompt)) as chunks:
                    async for chunk in chunks:
                        answer["content"] += chunk.text if chunk.embeds is None else ""
                        yield chunk

    async def _read(self, inputs: AsyncIterator[Chunk]) -> tuple[_Turn, int]:
        """Refuses a turn that is far too long at once, without collecting it."""
        turn, context = _Turn(), self._engine.context_length
        number = 0
        async for chunk in inputs:
            if chunk.embeds is not None or (chunk.token_ids and not chunk.text):
                raise invalid(
                    "the thinker takes text, messages, audio and images; not ids or embeds"
                )
            number = chunk.turn
            turn.messages += [each | {"media": []} for each in chunk.messages]
            turn.texts += [chunk.text] if chunk.text else []
            turn.media += [each for each in (chunk.image, chunk.audio) if each]
            turn.characters += len(chunk.text) + sum(len(m["content"]) + 1 for m in chunk.messages)
            turn.media_bytes += len(chunk.image.data) + 1024 if chunk.image else 0
            turn.media_bytes += len(chunk.audio.file or chunk.audio.pcm) + 256 if chunk.audio else 0
            if turn.characters > context * self._longest_token:
                size = f"{turn.characters} characters"
                raise invalid(f"the prompt has {size}, but the context holds {context} tokens")
            if turn.media_bytes > _MAX_MEDIA_BYTES:
                raise invalid(f"a turn takes at most {_MAX_MEDIA_BYTES >> 20} MiB of media")
            if chunk.segment_end:
                return turn, number
        turn.is_last = True
        return turn, number

    async def _add(self, history: list[Message], turn: _Turn) -> bool:
        """Returns whether there is something to answer."""
        if turn.messages:
            history[:] = turn.messages
        asks = bool(turn.messages) and history[-1]["role"] in ("user", "tool")
        used = sum(len(each.rows) for message in history for each in message["media"])
        media, loop = [], asyncio.get_running_loop()
        for given in recordings(turn.media):
            room = self._engine.context_length - used
            media.append(
                await loop.run_in_executor(self._encoding, self._encoder.encode, given, room)
            )
            used += len(media[-1].rows)
        if turn.texts or (media and not (asks and history[-1]["role"] == "user")):
            history.append({"role": "user", "content": "".join(turn.texts), "media": media})
        elif media:
            history[-1]["media"] = media
        return asks or bool(turn.texts or media)

    def _prompt(self, messages: list[Message], system: str | None) -> Prompt:
        if system and not any(message["role"] == "system" for message in messages):
            messages = [{"role": "system", "content": system, "media": []}, *messages]
        return self._prompter.prompt(messages)

    async def _reply(self, request: Request, prompt: Prompt) -> AsyncGenerator[Chunk, None]:
        async def inputs() -> AsyncIterator[Chunk]:
            yield Chunk(token_ids=prompt.ids, data={"prompt": prompt}, segment_end=True)

        hidden: list[torch.Tensor] | None = []
        chunks: Any = super().__call__(one_turn(request, inputs()))
        async with aclosing(chunks):
            async for chunk in chunks:
                chunk.data.pop("hidden_start", None)
                states = chunk.data.pop("hidden_states", None)
                if hidden is not None and states is not None and prompt.media:
                    hidden.append(states)
                if not chunk.token_ids:
                    continue
                # As in transformers, the token that ends the reply is not spoken.
                stages = [] if chunk.finish_reason else sorted(request.targets - {CLIENT})
                if not stages:
                    yield chunk
                    continue
                data = {}
                if hidden is not None:
                    data, hidden = await asyncio.to_thread(self._context, prompt, hidden), None
                embeds = self._embeddings[chunk.token_ids]
                yield replace(chunk, embeds=embeds, data=data, to=stages)
                yield replace(chunk, to=[CLIENT])

    def _context(self, prompt: Prompt, hidden: list[torch.Tensor]) -> dict[str, Any]:
        """What a talker needs before the reply: the user's words as embeddings, media as states."""
        config, ids, rows = self._config, prompt.ids, self._prompter.user_rows(prompt.ids)
        media = {at + i for at, each in prompt.media.items() for i in range(len(each.rows))}
        marks = [config.tts_pad_token_id, config.tts_bos_token_id, config.tts_eos_token_id]
        # The engine leaves large pieces on the GPU.
        pieces = [each.to(hidden[0].device) for each in hidden]
        states = torch.cat(pieces) if pieces else self._embeddings[:0]
        return {
            "user_text": self._embeddings[[ids[at] for at in rows if at not in media]],
            "user_media": states[[at for at in rows if at in media]],
            "is_media": torch.tensor([at in media for at in rows], dtype=torch.bool),
            "positions": torch.tensor(prompt.positions(rows), dtype=torch.long).view(-1, 3),
            "header": self._embeddings[ids[-3:]],
            "marks": self._embeddings[marks],
        }
