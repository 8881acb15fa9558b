"""The talker stage: the thinker's embeddings in, one frame of codes a step out."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from stagemesh import Chunk, Param, Request, invalid, unknown_name
from stagemesh_services.kit import CausalModel, Checkpoint, LanguageModel, run_stage
from stagemesh_services.models.qwen3_omni.network import MODEL_TYPE, load_part, rehearses
from stagemesh_services.models.qwen3_omni.reference import REFERENCE
from stagemesh_services.models.qwen3_omni.talker_plugin import TalkerPlugin
from stagemesh_services.models.qwen3_omni.talker_prompt import TalkerPrompts, checked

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
        talker = load_part(checkpoint, "talker")
        self._config = talker.config
        self._prompt = TalkerPrompts(checkpoint, talker)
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
        self._rehearses = rehearses(device, args, self._model)

    def warmup(self) -> None:
        """Kernels load when they are first used, and so does each thread's state."""
        if self._rehearses:
            voice = next(iter(self._config.speaker_id))
            params = {"voice": voice, "max_tokens": 4, "ignore_eos": True}
            run_stage(self, self._prompt.example(), params=params)

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        if (voice := request.params["voice"]).lower() not in self._config.speaker_id:
            raise invalid(unknown_name("voice", voice, self._config.speaker_id), "voice")
        async for first in request.inputs:
            if first.embeds is None and (first.finish_reason or not first.text):
                continue  # The reply is empty.
            prompt = await self._prompt(first, voice.lower())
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
                checked(chunk.embeds, "embeds", None, self._config.thinker_hidden_size)
            if chunk.embeds is not None or chunk.text:  # not reasoning, a call or another choice
                texts.append(chunk.text)
            yield chunk
