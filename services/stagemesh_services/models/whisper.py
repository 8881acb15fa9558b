"""Speech to text with a Whisper checkpoint."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration

from stagemesh import Batcher, Chunk, Param, Request, invalid, unknown_name
from stagemesh_services.kit import Checkpoint, Windows, prepack_linears, quietest_point

DEFAULT_MODEL = "openai/whisper-base"
# A window is not speech if the model says so and also doubts the words that it wrote.
NO_SPEECH_PROBABILITY = 0.6
DOUBTFUL_LOGPROB = -0.5
# Above fast speech in the scripts that take the most tokens.
MAX_TOKENS_PER_SECOND = 40
MIN_SPLIT_SECONDS = 8
_FRAME_SECONDS = 0.03


@dataclass
class _Window:
    samples: np.ndarray
    language: int | None
    abandoned: bool = False


@dataclass
class _Heard:
    language: int | None
    no_speech: float
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    complete: bool = False

    @property
    def is_speech(self) -> bool:
        doubtful = self.logprob / (len(self.tokens) + 1) < DOUBTFUL_LOGPROB
        return not (self.no_speech > NO_SPEECH_PROBABILITY and doubtful)


@dataclass
class _Turn:
    windows: Windows
    language: int | None
    has_text: bool = False


class Whisper:
    """Yields each turn's transcript, one chunk for each window of up to 30 seconds."""

    openai_tasks = ("transcribe",)
    args: ClassVar[dict[str, Param]] = {
        **Checkpoint.args,
        "max_batch_size": Param(int, 8, "The most windows transcribed at once.", minimum=1),
    }
    params: ClassVar[dict[str, Param]] = {
        "language": Param(str, None, "The spoken language, such as 'en'. Detected by default."),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        auto = None if device == "cpu" else "float16"  # Whisper was trained in it.
        checkpoint = Checkpoint(
            model or DEFAULT_MODEL, device, args, model_type="whisper", auto_dtype=auto
        )
        processor = checkpoint.processor
        self._features, self._tokenizer = processor.feature_extractor, processor.tokenizer
        self._rate = self._features.sampling_rate
        self._config = config = checkpoint.generation_config
        self._model = checkpoint.load(WhisperForConditionalGeneration).to(device)
        if device == "cpu":
            _use_eager_attention(self._model.model.decoder)
            prepack_linears(self._model, checkpoint.dtype)
        # An English-only checkpoint was trained without language tokens, even if it lists them.
        multilingual = getattr(config, "is_multilingual", True)
        tokens = (multilingual and getattr(config, "lang_to_id", None)) or {}
        self._languages = {token.strip("<|>"): index for token, index in tokens.items()}
        self._end = self._tokenizer.eos_token_id
        self._no_timestamps = self._tokenizer.convert_tokens_to_ids("<|notimestamps|>")
        self._suppressed = torch.zeros(self._model.config.vocab_size, dtype=torch.bool).to(device)
        self._suppressed[config.suppress_tokens or []] = True
        self._suppressed[self._end + 1 :] = True
        self._batcher = Batcher(self._transcribe, args["max_batch_size"])

    async def warmup(self) -> None:
        await self._batcher(_Window(np.zeros(self._rate // 10, np.float32), None))

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        language = self._language_token(request.params["language"])
        turn = None
        async for chunk in request.inputs:
            turn = turn or _Turn(Windows(self._rate, self._features.chunk_length), language)
            if chunk.audio is not None:
                windows = turn.windows.feed(chunk.audio)
                while (samples := await asyncio.to_thread(next, windows, None)) is not None:
                    if text := await self._text(turn, samples):
                        yield Chunk(text=text)
            if chunk.segment_end:
                yield await self._close(turn)
                turn = None
        if turn:
            yield await self._close(turn)

    def _language_token(self, language: str | None) -> int | None:
        if not language:
            return None
        code = language.lower().replace("_", "-").partition("-")[0]
        if code not in (known := self._languages or ["en"]):
            raise invalid(unknown_name("language", language, sorted(known)))
        return self._languages.get(code)

    async def _close(self, turn: _Turn) -> Chunk:
        windows = await asyncio.to_thread(turn.windows.flush)
        texts = [await self._text(turn, samples) for samples in windows]
        return Chunk(text="".join(texts), segment_end=True)

    async def _text(self, turn: _Turn, samples: np.ndarray) -> str:
        if not may_hold_speech(samples, self._rate):
            return ""
        window = _Window(samples, turn.language)
        try:
            heard = await self._batcher(window)
        finally:
            window.abandoned = True
        if not heard.is_speech:
            return ""
        # A turn keeps its first language: a short last window is too little to detect one from.
        turn.language = heard.language
        if not heard.complete and len(samples) > MIN_SPLIT_SECONDS * self._rate:
            # More words than the decoder holds, or it is repeating itself. Halves cure both.
            cut = quietest_point(samples, self._rate, len(samples) // 3, len(samples) * 2 // 3)
            return await self._text(turn, samples[:cut]) + await self._text(turn, samples[cut:])
        text = self._tokenizer.decode(heard.tokens, clean_up_tokenization_spaces=False)
        text = text.rstrip() if turn.has_text else text.strip()
        turn.has_text |= bool(text)
        return text

    @torch.inference_mode()
    def _transcribe(self, windows: list[_Window]) -> list[_Heard]:
        # Float files may exceed full scale.
        clips = [each.samples / max(1.0, np.abs(each.samples).max()) for each in windows]
        mel = self._features(clips, sampling_rate=self._rate, return_tensors="pt").input_features
        encoded = self._model.model.encoder(mel.to(self._model.device, self._model.dtype))[0]
        decoder = _Decoder(self._model, encoded)

        # The step after the start token tells both the language and whether anyone speaks.
        logits = decoder.step([[self._config.decoder_start_token_id]] * len(windows))
        no_speech = logits.softmax(-1)[:, self._no_timestamps - 1].tolist()
        results = [_Heard(w.language, p) for w, p in zip(windows, no_speech, strict=True)]
        prompts = [self._prompt(heard, row) for heard, row in zip(results, logits, strict=True)]
        logits = decoder.step(prompts)
        logits[:, self._config.begin_suppress_tokens or []] = -torch.inf

        room = self._model.config.max_target_positions - 1 - len(prompts[0])
        running = list(zip(windows, results, strict=True))
        while True:
            best = logits.masked_fill_(self._suppressed, -torch.inf).log_softmax(-1).max(-1)
            tokens, logprobs, rows = best.indices.tolist(), best.values.tolist(), []
            for row, (window, heard) in enumerate(running):
                heard.logprob += logprobs[row]
                heard.complete = tokens[row] == self._end
                if not (heard.complete or window.abandoned):
                    heard.tokens.append(tokens[row])
                    plausible = 8 + MAX_TOKENS_PER_SECOND * len(window.samples) / self._rate
                    if len(heard.tokens) < min(room, plausible):
                        rows.append(row)
            if not rows:
                return results
            if len(rows) < len(running):
                running = [running[row] for row in rows]
                decoder.keep(rows)
            logits = decoder.step([[tokens[row]] for row in rows])

    def _prompt(self, heard: _Heard, logits: torch.Tensor) -> list[int]:
        if not self._languages:
            return [self._no_timestamps]
        if heard.language is None:
            tokens = list(self._languages.values())
            heard.language = tokens[int(logits[tokens].argmax())]
        return [heard.language, self._config.task_to_id["transcribe"], self._no_timestamps]


class _Decoder:
    """The decoder and its cache, over one batch of encoded windows."""

    def __init__(self, model: Any, encoded: torch.Tensor) -> None:
        self._model = model
        self._encoded = encoded
        self._cache: Any = None

    def step(self, tokens: list[list[int]]) -> torch.Tensor:
        output = self._model.model.decoder(
            input_ids=torch.tensor(tokens, device=self._encoded.device),
            encoder_hidden_states=self._encoded,
            past_key_values=self._cache,
            use_cache=True,
        )
        self._cache = output.past_key_values
        return self._model.proj_out(output.last_hidden_state[:, -1]).float()

    def keep(self, rows: list[int]) -> None:
        indices = torch.tensor(rows, device=self._encoded.device)
        self._encoded = self._encoded[indices]
        self._cache.batch_select_indices(indices)


def may_hold_speech(samples: np.ndarray, rate: int) -> bool:
    """False for silence, hiss and hum, whose level is steady, and for less than a syllable."""
    size = int(rate * _FRAME_SECONDS)
    levels = samples[: len(samples) // size * size].reshape(-1, size).std(axis=1)
    return len(levels) > 2 and bool(levels.max() > max(1e-4, 1.5 * levels.min()))


def _use_eager_attention(decoder: Any) -> None:
    # For one bfloat16 query on a CPU, the fused kernel takes seven times as long as two matmuls.
    config = copy.deepcopy(decoder.config)
    config._attn_implementation = "eager"
    for module in decoder.modules():
        if hasattr(module, "config"):
            module.config = config
