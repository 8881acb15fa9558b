"""From a recording to what the talker clones it by: a speaker vector, and its frames of codes."""

from __future__ import annotations

import asyncio
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad
from transformers.audio_utils import mel_filter_bank

from stagemesh import Audio, Batcher, Request
from stagemesh_services.kit import Checkpoint, MediaCache
from stagemesh_services.models.qwen3_tts.network import (
    codec_of,
    load_codec_encoder,
    load_speaker_encoder,
)
from stagemesh_services.models.qwen3_tts.recording import RATE, read_recording

_WINDOW, _HOP, _MELS = 1024, 256, 128


class Encoded(NamedTuple):
    """On the CPU."""

    speaker: torch.Tensor
    frames: NDArray[np.int64]


class Cloner:
    """`checkpoint` should be in float32: rounding moves a frame to other codes."""

    def __init__(self, checkpoint: Checkpoint, args: dict[str, Any]) -> None:
        codec, self._device = codec_of(checkpoint), checkpoint.device
        self._groups = codec.json("config.json")["encoder_valid_num_quantizers"]
        self._speaker, self._mimi = load_speaker_encoder(checkpoint), load_codec_encoder(codec)
        bank = mel_filter_bank(1 + _WINDOW // 2, _MELS, 0, RATE / 2, RATE, "slaney", "slaney")
        self._bank = torch.from_numpy(bank.T).float()
        # Beside the engine's, so that a new recording holds up no step.
        self._stream = None if self._device == "cpu" else torch.cuda.Stream()
        self._batcher: Batcher[NDArray[np.float32], Encoded] = Batcher(
            lambda items: list(map(self._encode, items)), max_batch_size=1, name="recording"
        )
        self._cache: MediaCache[Encoded] = MediaCache(
            args, lambda each: each.speaker.nbytes + each.frames.nbytes
        )

    async def warmup(self) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.default_stream())
            await self._batcher(np.zeros(3 * RATE, np.float32))

    async def __call__(self, request: Request, file: bytes) -> Encoded:
        async def encode() -> Encoded:
            return await self._batcher(await asyncio.to_thread(read_recording, file))

        (digest,) = await self._cache.digests(request, [Audio(file=file)])
        return await self._cache.get(digest, encode)

    @torch.inference_mode()
    def _encode(self, samples: NDArray[np.float32]) -> Encoded:
        sound = torch.from_numpy(samples)[None]
        # cuDNN would plan anew for each length, and round to 19 bits. No other part here uses it.
        with torch.cuda.stream(self._stream), torch.backends.cudnn.flags(enabled=False):
            speaker = self._speaker(self._mels(sound).to(self._device))[0]
            sound = sound[None].to(self._device)
            codes = self._mimi.encode(sound, num_quantizers=self._groups, return_dict=True)
            return Encoded(speaker.cpu(), codes.audio_codes[0].T.contiguous().cpu().numpy())

    def _mels(self, sound: torch.Tensor) -> torch.Tensor:
        """On the CPU, since cuFFT too plans for each length."""
        padded = pad(sound, [(_WINDOW - _HOP) // 2] * 2, "reflect")
        window = torch.hann_window(_WINDOW)
        spectra = torch.stft(
            padded, _WINDOW, _HOP, window=window, center=False, return_complex=True
        )
        sizes = (spectra.real**2 + spectra.imag**2 + 1e-9).sqrt()
        return (self._bank @ sizes).clamp(min=1e-5).log().transpose(1, 2)
