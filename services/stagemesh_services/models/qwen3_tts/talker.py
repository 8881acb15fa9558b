"""The talker stage: text in, one frame of codes a step out."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import numpy as np

from stagemesh import Chunk, Request, invalid
from stagemesh_services.kit import CausalModel, Checkpoint, LanguageModel, MediaCache, run_stage
from stagemesh_services.models.qwen3_tts import settings
from stagemesh_services.models.qwen3_tts.bundle import Bundle
from stagemesh_services.models.qwen3_tts.cloning import Cloner
from stagemesh_services.models.qwen3_tts.network import checkpoint_of, load_talker
from stagemesh_services.models.qwen3_tts.plugin import TalkerPlugin
from stagemesh_services.models.qwen3_tts.prompt import Prompts, Rows, Voice
from stagemesh_services.models.qwen3_tts.reference import REFERENCE
from stagemesh_services.models.qwen3_tts.script import Script, tokens_of

# A few utterances never end. This allows 6 s and about a second a token, three times the usual.
_SPARE_FRAMES, _MOST_FRAMES_A_TOKEN = 75, 12
# A token of text takes a row of the context, and usually three or four more for its frames.
_ROWS_A_TOKEN = 6
_MOST_VOICE_TOKENS = 1024


class Talker:
    tensors = "torch"
    openai_tasks = ("speak",)
    reference = REFERENCE
    args = LanguageModel.torch_args | MediaCache.args
    params = settings.PARAMS

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        checkpoint = checkpoint_of(model, device, args)
        config, sampling = checkpoint.json("config.json"), checkpoint.json("generation_config.json")
        # Were this an assignment to `self.params`, `stagemesh check` would know none of them.
        vars(self)["params"] = settings.params_of(config, sampling)
        self._config, self._tokenizer, self._cloner = config, checkpoint.tokenizer, None
        if config["tts_model_type"] == settings.CLONED:
            exact = args | {"dtype": "float32", "revision": checkpoint.commit}
            self._cloner = Cloner(Checkpoint(model, device, exact), args)
        talker = load_talker(checkpoint)
        rows, network = Rows(talker), CausalModel(talker.model, talker.codec_head)
        self._prompts = Prompts(config, self._tokenizer, rows, device)
        self._no_frames = np.zeros((0, rows.groups), np.int64)
        self._model = LanguageModel(
            checkpoint,
            args,
            lambda: network,
            plugin=TalkerPlugin(network, talker, rows, config, sampling),
            stop_ids=[config["talker_config"]["codec_eos_token_id"]],
        )
        self.watch, self.close = self._model.watch, self._model.close
        self._rehearses = device != "cpu" and not args["plugin"]  # A user's must not see that.

    async def warmup(self) -> None:
        """Kernels load when they are first used, and so does each thread's state."""

        def rehearse(request: Request) -> AsyncIterator[Chunk]:
            return self._turns(request, Voice("auto", [], None, [], self._no_frames))

        if self._cloner:
            await self._cloner.warmup()
        if self._rehearses:
            params = {name: each.default for name, each in self.params.items()} | {"max_tokens": 4}
            await asyncio.to_thread(run_stage, rehearse, "Ready to speak.", params=params)

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        async with aclosing(self._turns(request, await self._voice(request))) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _voice(self, request: Request) -> Voice:
        params, frames = request.params, self._no_frames
        language, speaker = (
            settings.language_of(self._config, params["language"]),
            params.get("voice"),
        )
        instructions, words = [
            await tokens_of(self._tokenizer, text, _MOST_VOICE_TOKENS, name) if text else []
            for name in ("instructions", "ref_text")
            for text in [params.get(name, "").strip()]
        ]
        if self._config["tts_model_type"] == settings.DESIGNED and not instructions:
            raise invalid("this model needs 'instructions' that describe a voice", "instructions")
        if self._cloner:
            if params["ref_audio"] is None:
                why = "this model clones a voice: give 'ref_audio', or name a registered voice"
                raise invalid(why, "ref_audio")
            speaker, recorded = await self._cloner(request, params["ref_audio"])
            frames = recorded if words else frames
        return Voice(language, instructions, speaker, words, frames)

    async def _turns(self, request: Request, voice: Voice) -> AsyncGenerator[Chunk, None]:
        most = self._model.context_length // _ROWS_A_TOKEN
        async for first in request.inputs:
            layout, is_from_client = request.params["layout"], first.source == "input"
            streams = settings.is_streaming(self._config, layout, is_from_client)
            script = Script(self._tokenizer, most, first, request.inputs)
            await script.read(self._prompts.tokens_to_start(voice) if streams else math.inf)
            if not script.ids:
                yield Chunk(text=script.release(math.inf), segment_end=True)
                continue
            async with aclosing(self._speak(request, voice, script, streams)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _speak(
        self, request: Request, voice: Voice, script: Script, streams: bool
    ) -> AsyncGenerator[Chunk, None]:
        if len(voice.frames):
            yield Chunk(data={"context_codes": voice.frames})
        prompt = await self._prompts(voice, script.ids, script.is_whole, streams)
        rest, frames, bundle = None if script.is_whole else script.following(), 0, Bundle()
        async with aclosing(self._model.generate(request, prompt, rest)) as steps:
            async for step in steps:
                frames += "codes" in step.data
                if reason := _end_of(step, frames, voice, script, streams):
                    step.finish_reason, step.segment_end = reason, True
                if chunk := bundle.add(step, may_wait=script.is_whole and not reason):
                    chunk.text = script.release(math.inf if reason == "stop" else frames)
                    yield chunk
                if reason and script.is_whole:  # Otherwise the rest of the turn has to be read.
                    return


def _end_of(step: Chunk, frames: int, voice: Voice, script: Script, streams: bool) -> str:
    """Why the utterance ends with this step, if it does."""
    # The recording's words that its own frames have no room for are read first.
    before = len(voice.words) - len(voice.frames)
    if step.finish_reason == "stop" and streams:
        # An end before the end of the text was read has left some of it unsaid.
        return "stop" if script.is_whole and frames - before >= len(script.ids) else "length"
    most = _SPARE_FRAMES + _MOST_FRAMES_A_TOKEN * len(script.ids) + max(0, before)
    return step.finish_reason or ("length" if frames >= most else "")
