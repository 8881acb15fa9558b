"""Turns the stages' PCM into OpenAI's audio formats, piece by piece."""

from __future__ import annotations

import asyncio
import io
import struct
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np

from stagemesh.media import Audio
from stagemesh_coordinator.tasks.errors import ApiError, unsupported

# OpenAI's. Raw PCM cannot say that it has another, so programs assume it.
RATE = 24000
CONTENT_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "pcm16": "audio/pcm",
}
# FFmpeg's container, its options, the codec and the bits a second.
_ENCODERS: dict[str, tuple[str, dict[str, str], str, int]] = {
    # A stream cannot state its length first, but at a constant bitrate players work it out.
    "mp3": ("mp3", {"id3v2_version": "0"}, "libmp3lame", 80_000),
    # Ogg holds a page back until it is full, which by default takes a second.
    "opus": ("ogg", {"page_duration": "60000"}, "libopus", 48_000),
    "aac": ("adts", {}, "aac", 64_000),
    "flac": ("flac", {}, "flac", 0),
}
_UNKNOWN_SIZE = 0xFFFFFFFF
_HAS_AV = find_spec("av") is not None
INSTALL = "`pip install 'stagemesh[audio]'`"


class Sound:
    """The results of `add` and `end`, joined, are one mono file."""

    def __init__(self, format: str, param: str, streamed: bool, rate: int = RATE) -> None:
        usable = [name for name in CONTENT_TYPES if name not in _ENCODERS or _HAS_AV]
        if format not in usable:
            why = f"it needs {INSTALL}" if format in _ENCODERS else "no such encoder"
            raise unsupported(param, f"{format!r:.80}: {why}; use {', '.join(usable)}")
        self.content_type = CONTENT_TYPES[format]
        # Decoders need FLAC's header, which is only known at the end.
        self.streamed = streamed and format != "flac"
        self._format = format
        self._param = param
        self._file = io.BytesIO()
        self._encoder: Any = None
        self._resampler: Any = None
        self._source_rate = 0
        self._rate = rate

    @property
    def is_empty(self) -> bool:
        return not self._source_rate

    async def add(self, pieces: list[Audio]) -> bytes:
        rates = {self._source_rate or self._rate, *(each.sample_rate for each in pieces)}
        is_copy = rates == {self._rate} and all(each.channels == 1 for each in pieces)
        # A trip to a thread costs many times what a copy does.
        if not pieces or (is_copy and self._format not in _ENCODERS):
            return self._add(pieces)
        return await asyncio.to_thread(self._add, pieces)

    async def end(self) -> bytes:
        if self._format in _ENCODERS or self._resampler:
            return await asyncio.to_thread(self._end)
        return self._end()

    def _add(self, pieces: list[Audio]) -> bytes:
        for audio in pieces:
            if not _checked(audio).pcm:
                continue
            if self.is_empty:
                self._open(audio.sample_rate)
            if audio.sample_rate != self._source_rate:
                raise ApiError("the stage changed its sample rate within one answer", status=500)
            if self._resampler or audio.channels > 1:
                self._write(mono(audio))
            else:
                self._file.write(audio.pcm)
        return self._take() if self.streamed else b""

    def _end(self) -> bytes:
        if self.is_empty:
            self._open(self._rate)
            if self._encoder:  # It writes no valid file without samples.
                self._write(np.zeros(self._rate // 10, np.float32))
        if self._resampler:
            self._convert(None)
        if self._encoder:
            self._encoder.container.mux(self._encoder.encode(None))
            self._encoder.container.close()
        elif self._format == "wav" and not self.streamed:
            size = self._file.tell() - 44
            self._file.seek(0)
            self._file.write(_wav_header(self._rate, size))
        return self._take()

    def _open(self, rate: int) -> None:
        self._source_rate = rate
        if _HAS_AV and (rate != self._rate or self._format in _ENCODERS):
            self._resampler = import_module("av").AudioResampler("s16", "mono", self._rate)
        elif self._format == "wav":
            self._rate = rate
        elif rate != self._rate:
            why = f"{rate} Hz becomes {self._rate} only with {INSTALL}; a wav file needs none"
            raise unsupported(self._param, why)
        if self._format in _ENCODERS:
            container, options, codec, bit_rate = _ENCODERS[self._format]
            # Given no way to seek, FFmpeg does not go back to what has been sent.
            file = SimpleNamespace(write=self._file.write) if self.streamed else self._file
            options = options | {"flush_packets": "1"}
            output = import_module("av").open(file, "w", container, container_options=options)
            self._encoder = output.add_stream(codec, self._rate, layout="mono", bit_rate=bit_rate)
        elif self._format == "wav":
            self._file.write(_wav_header(self._rate, _UNKNOWN_SIZE))

    def _write(self, samples: Any) -> None:
        if self._resampler:
            frame = import_module("av").AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = self._source_rate
            self._convert(frame)
        else:
            self._file.write(Audio.from_samples(samples, self._rate).pcm)

    def _convert(self, frame: Any) -> None:
        """None gets the last samples out of the resampler."""
        for each in self._resampler.resample(frame):
            if self._encoder:
                self._encoder.container.mux(self._encoder.encode(each))
            else:
                self._file.write(each.to_ndarray().astype("<i2").tobytes())

    def _take(self) -> bytes:
        data = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        return data


def _checked(audio: Audio) -> Audio:
    if audio.file or not audio.sample_rate or len(audio.pcm) % (2 * audio.channels):
        raise ApiError("the stage's audio is not whole frames of PCM with a rate", status=500)
    return audio


def mono(audio: Audio) -> Any:
    samples = _checked(audio).samples()
    return samples if samples.ndim == 1 else samples.mean(axis=1)


def _wav_header(rate: int, size: int) -> bytes:
    riff = struct.pack("<4sI4s", b"RIFF", min(size + 36, _UNKNOWN_SIZE), b"WAVE")
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16)
    return riff + form + struct.pack("<4sI", b"data", size)
