"""The audio encoder's features, as transformers' extractor gives them, made on its device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

# What lies further below a recording's peak is cut off, in powers of ten.
_RANGE = 8


class Mel:
    """A recording travels as rows of one hop each. Its last frame reaches into `extra` more."""

    def __init__(self, extractor: Any, device: torch.device | str) -> None:
        self.rate: int = extractor.sampling_rate
        self.width: int = extractor.n_fft
        self.hop: int = extractor.hop_length
        self.extra = (self.width - 1) // self.hop
        self._dither = extractor.dither
        filters = torch.from_numpy(extractor.mel_filters).float()
        self._on_host = torch.hann_window(self.width), filters
        self._on_device = tuple(each.to(device) for each in self._on_host)

    def hops(self, samples: np.ndarray) -> torch.Tensor:
        count = len(samples) // self.hop + self.extra
        if self._dither:
            noise = np.random.default_rng().standard_normal(len(samples), np.float32)
            samples = samples + self._dither * noise
        padded = np.pad(samples, self.width // 2, "reflect")
        return torch.from_numpy(padded[: count * self.hop].reshape(count, self.hop))

    def peak(self, hops: torch.Tensor) -> float:
        """On the host, for a recording that no pass sees whole."""
        return float(self._levels(hops[None], *self._on_host).max())

    def __call__(
        self, hops: torch.Tensor, frames: torch.Tensor, peaks: torch.Tensor
    ) -> torch.Tensor:
        """`[batch, frames, bins]`, with zeros after each item's `frames`.

        An item's peak is its own, unless `peaks` has a higher one.
        """
        levels = self._levels(hops, *self._on_device)
        is_padding = torch.arange(levels.shape[1], device=hops.device) >= frames[:, None]
        own = levels.masked_fill_(is_padding[..., None], -torch.inf).amax(dim=(1, 2))
        levels.clamp_(min=(own.maximum(peaks) - _RANGE)[:, None, None])
        return levels.add_(4).div_(4).masked_fill_(is_padding[..., None], 0)

    def _levels(
        self, hops: torch.Tensor, taper: torch.Tensor, filters: torch.Tensor
    ) -> torch.Tensor:
        spectra = torch.fft.rfft(hops.flatten(1).unfold(1, self.width, self.hop) * taper)
        power = spectra.real.square().addcmul_(spectra.imag, spectra.imag)
        return (power @ filters).clamp_(min=1e-10).log10_()
