"""What callers ask. No two questions are alike, so that no cache answers for the model."""

from __future__ import annotations

import random
import wave
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagemesh.chunk import Chunk
from stagemesh.media import Audio
from stagemesh_coordinator.cli.bench.pictures import Vary

_FRAME_SECONDS = 0.02
# Well short of the silence at which a detector ends a turn.
_LONGEST_PAUSE_FRAMES = 8
_NOISE_SAMPLES = 1 << 20


class Speech:
    """A recording without its long silences, from which any length can be cut."""

    def __init__(self, path: str | PathLike[str]) -> None:
        try:
            with open(path, "rb") as file, wave.open(file) as reader:
                if reader.getsampwidth() != 2:
                    raise wave.Error(f"it has {8 * reader.getsampwidth()} bits")
                self.rate, channels = reader.getframerate(), reader.getnchannels()
                pcm = reader.readframes(reader.getnframes())
        except (wave.Error, EOFError) as error:
            why = str(error) or "it ends early"
            raise ValueError(f"questions are cut from a 16-bit PCM WAV file, but {why}") from None
        size = max(1, round(self.rate * _FRAME_SECONDS))
        count = len(pcm) // (2 * channels * size)
        samples = np.frombuffer(pcm, "<i2", count * size * channels)
        frames = samples.reshape(count, size, channels).mean(axis=2)
        loudness = frames.std(axis=1)
        if not loudness.any():
            raise ValueError("the recording is silent")
        is_loud = loudness > np.percentile(loudness[loudness > 0], 95) / 10
        is_kept = np.convolve(is_loud, np.ones(_LONGEST_PAUSE_FRAMES + 1))[:count] > 0
        # With room for the noise.
        self._samples = frames[is_kept].ravel().clip(-32_000, 32_000).astype("<i2")
        self._ends = (np.flatnonzero(is_loud[is_kept]) + 1) * size
        self._noise = np.random.default_rng().integers(-2, 3, _NOISE_SAMPLES, dtype=np.int16)

    def cut(self, seconds: float, chance: random.Random) -> Audio:
        """It ends in speech, so that a wait can be timed from its end."""
        count, end = max(1, round(seconds * self.rate)), int(chance.choice(self._ends))
        samples = _around(self._samples, end - count, count)
        samples += _around(self._noise, chance.randrange(_NOISE_SAMPLES), count)
        return Audio(pcm=samples.tobytes(), sample_rate=self.rate)


def _around(ring: NDArray[np.int16], start: int, count: int) -> NDArray[np.int16]:
    """Copies no more than it gives, since other callers are being timed meanwhile."""
    first = ring[start % len(ring) :][:count]
    turns, rest = divmod(count - len(first), len(ring))
    return np.concatenate([first, *[ring] * turns, ring[:rest]])


@dataclass(frozen=True)
class Question:
    inputs: list[Chunk]
    params: dict[str, dict[str, Any]]
    # What `params` ask for, if the lengths are set.
    answer_seconds: float


@dataclass(frozen=True)
class Questions:
    """`lengths` has, by stage and parameter, how much of it makes a second of an answer."""

    speech: Speech | None = None
    text: str | None = None
    pictures: Sequence[Vary] = ()
    picture_share: float = 0.1
    params: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    lengths: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    question_seconds: tuple[float, float] = (1, 15)
    answer_seconds: tuple[float, float] = (4, 20)
    # Not seeded: a mesh that has served one run must not know the questions of the next.
    _unique: random.Random = field(default_factory=random.Random)

    def make(self, chance: random.Random, answer_seconds: float | None = None) -> Question:
        """`chance` decides the lengths, and who has a picture."""
        inputs = []
        if self.pictures and chance.random() < self.picture_share:
            inputs.append(Chunk(image=chance.choice(self.pictures)(self._unique)))
        if self.speech:
            seconds = chance.uniform(*self.question_seconds)
            inputs.append(Chunk(audio=self.speech.cut(seconds, self._unique)))
        if self.text is not None:
            # In front, since a prefix cache serves all that comes before the first difference.
            inputs.append(Chunk(text=f"({self._unique.randrange(10**9)}) {self.text}"))
        answer_seconds = answer_seconds or chance.uniform(*self.answer_seconds)
        params = {stage: dict(values) for stage, values in self.params.items()}
        for stage, rates in self.lengths.items():
            for name, rate in rates.items():
                params.setdefault(stage, {})[name] = max(1, round(rate * answer_seconds))
        return Question(inputs, params, answer_seconds)
