"""What the model is asked to hear, and what it made of it."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field

import numpy as np
import torch

from stagemesh_services.models.whisper.alignment import Timing
from stagemesh_services.models.whisper.padding import Sample
from stagemesh_services.models.whisper.phrases import Phrase

NO_SPEECH_PROBABILITY = 0.6
# A token made only of these has no sound.
MARKS = b" .,?!-"


@dataclass(frozen=True)
class Guess:
    """What the decoder's first step says of some sound."""

    no_speech: float
    languages: dict[str, float]


@dataclass
class Job:
    samples: np.ndarray
    phrases: list[Phrase]
    # The languages that it may be in, where the caller says, and the one that was last spoken.
    allowed: tuple[str, ...] = ()
    last: str | None = None
    task: str = "transcribe"
    prompt: tuple[int, ...] = ()
    temperature: float = 0.0
    seed: int = 0
    # Whether a reading of more sound found no words in this.
    passed_over: bool = False
    # An earlier reading of the same sound, whose encoding serves again.
    earlier: Reading | None = None
    # The positions to encode, if not the whole window.
    kept: Sample | None = None


@dataclass
class Reading:
    encoded: torch.Tensor
    guesses: list[Guess]  # one for each phrase
    language: str
    temperature: float
    tokens: list[int] = field(default_factory=list)
    # These have one more item than `tokens`, for the token that ended them.
    logprobs: list[float] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    spellings: list[bytes] = field(default_factory=list)
    complete: bool = False

    @property
    def text(self) -> str:
        return b"".join(self.spellings).decode(errors="ignore")

    @property
    def logprob(self) -> float:
        return sum(self.logprobs) / len(self.logprobs)

    @property
    def compression_ratio(self) -> float:
        text = self.text.strip().encode()
        return len(text) / len(zlib.compress(text))
