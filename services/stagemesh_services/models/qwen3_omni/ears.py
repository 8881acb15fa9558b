"""The audio encoder, on transformers' weights. Its unit is one window of attention."""

from __future__ import annotations

import asyncio
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn import functional as F
from transformers import AutoFeatureExtractor

from stagemesh import Audio, invalid
from stagemesh_services.kit import Checkpoint, Encoder, Windows
from stagemesh_services.models.qwen3_omni.attention import attend, avoid_cudnn_attention, key_mask
from stagemesh_services.models.qwen3_omni.prompt import Media, Prepared, check_room

Count = TypeVar("Count", int, torch.Tensor)

_ROWS_A_SECOND = 13
# Of whole windows: one costs a GPU little more than reading the weights, however short it is.
_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16)


class Ears:
    def __init__(self, checkpoint: Checkpoint, tower: Any) -> None:
        avoid_cudnn_attention()
        self._mel = AutoFeatureExtractor.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self._taper = torch.hann_window(self._mel.n_fft)
        self._filters = torch.from_numpy(self._mel.mel_filters).float()
        self._tower = tower
        self._convs = tower.conv2d1, tower.conv2d2, tower.conv2d3
        for conv in self._convs:
            conv.to(memory_format=torch.channels_last)
        self._qkv = [_join(layer.self_attn) for layer in tower.layers]
        # In mel frames. The convolutions see one chunk, and attention sees one window.
        self._chunk = 2 * tower.n_window
        self._window = tower.n_window_infer // self._chunk * self._chunk
        example = torch.zeros(1, tower.num_mel_bins), torch.zeros(1, dtype=torch.bool)
        buckets = [(batch, self._window) for batch in _BATCHES]
        self._encoder = Encoder(
            self._forward, checkpoint.device, example, buckets, rows=self._rows, name="audio"
        )

    def prepare(self, audio: Audio, room: int) -> Prepared:
        """It blocks. `room` is what the context has left."""
        rate, parts = self._mel.sampling_rate, []
        windows = Windows(rate, 30)
        for window in windows.feed(audio):
            parts.append(window)
            check_room("audio", sum(map(len, parts)) * _ROWS_A_SECOND // rate, room)
        samples = np.concatenate([np.zeros(0, np.float32), *parts, *windows.flush()])
        if len(samples) < self._mel.n_fft:
            cause = f"the audio lasts {1000 * len(samples) // rate} ms, too short to hear"
            raise invalid(cause, "audio")
        frames = self._log_mel(torch.from_numpy(samples))
        is_short = torch.full((len(frames),), len(frames) < self._chunk)
        return Prepared((frames, is_short), self._rows(len(frames)))

    async def encode(self, prepared: Prepared, digest: bytes) -> Media:
        windows = list(zip(*(each.split(self._window) for each in prepared.tensors), strict=True))
        rows: list[torch.Tensor] = []
        # A pass at a time, so that a question does not wait behind all of a long recording.
        for at in range(0, len(windows), _BATCHES[-1]):
            rows += await asyncio.gather(
                *(self._encoder(*each) for each in windows[at : at + _BATCHES[-1]])
            )
        return Media(torch.cat(rows) if rows[1:] else rows[0], digest=digest)

    def _log_mel(self, samples: torch.Tensor) -> torch.Tensor:
        """`[frames, bins]`, as the feature extractor gives them in twice the time."""
        mel = self._mel
        if mel.dither:
            samples = samples + mel.dither * torch.randn_like(samples)
        spectra = samples.stft(mel.n_fft, mel.hop_length, window=self._taper, return_complex=True)
        spectra = spectra.T[:-1]
        power = spectra.real.square().addcmul_(spectra.imag, spectra.imag)
        levels = (power @ self._filters).clamp_(min=1e-10).log10_()
        return levels.clamp_(min=levels.max() - 8).add_(4).div_(4)

    def _rows(self, frames: Count) -> Count:
        return frames // self._chunk * _halved(self._chunk, 3) + _halved(frames % self._chunk, 3)

    def _forward(
        self, lengths: torch.Tensor, frames: torch.Tensor, is_short: torch.Tensor
    ) -> torch.Tensor:
        tower = self._tower
        hidden = self._convolve(lengths, frames, is_short[:, 0])[:, : self._rows(frames.shape[1])]
        mask = key_mask(self._rows(lengths), hidden)
        for layer, qkv in zip(tower.layers, self._qkv, strict=True):
            attention = layer.self_attn
            joined = F.linear(layer.self_attn_layer_norm(hidden), *qkv)
            query, key, value = joined.unflatten(2, (3, attention.num_heads, -1)).unbind(2)
            hidden = hidden + attention.out_proj(attend(query, key, value, mask))
            hidden += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
            if hidden.dtype == torch.float16:
                most = torch.finfo(hidden.dtype).max - 1000
                hidden.clamp_(-most, most)
        return tower.proj2(tower.act(tower.proj1(tower.ln_post(hidden))))

    def _convolve(
        self, lengths: torch.Tensor, frames: torch.Tensor, is_short: torch.Tensor
    ) -> torch.Tensor:
        tower, (batch, length, bins) = self._tower, frames.shape
        frames = F.pad(frames.to(tower.conv_out.weight.dtype), (0, 0, 0, -length % self._chunk))
        chunks = frames.reshape(-1, self._chunk, bins).transpose(1, 2).contiguous()[:, None]
        # transformers convolves a last chunk's padding, but gives a lone short chunk none.
        widths = lengths.masked_fill(~is_short, self._chunk)
        for conv in self._convs:
            chunks, widths = F.gelu(conv(chunks)), _halved(widths, 1)
            is_kept = torch.arange(chunks.shape[3], device=chunks.device) < widths[:, None]
            chunks[:: len(chunks) // batch].mul_(is_kept[:, None, None])
        hidden = tower.conv_out(chunks.permute(0, 3, 1, 2).flatten(2))
        hidden += tower.positional_embedding(hidden.shape[1]).to(hidden.dtype)
        return hidden.reshape(batch, -1, hidden.shape[2])


def _halved(count: Count, times: int) -> Count:
    """What is left after this many convolutions."""
    return (count + 2**times - 1) // 2**times


def _join(attention: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """One weight and bias for the three projections, whose own become views of them."""
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    weight = torch.cat([each.weight.data for each in parts])
    bias = torch.cat([each.bias.data for each in parts])
    for each, own_weight, own_bias in zip(parts, weight.chunk(3), bias.chunk(3), strict=True):
        each.weight.data, each.bias.data = own_weight, own_bias
    return weight, bias
