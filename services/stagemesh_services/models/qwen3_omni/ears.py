"""The audio encoder, on transformers' weights. It attends within windows of 8 seconds."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn import functional as F
from transformers import AutoFeatureExtractor

from stagemesh import Audio, invalid
from stagemesh_services.kit import Checkpoint, Encoder, Windows
from stagemesh_services.models.qwen3_omni.attention import attend, avoid_cudnn_attention, key_mask
from stagemesh_services.models.qwen3_omni.mel import Mel
from stagemesh_services.models.qwen3_omni.prompt import Media, Prepared, check_room

Count = TypeVar("Count", int, torch.Tensor)

_ROWS_A_SECOND = 13
# By whole windows: one costs a GPU little more than reading the weights, however short it is.
_BATCHES = {1: (1, 2, 4, 8), 2: (1, 2, 3, 4, 6, 8), 4: (1, 2, 4), 8: (1,), 16: (1,)}


class Ears:
    def __init__(self, checkpoint: Checkpoint, tower: Any) -> None:
        avoid_cudnn_attention()
        extractor = AutoFeatureExtractor.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self._mel = Mel(extractor, checkpoint.device)
        self._tower = tower
        self._convs = tower.conv2d1, tower.conv2d2, tower.conv2d3
        for conv in self._convs:
            conv.to(memory_format=torch.channels_last)
        self._qkv = [_join(layer.self_attn) for layer in tower.layers]
        # In mel frames. The convolutions see one chunk, and attention sees one window.
        self._chunk = 2 * tower.n_window
        self._window = tower.n_window_infer // self._chunk * self._chunk
        extra = self._mel.extra
        self._encoder = Encoder(
            self._forward,
            checkpoint.device,
            (torch.zeros(1, self._mel.hop), torch.zeros(1)),
            [(each, n * self._window + extra) for n, sizes in _BATCHES.items() for each in sizes],
            rows=lambda hops: self._rows(hops - extra),
            name="audio",
        )
        # The most frames in an item.
        self._longest = max(_BATCHES) * self._window

    def prepare(self, audio: Audio, room: int) -> Prepared:
        """It blocks. `room` is what the context has left."""
        rate, parts = self._mel.rate, []
        windows = Windows(rate, 30)
        for window in windows.feed(audio):
            parts.append(window)
            check_room("audio", sum(map(len, parts)) * _ROWS_A_SECOND // rate, room)
        samples = np.concatenate([np.zeros(0, np.float32), *parts, *windows.flush()])
        if len(samples) < self._mel.width:
            cause = f"the audio lasts {1000 * len(samples) // rate} ms, too short to hear"
            raise invalid(cause, "audio")
        hops, frames = self._mel.hops(samples), len(samples) // self._mel.hop
        peak = self._mel.peak(hops) if frames > self._longest else -torch.inf
        return Prepared((hops, torch.full((len(hops),), peak)), self._rows(frames))

    async def encode(self, prepared: Prepared, digest: bytes) -> Media:
        (hops, peaks), extra = prepared.tensors, self._mel.extra
        # One item at a time, so that others' passes can come in between.
        starts = range(0, len(hops) - extra, self._longest)
        spans = (slice(at, at + self._longest + extra) for at in starts)
        rows = [await self._encoder(hops[each], peaks[each]) for each in spans]
        return Media(torch.cat(rows) if rows[1:] else rows[0], digest=digest)

    def _rows(self, frames: Count) -> Count:
        return frames // self._chunk * _halved(self._chunk, 3) + _halved(frames % self._chunk, 3)

    def _forward(
        self, lengths: torch.Tensor, hops: torch.Tensor, peaks: torch.Tensor
    ) -> torch.Tensor:
        """A peak of minus infinity marks an item that is a whole recording."""
        lengths, peaks = lengths - self._mel.extra, peaks[:, 0]
        frames = self._mel(hops, lengths, peaks)
        size = min(self._window, frames.shape[1])
        windows = F.pad(frames, (0, 0, 0, -frames.shape[1] % size)).unflatten(1, (-1, size))
        left = lengths[:, None] - size * torch.arange(windows.shape[1], device=hops.device)
        is_short = ((lengths < self._chunk) & peaks.isinf())[:, None].expand_as(left)
        # A window past the end counts as full, since attention needs keys.
        own = left.clamp(max=size).masked_fill_(left <= 0, size)
        rows = self._encode_windows(own.flatten(), windows.flatten(0, 1), is_short.flatten())
        return rows.reshape(len(hops), -1, rows.shape[2])

    def _encode_windows(
        self, lengths: torch.Tensor, frames: torch.Tensor, is_short: torch.Tensor
    ) -> torch.Tensor:
        tower = self._tower
        hidden = self._convolve(lengths, frames, is_short)[:, : self._rows(frames.shape[1])]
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
