"""Turns the stages' PCM into OpenAI's audio formats, piece by piece."""

from __future__ import annotations

import asyncio
import io
import struct
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from stagemesh.media import Audio
from stagemesh_coordinator.http.errors import ApiError, unsupported

# OpenAI's. Raw PCM cannot say that it has another, so programs assume it.
RATE = 24000
CONTENT_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "pcm16": "audio/pcm",
}
_SOUNDFILE: dict[str, dict[str, Any]] = {
    # A stream cannot state its length first, but at a constant bitrate players work it out.
    "mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.5},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "flac": {"format": "FLAC", "subtype": "PCM_16"},
}
_UNKNOWN_SIZE = 0xFFFFFFFF
_INSTALL = "`pip install 'stagemesh[audio]'`"


class Sound:
    """The results of `add` and `end`, joined, are one mono file."""

    def __init__(self, format: str, param: str, streamed: bool) -> None:
        usable = [name for name in CONTENT_TYPES if name not in _SOUNDFILE or _has("soundfile")]
        if format not in usable:
            why = f"it needs {_INSTALL}" if format in _SOUNDFILE else "no such encoder"
            raise unsupported(param, f"{format!r:.80}: {why}; use {', '.join(usable)}")
        self.content_type = CONTENT_TYPES[format]
        # Decoders need FLAC's header, which is only known at the end.
        self.streamed = streamed and format != "flac"
        self._format = format
        self._param = param
        self._file = io.BytesIO()
        self._writer: Any = None
        self._resampler: Any = None
        self._source_rate = 0
        self._rate = RATE

    async def add(self, pieces: list[Audio]) -> bytes:
        return await asyncio.to_thread(self._add, pieces) if pieces else b""

    async def end(self) -> bytes:
        return await asyncio.to_thread(self._end)

    def _add(self, pieces: list[Audio]) -> bytes:
        for audio in pieces:
            samples = mono(audio)
            if not self._source_rate:
                self._open(audio.sample_rate)
            if audio.sample_rate != self._source_rate:
                raise ApiError("the stage changed its sample rate within one answer", status=500)
            self._write(self._resampler.resample_chunk(samples) if self._resampler else samples)
        return self._take() if self.streamed else b""

    def _end(self) -> bytes:
        if not self._source_rate:
            self._open(RATE)
            # Encoders write no valid file without samples.
            self._write(np.zeros(RATE // 10 if self._writer is not None else 0, np.float32))
        if self._resampler:
            self._write(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))
        if self._writer is not None:
            self._writer.close()
        elif self._format == "wav" and not self.streamed:
            size = self._file.tell() - 44
            self._file.seek(0)
            self._file.write(_wav_header(self._rate, size))
        return self._take()

    def _open(self, rate: int) -> None:
        self._source_rate = rate
        if rate != RATE and _has("soxr"):
            self._resampler = import_module("soxr").ResampleStream(rate, RATE, 1)
        elif self._format in ("wav", "flac"):
            self._rate = rate
        elif rate != RATE:
            why = f"{rate} Hz becomes {RATE} only with {_INSTALL}; use wav"
            raise unsupported(self._param, why)
        if self._format in _SOUNDFILE:
            self._file = _Tail() if self.streamed else self._file
            options = _SOUNDFILE[self._format]
            soundfile = import_module("soundfile")
            self._writer = soundfile.SoundFile(self._file, "w", self._rate, 1, **options)
        elif self._format == "wav":
            self._file.write(_wav_header(self._rate, _UNKNOWN_SIZE))

    def _write(self, samples: Any) -> None:
        if self._writer is None:
            self._file.write(Audio.from_samples(samples, self._rate).pcm)
        else:
            self._writer.write(np.clip(samples, -1, 32767 / 32768))

    def _take(self) -> bytes:
        data = self._file.getvalue()
        io.BytesIO.seek(self._file, 0)
        self._file.truncate()
        return data


class _Tail(io.BytesIO):
    """A file whose start has been sent: what an encoder goes back to rewrite is dropped."""

    _position = _size = 0

    def write(self, data: Any) -> int:
        super().write(data[self._size - self._position :])
        self._position += len(data)
        self._size = max(self._size, self._position)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position


def mono(audio: Audio) -> Any:
    if audio.file or not audio.sample_rate or len(audio.pcm) % (2 * audio.channels):
        raise ApiError("the stage's audio is not whole frames of PCM with a rate", status=500)
    samples = audio.samples()
    return samples if samples.ndim == 1 else samples.mean(axis=1)


def _has(package: str) -> bool:
    return find_spec(package) is not None


def _wav_header(rate: int, size: int) -> bytes:
    riff = struct.pack("<4sI4s", b"RIFF", min(size + 36, _UNKNOWN_SIZE), b"WAVE")
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16)
    return riff + form + struct.pack("<4sI", b"data", size)
