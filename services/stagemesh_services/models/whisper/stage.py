"""The stage: its parameters, its turns and the chunks that it yields."""

from __future__ import annotations

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, ClassVar

import numpy as np

from stagemesh import Audio, Chunk, Param, Request, Video, invalid, parts_of, unknown_name
from stagemesh_services.kit import Checkpoint, Windows, tokenize
from stagemesh_services.models.whisper import languages
from stagemesh_services.models.whisper.hearing import Hearing, Passage
from stagemesh_services.models.whisper.network import Network
from stagemesh_services.models.whisper.phrases import RATE, Phrase
from stagemesh_services.models.whisper.reading import Job
from stagemesh_services.models.whisper.transcript import segments, timed_words

DEFAULT_MODEL = "openai/whisper-base"
# With their padding sampled, as benchmarks/padding.py shows.
_KEEP_THEIR_WORDS = ("openai/whisper-tiny", "openai/whisper-base", "openai/whisper-small")
GRANULARITIES = ("segment", "word")
# The model reads only a prompt's last 223 tokens, and these characters hold more.
_PROMPT_CHARACTERS = 4096
# So much PCM, if it needs no conversion, is read in about a millisecond.
_QUICK_BYTES = 1 << 20


class Whisper:
    """Yields each turn's transcript, one chunk for each window of up to 30 seconds."""

    openai_tasks = ("transcribe",)
    args: ClassVar[dict[str, Param]] = {
        **Checkpoint.args,
        "max_batch_size": Param(
            int,
            None,
            "The most windows at once. By default, what suits the device.",
            minimum=1,
        ),
        "sample_padding": Param(
            bool,
            None,
            "On a CPU, tries a short window with little of its padding first. By default, only for"
            " the checkpoints that are known to keep their words, and with no `dtype`.",
        ),
    }
    params: ClassVar[dict[str, Param]] = {
        "language": Param(str, None, "The spoken language, such as 'en'. Detected by default."),
        "languages": Param(list, [], "The languages among which to detect."),
        "task": Param(
            str, "transcribe", "`translate` writes English.", choices=("transcribe", "translate")
        ),
        "prompt": Param(str, "", "Text whose spellings and style the transcript follows."),
        "keywords": Param(list, [], "Names and terms to add to the prompt."),
        "temperature": Param(float, 0.0, "0 takes the likeliest token.", minimum=0, maximum=1),
        "seed": Param(int, None, "Makes a `temperature` above 0 repeat."),
        "timestamp_granularities": Param(list, [], "Adds the times of each `segment` or `word`."),
        "logprobs": Param(bool, False, "Adds each token's log probability."),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        auto = None if device == "cpu" else "float16"  # Whisper was trained in it.
        checkpoint = Checkpoint(
            model or DEFAULT_MODEL, device, args, model_type="whisper", auto_dtype=auto
        )
        self._network = Network(checkpoint, args["max_batch_size"])
        if (samples_padding := args["sample_padding"]) is None:
            # Whoever names a dtype cares for the exact numbers.
            samples_padding = checkpoint.name in _KEEP_THEIR_WORDS and args["dtype"] == "auto"
        self._sample = self._network.sample if samples_padding else None

    async def warmup(self) -> None:
        size = RATE // 10
        kept = self._sample(size) if self._sample else None
        job = Job(np.zeros(size, np.float32), [Phrase(0, size)], temperature=1, kept=kept)
        await self._network.read(job)

    def close(self) -> None:
        self._network.close()

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        wishes, turn = await self._wishes(request.params), None
        async for chunk in request.inputs:
            parts = [chunk.video, *(part for each in chunk.messages for part in parts_of(each))]
            if any(isinstance(part, Video) for part in parts):
                raise invalid("this stage takes no video; send the file as audio", "video")
            turn = turn or _Turn(
                Windows(RATE, self._network.window_seconds),
                Hearing(self._network.read, wishes, self._sample),
                request.params,
            )
            if chunk.audio is not None:
                async for samples in _cut(turn.windows, chunk.audio):
                    if (heard := await turn.hear([samples])).text:
                        yield heard
            if chunk.segment_end:
                yield await turn.close()
                turn = None
        if turn:
            yield await turn.close()

    async def _wishes(self, params: dict[str, Any]) -> Job:
        for each in params["timestamp_granularities"]:
            if each not in GRANULARITIES:
                message = unknown_name("granularity", str(each), GRANULARITIES)
                raise invalid(message, "timestamp_granularities")
        known = self._network.vocabulary.languages
        one = languages.code_of(params["language"], known, "language")
        several = [languages.code_of(each, known, "languages") for each in params["languages"]]
        seed = params["seed"]
        if seed is None:
            seed = secrets.randbits(63) if params["temperature"] else 0
        return Job(
            np.zeros(0, np.float32),
            [],
            allowed=(one,) if one else tuple(dict.fromkeys(filter(None, several))),
            task=params["task"],
            prompt=await self._prompt(params["prompt"], params["keywords"]),
            temperature=params["temperature"],
            seed=seed % 2**63,
        )

    async def _prompt(self, prompt: str, keywords: list[Any]) -> tuple[int, ...]:
        if not all(isinstance(each, str) for each in keywords):
            raise invalid("parameter 'keywords' must be a list of strings", "keywords")
        if not (text := f"{prompt.strip()} {', '.join(keywords)}".strip()[-_PROMPT_CHARACTERS:]):
            return ()
        tokenizer = self._network.vocabulary.tokenizer
        return tuple(await asyncio.to_thread(tokenize, tokenizer, " " + text))


async def _cut(windows: Windows, audio: Audio) -> AsyncIterator[np.ndarray]:
    """The windows that `audio` completes."""
    found = windows.feed(audio)
    # Threads would have a burst of requests take turns, so that the first is as late as the last.
    is_quick = (audio.sample_rate, audio.channels) == (RATE, 1) and len(audio.pcm) < _QUICK_BYTES
    if is_quick and not audio.file:
        for samples in found:
            yield samples
    else:
        while (decoded := await asyncio.to_thread(next, found, None)) is not None:
            yield decoded


class _Turn:
    def __init__(self, windows: Windows, hearing: Hearing, params: dict[str, Any]) -> None:
        self.windows, self._hearing, self._params = windows, hearing, params
        self._tokens_by_language: Counter[str] = Counter()

    async def hear(self, windows: list[np.ndarray]) -> Chunk:
        chunk = Chunk()
        for samples in windows:
            for passage in await self._hearing.window(samples):
                self._add(chunk, passage)
        return chunk

    async def close(self) -> Chunk:
        chunk = await self.hear(self.windows.flush())
        chunk.segment_end = True
        if self._params["timestamp_granularities"]:
            codes = [code for code, _ in self._tokens_by_language.most_common(1)]
            chunk.data["language"] = languages.name_of(codes[0]) if codes else ""
            chunk.data["duration"] = self._hearing.samples / RATE
        return chunk

    def _add(self, chunk: Chunk, passage: Passage) -> None:
        reading, data = passage.reading, chunk.data
        is_apart = reading.text[0] == " " or reading.language not in languages.UNSPACED
        chunk.text += " " * (is_apart and bool(self._tokens_by_language)) + reading.text.strip()
        self._tokens_by_language[reading.language] += len(reading.tokens)
        if wanted := self._params["timestamp_granularities"]:
            words = timed_words(passage)
            if "segment" in wanted:
                data.setdefault("segments", []).extend(segments(passage, words))
            if "word" in wanted:
                timed = ({"word": w.text.strip(), "start": w.start, "end": w.end} for w in words)
                data.setdefault("words", []).extend(timed)
        if self._params["logprobs"]:
            data.setdefault("logprobs", []).extend(
                {"token": spelling.decode(errors="replace"), "bytes": spelling, "logprob": logprob}
                for spelling, logprob in zip(reading.spellings, reading.logprobs, strict=False)
            )
