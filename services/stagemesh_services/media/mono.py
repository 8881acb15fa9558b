"""Any number of channels at any rate, as one channel at one rate."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np
import soxr
from numpy.typing import NDArray

Samples = NDArray[np.float32]

_FRAME_MILLISECONDS = 64
_BINS_A_BAND = 32  # 500 Hz
# Channels cancel where their sum has less than this share of the power that they have apart.
_CANCELLED = 0.5


class Mono:
    """Converts a stream of blocks, each [frames, channels], whose rate and channels may change."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._source_rate = 0
        self._resampler: soxr.ResampleStream | None = None
        self._held = np.zeros((0, 1), np.float32)

    def add(self, block: Samples, rate: int) -> Samples:
        if self._resampler is None and (rate, block.shape[1]) == (self._rate, 1):
            return np.ascontiguousarray(block[:, 0])
        before = np.zeros(0, np.float32)
        if self._resampler is None or (rate, block.shape[1]) != self._format:
            before = self.drain()
            self._resampler = soxr.ResampleStream(rate, self._rate, 1)
            self._source_rate, self._held = rate, block[:0]
        block = np.concatenate([self._held, block])
        size = _FRAME_MILLISECONDS * math.ceil(rate / 1000)
        whole = len(block) // size * size
        self._held = block[whole:]
        return np.concatenate([before, self._resampler.resample_chunk(_mix(block[:whole], size))])

    def drain(self) -> Samples:
        """What is still held back."""
        resampler, self._resampler = self._resampler, None
        if resampler is None:
            return np.zeros(0, np.float32)
        return resampler.resample_chunk(_mix(self._held, len(self._held)), last=True)

    def convert(self, blocks: Iterable[tuple[Samples, int]]) -> Iterator[Samples]:
        for block, rate in blocks:
            yield self.add(block, rate)
        yield self.drain()

    @property
    def _format(self) -> tuple[int, int]:
        return self._source_rate, self._held.shape[1]


def side_by_side(tracks: list[Iterator[Samples]]) -> Iterator[Samples]:
    """Mono tracks as the channels of one stream. One that has ended is silent."""
    held = [np.zeros(0, np.float32) for _ in tracks]
    while True:
        for at, track in enumerate(tracks):
            while not len(held[at]) and (more := next(track, None)) is not None:
                held[at] = more
        if not (size := min(filter(None, map(len, held)), default=0)):
            return
        yield np.stack([h[:size] if len(h) else np.zeros(size, np.float32) for h in held], axis=1)
        held = [each[size:] for each in held]


def _mix(block: Samples, size: int) -> Samples:
    """The channels' mean, but where they cancel, those that oppose the leading one are inverted.

    Each frame of `size` and each band decides for itself, since a voice may be inverted in only a
    part of a recording, or under a hum that is not.
    """
    if block.shape[1] == 1:
        return np.ascontiguousarray(block[:, 0])
    channels = np.ascontiguousarray(block.T)
    mean = channels.mean(axis=0)
    if not len(block):
        return mean
    spectra = np.fft.rfft(channels.reshape(len(channels), -1, size))
    bands = np.arange(0, spectra.shape[-1], _BINS_A_BAND)

    def product(one: NDArray, other: NDArray) -> NDArray:
        return np.add.reduceat(one.real * other.real + one.imag * other.imag, bands, axis=-1)

    def by_bin(by_band: NDArray) -> NDArray:
        return by_band.repeat(_BINS_A_BAND, axis=-1)[..., : spectra.shape[-1]]

    power, total = product(spectra, spectra), spectra.sum(axis=0)
    cancels = product(total, total) < _CANCELLED * power.sum(axis=0)
    if not cancels.any():
        return mean
    # The first loud channel, since the loudest of two equals would change from frame to frame.
    leader = (power >= power.max(axis=0) / 8).argmax(axis=0)
    leading = np.take_along_axis(spectra, by_bin(leader)[None], axis=0)
    opposed = (spectra * by_bin(cancels & (product(spectra, leading) < 0))).sum(axis=0)
    return mean - np.fft.irfft(opposed, size).ravel() * np.float32(2 / len(channels))
