"""Silero VAD: the chance that someone speaks, in each step of many streams at once."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stagemesh_services.models.detector.runtime import file_at, open_model

Floats = NDArray[np.float32]

RATE = 16_000
STEP = 512
STEP_MS = STEP * 1000 // RATE
# A step also sees the end of the one before. Without it, the model never hears speech.
CONTEXT = 64

# The same weights as in silero_vad.onnx, without the branch for 8 kHz that slows small batches.
_PACKAGED = "data/silero_vad_16k_op15.onnx"
_RATE_INPUT = np.array(RATE, np.int64)


class Silero:
    def __init__(self, model: str | None) -> None:
        file = file_at(model, "silero_vad.onnx", "the detector's `model`") if model else _packaged()
        self._session = open_model(file, {"input", "state", "sr"}, "Silero VAD 5 or later")

    def __call__(self, streams: list[tuple[Floats, Floats]]) -> list[tuple[list[float], Floats]]:
        """From each stream's sound and state, to a chance for each step and its next state.

        The sound is CONTEXT samples, and then whole steps.
        """
        steps = np.array([len(sound) // STEP for sound, _ in streams])
        sounds = np.empty((len(streams), CONTEXT + STEP * steps.max()), np.float32)
        for row, (sound, _) in zip(sounds, streams, strict=True):
            row[: len(sound)] = sound
        states = np.stack([state for _, state in streams], axis=1)
        chances = np.empty((len(streams), steps.max()), np.float32)
        for step in range(steps.max()):
            rows, start = np.flatnonzero(steps > step), step * STEP
            window = sounds[rows, start : start + CONTEXT + STEP]
            inputs = {"input": window, "state": states[:, rows], "sr": _RATE_INPUT}
            chances[rows, step : step + 1], states[:, rows] = self._session.run(None, inputs)
        # Copies, or a stream that falls idle would keep its whole batch in memory.
        return [
            (row[:count], states[:, at].copy())
            for at, (row, count) in enumerate(zip(chances.tolist(), steps.tolist(), strict=True))
        ]


def first_state() -> Floats:
    return np.zeros((2, 128), np.float32)


def _packaged() -> Path:
    # Importing the package would import torch.
    spec = find_spec("silero_vad")
    if spec is None or spec.origin is None:
        raise FileNotFoundError(
            "the detector needs the silero-vad package (pip install 'stagemesh[models]'), "
            "or its .onnx file as `model`"
        )
    return Path(spec.origin).parent / _PACKAGED
