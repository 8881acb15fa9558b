"""Hears one window: once if the reading holds up, and otherwise in parts or at other heats."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np

from stagemesh_services.models.whisper import judgement
from stagemesh_services.models.whisper.judgement import Part
from stagemesh_services.models.whisper.padding import Sample
from stagemesh_services.models.whisper.phrases import RATE, Phrase, find_phrases
from stagemesh_services.models.whisper.reading import Job, Reading

FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# Of a longer silence before or after the phrases, the model gets only this much.
_MARGIN = RATE


@dataclass(frozen=True)
class Passage:
    """Some sound and its words. `start` counts samples from the start of the turn."""

    start: int
    samples: np.ndarray
    reading: Reading


class Hearing:
    """One turn. `wishes` is a job without sound, that has what the caller asked for.

    `sample` gives the positions with which to try so many samples first, before the whole window.
    """

    def __init__(
        self,
        read: Callable[[Job], Awaitable[Reading]],
        wishes: Job,
        sample: Callable[[int], Sample | None] | None = None,
    ) -> None:
        self._read, self._wishes, self._sample = read, wishes, sample
        self._language: str | None = None
        self.samples = 0

    async def window(self, samples: np.ndarray) -> list[Passage]:
        start, self.samples = self.samples, self.samples + len(samples)
        if not (phrases := find_phrases(samples)):
            return []
        job = replace(self._wishes, samples=samples, phrases=phrases, last=self._language)
        passages = await self._quickly(start, job) or await self._part(start, job, 0, len(samples))
        if passages:
            self._language = passages[-1].reading.language
        return passages

    async def _quickly(self, start: int, job: Job) -> list[Passage]:
        """With little of the padding. Nothing, unless that leaves no doubt."""
        first, job = _trimmed(job, 0, len(job.samples))
        is_plain = not job.prompt and not job.temperature and job.task == "transcribe"
        if not (is_plain and self._sample and (kept := self._sample(len(job.samples)))):
            return []
        reading = await self._read(replace(job, kept=kept))
        is_sure = judgement.is_beyond_doubt(job, reading)
        return [Passage(start + first, job.samples, reading)] if is_sure else []

    async def _part(self, start: int, job: Job, first: int, last: int) -> list[Passage]:
        """Hears the job's phrases, which lie between its samples `first` and `last`."""
        first, job = _trimmed(job, first, last)
        start += first
        reading = await self._read(job)
        if job.prompt and judgement.prompt_may_harm(job, reading):
            plain = await self._read(replace(job, prompt=(), earlier=reading))
            reading = plain if judgement.prompt_harmed(job, reading, plain) else reading
        parts = judgement.parts(job, reading)
        if len(parts) > 1 and (passages := await self._apart(start, job, parts)) is not None:
            return passages
        if judgement.is_invented(job, reading):
            return []
        best = await self._fall_back(job, reading) if judgement.failed(job, reading) else reading
        return [Passage(start, job.samples, best)] if best else []

    async def _apart(self, start: int, job: Job, parts: list[Part]) -> list[Passage] | None:
        """None if the reading was right after all: what it passed over has no words."""
        pauses = ((a.phrases[-1].stop + b.phrases[0].start) // 2 for a, b in pairwise(parts))
        spans = list(pairwise([0, *pauses, len(job.samples)]))

        async def hear(missed: bool) -> list[Passage]:
            again = replace(job, passed_over=job.passed_over or missed)
            hearings = [
                self._part(start, replace(again, phrases=part.phrases), *span)
                for part, span in zip(parts, spans, strict=True)
                if (part.verdict == "missed") is missed
            ]
            return list(chain.from_iterable(await asyncio.gather(*hearings)))

        found = await hear(missed=True)
        if not found and all(part.verdict != "doubtful" for part in parts):
            return None
        return sorted(found + await hear(missed=False), key=lambda passage: passage.start)

    async def _fall_back(self, job: Job, first: Reading) -> Reading | None:
        """The likeliest reading that does not fail. All the temperatures share one batch."""
        heats = [0.0] * bool(job.temperature) + list(FALLBACK_TEMPERATURES)
        job = replace(job, prompt=(), earlier=first)
        others = await asyncio.gather(*(self._read(replace(job, temperature=t)) for t in heats))
        sound = [each for each in others if not judgement.failed(job, each)]
        if sound or not judgement.loops(job, first):
            return max(sound, key=lambda each: each.logprob, default=first)
        return _before_the_loop(first) if any(map(judgement.is_a_language, first.guesses)) else None


def _trimmed(job: Job, first: int, last: int) -> tuple[int, Job]:
    """Where its phrases' margin starts, and the job for the sound from there on."""
    first = max(first, job.phrases[0].start - _MARGIN)
    last = min(last, job.phrases[-1].stop + _MARGIN)
    phrases = [Phrase(each.start - first, each.stop - first) for each in job.phrases]
    return first, replace(job, samples=job.samples[first:last], phrases=phrases)


def _before_the_loop(reading: Reading) -> Reading:
    """Up to where three tokens in a row come for the second time."""
    triples = list(zip(reading.tokens, reading.tokens[1:], reading.tokens[2:], strict=False))
    size = next(
        (at for at, each in enumerate(triples) if each in triples[:at]), len(reading.tokens)
    )
    return replace(
        reading,
        tokens=reading.tokens[:size],
        spellings=reading.spellings[:size],
        logprobs=reading.logprobs[: size + 1],
        timings=reading.timings[: size + 1],
    )
