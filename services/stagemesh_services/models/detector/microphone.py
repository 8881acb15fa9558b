"""A stream's sound, in chunks of any size and rate, as runs of whole steps for Silero."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import soxr

from stagemesh import Audio, invalid
from stagemesh_services.models.detector.silero import CONTEXT, RATE, STEP, Floats

_LOWEST_RATE, _HIGHEST_RATE = 1_000, 768_000
# A batch takes as long as its longest run, so this bounds what one stream can cost the others.
_MOST_STEPS = 8
_SCALE = np.float32(1 / 32768)


class Microphone:
    def __init__(self) -> None:
        self._rate = 0
        self._resampler: soxr.ResampleStream | None = None
        self._half_sample = b""
        self._held: Floats = np.zeros(CONTEXT, np.float32)

    def runs(self, audio: Audio) -> Iterator[Floats]:
        """The steps that `audio` completes, converted as they are asked for."""
        if not audio.pcm:
            return
        if audio.sample_rate != self._rate or audio.channels != 1 or self._resampler is None:
            self._resampler = self._start(audio)
        pcm = self._half_sample + audio.pcm
        samples = np.frombuffer(pcm, "<i2", len(pcm) // 2)
        self._half_sample = pcm[2 * len(samples) :]
        size = _MOST_STEPS * STEP * self._rate // RATE
        for start in range(0, len(samples), size):
            resampled = self._resampler.resample_chunk(samples[start : start + size] * _SCALE)
            held = np.concatenate([self._held, resampled])
            whole = (len(held) - CONTEXT) // STEP * STEP
            self._held = held[whole:]
            if whole:
                yield held[: CONTEXT + whole]

    def _start(self, audio: Audio) -> soxr.ResampleStream:
        rate = audio.sample_rate
        if audio.channels != 1:
            raise invalid(f"the detector takes mono PCM, not {audio.channels} channels", "audio")
        if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
            allowed = f"from {_LOWEST_RATE} to {_HIGHEST_RATE}"
            raise invalid(f"the audio's sample rate is {rate} Hz; it must be {allowed}", "audio")
        if self._rate:
            raise invalid(f"the sample rate changed from {self._rate} to {rate} Hz", "audio")
        self._rate = rate
        # For their short delays: the better qualities hold back up to 100 ms of a stream.
        return soxr.ResampleStream(rate, RATE, 1, quality="LQ" if rate > RATE else "QQ")
