"""Sounds for the detector's tests, and its events for them."""

import numpy as np
import soundfile
import soxr

from paths import ROOT
from stagemesh import Audio, Chunk
from voice_kit import RATE, run


def recording(path=ROOT / "examples/question.wav"):
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(axis=1), rate, RATE)


def quiet(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def chunks_of(*parts, rate=RATE, size=None):
    """The parts one after another, as PCM at `rate` in chunks of `size` bytes, or of 100 ms."""
    pcm = Audio.from_samples(soxr.resample(np.concatenate(parts), RATE, rate), rate).pcm
    size = size or rate // 5
    cuts = range(0, len(pcm), size)
    return [Chunk(audio=Audio(pcm=pcm[at : at + size], sample_rate=rate)) for at in cuts]


def every_pair(chunks):
    return [(chunk.data["event"], chunk.data["ms"]) for chunk in chunks]


def pairs(chunks):
    """The events of turns."""
    return [pair for pair in every_pair(chunks) if pair[0] != "quiet"]


def heard(detector, *parts, rate=RATE, size=None, **params):
    return pairs(run(detector, chunks_of(*parts, rate=rate, size=size), **params))


def kinds(events):
    return " ".join(kind for kind, _ in events)
