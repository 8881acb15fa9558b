"""Silero VAD: the chance that someone speaks, in each step of many streams at once.

It runs in numpy. Its convolutions are so short that they are faster as plain matrices, and then
all that comes before the LSTM takes every step of every stream in one pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from stagemesh import invalid
from stagemesh_services.models.detector.files import file_at

Floats = NDArray[np.float32]

FILE = "silero_vad_16k.safetensors"
RATE = 16_000
STEP = 512
STEP_MS = STEP * 1000 // RATE
# A step also sees the end of the one before. Without it, the model never hears speech.
CONTEXT = 64

_WIDTH = 128
_FRAME, _HOP, _MIRRORED = 256, 128, 64
# Each convolution, how many frames it gets, and its stride.
_CONVOLUTIONS = (("conv1", 4, 1), ("conv2", 4, 2), ("conv3", 2, 2), ("conv4", 1, 1))


class Silero:
    def __init__(self, model: str | None) -> None:
        file = file_at(model, FILE, "model") if model else _packaged()
        try:
            self._take(load_file(file))
        except (SafetensorError, KeyError) as error:
            raise invalid(f"{file} is not a copy of Silero VAD's {FILE}: {error!r}") from None

    def _take(self, weights: dict[str, Floats]) -> None:
        # The first layer is a Fourier transform, whose first row is just its window.
        self._window = weights["stft_conv.weight"][0, 0] * _FRAME
        self._layers = [
            _Convolution(weights[f"{name}.weight"], weights[f"{name}.bias"], frames, stride)
            for name, frames, stride in _CONVOLUTIONS
        ]
        self._from_input = weights["lstm_cell.weight_ih"].T.copy()
        self._from_hidden = weights["lstm_cell.weight_hh"].T.copy()
        self._gate_bias = weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]
        self._head = weights["final_conv.weight"].ravel(), weights["final_conv.bias"]

    def __call__(self, runs: Sequence[Floats], states: Sequence[Floats]) -> list[list[float]]:
        """A chance for each step of each run, which is CONTEXT samples and then whole steps.

        Each stream's state is brought up to date in place.
        """
        sizes = np.array([len(run) for run in runs])
        steps = sizes // STEP
        step_of, run_of = np.nonzero(np.arange(steps.max())[:, None] < steps)
        starts = (sizes.cumsum() - sizes)[run_of] + step_of * STEP
        gates = self._encode(sliding_window_view(np.concatenate(runs), CONTEXT + STEP)[starts])
        state = np.array(states)
        chances = np.empty((len(runs), steps.max()), np.float32)
        for step in range(steps.max()):
            rows = run_of[step_of == step]
            hidden, cell = self._remember(gates[step_of == step], state[rows, 0], state[rows, 1])
            state[rows, 0], state[rows, 1] = hidden, cell
            chances[rows, step] = _sigmoid(np.maximum(hidden, 0) @ self._head[0] + self._head[1])
        for old, new in zip(states, state, strict=True):
            old[:] = new
        return [row[:count] for row, count in zip(chances.tolist(), steps.tolist(), strict=True)]

    def _encode(self, windows: Floats) -> Floats:
        """What each window adds to the LSTM's gates."""
        padded = np.concatenate([windows, windows[:, -2 : -2 - _MIRRORED : -1]], axis=1)
        frames = sliding_window_view(padded, _FRAME, axis=1)[:, ::_HOP]
        # The window undoes this norm. With the default one, numpy takes six times as long.
        values = np.abs(np.fft.rfft(frames * self._window, norm="forward")).reshape(len(frames), -1)
        for layer in self._layers:
            values = layer(values)
        return values @ self._from_input + self._gate_bias

    def _remember(self, gates: Floats, hidden: Floats, cell: Floats) -> tuple[Floats, Floats]:
        gates = (gates + hidden @ self._from_hidden).reshape(-1, 4, _WIDTH)
        take, keep, _, show = _sigmoid(gates).swapaxes(0, 1)
        cell = keep * cell + take * np.tanh(gates[:, 2])
        return show * np.tanh(cell), cell


def first_state() -> Floats:
    return np.zeros((2, _WIDTH), np.float32)


def _sigmoid(values: Floats) -> Floats:
    return np.tanh(values / 2) / 2 + np.float32(0.5)


class _Convolution:
    """Of width 3 and padding 1, with a ReLU. Its input and output are laid out frame by frame."""

    def __init__(self, kernel: Floats, bias: Floats, frames: int, stride: int) -> None:
        outputs, inputs, _ = kernel.shape
        # For each frame of the output: the columns that it reads, and their matrix.
        self._bands = []
        for centre in range(0, frames, stride):
            first, end = max(centre - 1, 0), min(centre + 2, frames)
            matrix = kernel.T[first - centre + 1 : end - centre + 1].reshape(-1, outputs)
            self._bands.append((slice(first * inputs, end * inputs), np.ascontiguousarray(matrix)))
        self._bias = np.tile(bias, len(self._bands))

    def __call__(self, values: Floats) -> Floats:
        result = np.concatenate([values[:, read] @ matrix for read, matrix in self._bands], axis=1)
        result += self._bias
        return np.maximum(result, 0, out=result)


def _packaged() -> Path:
    # Importing the package would import torch.
    spec = find_spec("silero_vad")
    if spec is None or spec.origin is None:
        raise invalid(
            "the detector needs the silero-vad package (pip install 'stagemesh[models]'), "
            f"or a copy of its {FILE} as `model`"
        )
    return Path(spec.origin).parent / "data" / FILE
