"""What Smart Turn hears: Whisper's log-mel spectrogram of a turn's last seconds."""

from __future__ import annotations

import functools

import numpy as np

from stagemesh_services.models.detector.silero import RATE, Floats

SAMPLES = 8 * RATE
_WINDOW, _HOP, _BANDS = 400, 160, 80


def features(sound: Floats) -> Floats:
    """[80, 800]. A shorter turn is padded at the front, since the model looks at the end."""
    sound = sound[-SAMPLES:]
    padded = np.pad(sound, (SAMPLES - len(sound), 0))
    padded = (padded - padded.mean()) / np.sqrt(padded.var() + 1e-7)
    centred = np.pad(padded, _WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(centred, _WINDOW)[:SAMPLES:_HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_mel_filters() @ power.T, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4).astype(np.float32)


@functools.cache
def _mel_filters() -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 15 mels, or 1 kHz."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / growth, _BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(growth * (mels - 15)))[:, None]
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(_WINDOW, 1 / RATE)
    slopes = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return np.maximum(slopes, 0) * 2 / (high - low)
