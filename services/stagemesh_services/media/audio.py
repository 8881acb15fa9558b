"""Turns audio as users have it into windows of mono samples. All of it blocks: use a thread."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from stagemesh import Audio
from stagemesh.errors import invalid

Samples = NDArray[np.float32]

MAX_TURN_HOURS = 6
MIN_SAMPLE_RATE = 1_000
MAX_SAMPLE_RATE = 768_000
# Decoding goes block by block, so memory does not grow with the length of a recording.
_BLOCK_SAMPLES = 1 << 17
_UNKNOWN_FRAMES = (1 << 63) - 1
_FRAME_SECONDS = 0.03
_PAUSE_FRAMES = 8


class Windows:
    """Collects one turn's audio as mono at `rate`, and cuts it at pauses into `seconds` or less."""

    def __init__(self, rate: int, seconds: float) -> None:
        self._rate = rate
        self._size = int(rate * seconds)
        self._heard_seconds = 0.0
        self._held: list[Samples] = []
        self._held_size = 0
        self._source_rate = 0
        self._resampler: soxr.ResampleStream | None = None
        self._partial_frame = b""

    def feed(self, audio: Audio) -> Iterator[Samples]:
        """The windows that `audio` completes, decoded as they are asked for."""
        for block, rate in self._read_file(audio.file) if audio.file else self._read_pcm(audio):
            self._heard_seconds += len(block) / rate
            self._check(0, rate)
            if not np.isfinite(block).all():
                raise invalid("the audio has samples that are NaN or infinite")
            if self._resampler is None or rate != self._source_rate:
                self._drain_resampler()
                self._resampler, self._source_rate = soxr.ResampleStream(rate, self._rate, 1), rate
            self._hold(self._resampler.resample_chunk(block.mean(axis=1)))
            yield from self._full_windows()

    def flush(self) -> list[Samples]:
        """The rest of the turn."""
        self._drain_resampler()
        windows = list(self._full_windows())
        if self._held_size:
            windows.append(np.concatenate(self._held))
        self._held, self._held_size = [], 0
        return windows

    def _read_pcm(self, audio: Audio) -> Iterator[tuple[Samples, int]]:
        if not audio.pcm:
            return
        if audio.channels < 1:
            raise invalid(f"PCM audio needs at least one channel, got {audio.channels}")
        pcm = self._partial_frame + audio.pcm
        frames = len(pcm) // (2 * audio.channels)
        self._check(frames, audio.sample_rate)
        self._partial_frame = pcm[frames * 2 * audio.channels :]
        samples = np.frombuffer(pcm, "<i2", frames * audio.channels).reshape(-1, audio.channels)
        step = max(1, _BLOCK_SAMPLES // audio.channels)
        for start in range(0, frames, step):
            yield samples[start : start + step] / np.float32(32768), audio.sample_rate

    def _read_file(self, data: bytes) -> Iterator[tuple[Samples, int]]:
        try:
            for part in _ogg_links(data):
                whole = _with_mp3_length(_with_wav_length(part))
                with _ForwardFile(io.BytesIO(whole)) as file:
                    known = whole is part and file.frames != _UNKNOWN_FRAMES
                    self._check(file.frames if known else 0, file.samplerate)
                    step = _BLOCK_SAMPLES // file.channels
                    while len(block := file.read(step, "float32", always_2d=True)):
                        yield block, file.samplerate
        except soundfile.LibsndfileError as error:
            raise invalid(
                f"cannot decode the audio ({len(data)} bytes, starting {data[:12]!r}): "
                f"{error.error_string.rstrip('.')}. Send WAV, FLAC, MP3, Ogg or PCM"
            ) from error

    def _check(self, coming_frames: int, rate: int) -> None:
        if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
            raise invalid(
                f"the audio's sample rate is {rate} Hz; "
                f"it must be from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}"
            )
        hours = (self._heard_seconds + coming_frames / rate) / 3600
        if hours > MAX_TURN_HOURS:
            raise invalid(
                f"the audio lasts {hours:.1f} hours or more; "
                f"the limit is {MAX_TURN_HOURS} hours a turn"
            )

    def _hold(self, samples: Samples) -> None:
        self._held.append(samples)
        self._held_size += len(samples)

    def _drain_resampler(self) -> None:
        if self._resampler is not None:
            self._hold(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))
            self._resampler = None

    def _full_windows(self) -> Iterator[Samples]:
        while self._held_size > self._size:
            held = np.concatenate(self._held)
            cut = quietest_point(held, self._rate, self._size // 2, self._size)
            self._held, self._held_size = [held[cut:]], len(held) - cut
            yield held[:cut]


def quietest_point(samples: Samples, rate: int, start: int, stop: int) -> int:
    """The middle of the quietest quarter second in a range: a pause, if there is one."""
    part, size = samples[start:stop], int(rate * _FRAME_SECONDS)
    frames = part[: len(part) // size * size].reshape(-1, size)
    levels = np.convolve(frames.std(axis=1), np.ones(_PAUSE_FRAMES), "valid")
    latest = len(levels) - 1 - int(levels[::-1].argmin())
    return start + (latest + _PAUSE_FRAMES // 2) * size


class _ForwardFile(soundfile.SoundFile):
    # soundfile otherwise seeks after every read, which garbles MP3 and fails in a streamed FLAC.
    def seekable(self) -> bool:
        return False


def _ogg_links(data: bytes) -> Iterator[bytes]:
    """Ogg streams may follow one another in a file, and libsndfile reads only the first."""
    start = 0
    while data.startswith(b"OggS") and (end := data.find(b"OggS\0\2", start + 1)) > 0:
        yield data[start:end]
        start = end
    yield data[start:]


def _with_wav_length(data: bytes) -> bytes:
    """A WAV written to a pipe may claim no samples. Claim too many, which libsndfile corrects."""
    if not (data.startswith(b"RIFF") and data[8:12] == b"WAVE"):
        return data
    at = 12
    for _ in range(64):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        if data[at : at + 4] == b"data":
            return data if size else data[: at + 4] + b"\xff\xff\xff\xff" + data[at + 8 :]
        at += 8 + size + size % 2
    return data


def _with_mp3_length(data: bytes) -> bytes:
    """Gives an MP3 that does not state its length a first frame that overstates it.

    libsndfile otherwise guesses from the first frame's bit rate, and stops reading at its guess.
    """
    at = 0
    if data.startswith(b"ID3"):
        at = 10 + sum(
            byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0), strict=False)
        )
    head = data[at : at + 48]
    if not re.match(rb"(?s)\xff[\xe2\xe3\xf2\xf3\xfa\xfb]..", head) or head[2] & 0x0C == 0x0C:
        return data
    if b"Xing" in head or b"Info" in head:
        return data
    mpeg1, mono = bool(head[1] & 0x08), head[3] >> 6 == 3
    rate = (44100, 48000, 32000)[head[2] >> 2 & 3] // (1 if mpeg1 else 2 if head[1] & 0x10 else 4)
    # No checksum, no padding, and bit rate index 5: 64 kbit/s in MPEG-1, else 40.
    header = bytes([0xFF, head[1] | 1, 0x50 | head[2] & 0x0C, head[3]])
    size = (144 * 64_000 if mpeg1 else 72 * 40_000) // rate
    side_info = bytes((17 if mono else 32) if mpeg1 else (9 if mono else 17))
    frame = header + side_info + b"Xing\0\0\0\1" + len(data).to_bytes(4, "big")
    return frame.ljust(size, b"\0") + data[at:]
