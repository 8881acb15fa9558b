"""Reads a recording of a voice to clone, or says what is wrong with it. It blocks."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from stagemesh import Audio, MeshError, invalid
from stagemesh_services.kit import Windows

RATE = 24_000
_LEAST_SECONDS, _MOST_SECONDS = 1, 30
# A stretch counts as sound above this level, which is 54 dB below full scale.
_QUIETEST, _STRETCH_SECONDS, _LEAST_SOUND_SECONDS = 0.002, 0.02, 0.5


def read_recording(file: bytes) -> NDArray[np.float32]:
    if not file:
        raise _refused("is empty")
    windows = Windows(RATE, _MOST_SECONDS)
    try:
        # A first window is full only if more follows, so the rest need not be decoded.
        is_long = next(windows.feed(Audio(file=file)), None) is not None
        pieces = windows.flush()
    except MeshError as error:
        raise invalid(f"'ref_audio': {error.message}", "ref_audio") from None
    if is_long or len(pieces) > 1:
        raise _refused(f"is too long: it may last at most {_MOST_SECONDS} s")
    if (seconds := sum(map(len, pieces)) / RATE) < _LEAST_SECONDS:
        raise _refused(f"is too short: it lasts {seconds:.2f} s, and needs {_LEAST_SECONDS} s")
    samples, size = pieces[0], round(RATE * _STRETCH_SECONDS)
    levels = samples[: len(samples) // size * size].reshape(-1, size).std(axis=1)
    if (heard := np.count_nonzero(levels > _QUIETEST) * _STRETCH_SECONDS) < _LEAST_SOUND_SECONDS:
        raise _refused(f"is silent but for {heard:.2f} s" if heard else "is silent")
    return samples


def _refused(why: str) -> MeshError:
    return invalid(f"the recording in 'ref_audio' {why}", "ref_audio")
