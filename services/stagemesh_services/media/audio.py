"""Turns audio as users have it into windows of mono samples. All of it blocks: use a thread."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from stagemesh import Audio
from stagemesh.errors import invalid
from stagemesh_services.media.joined import files_in
from stagemesh_services.media.mono import Mono, Samples, side_by_side
from stagemesh_services.media.recording import Recording

MAX_TURN_HOURS = 6
MIN_SAMPLE_RATE = 1_000
MAX_SAMPLE_RATE = 768_000
MAX_JOINED_FILES = 20_000
# Decoding goes block by block, so memory does not grow with the length of a recording.
_BLOCK_SAMPLES = 1 << 17
_FRAME_SECONDS = 0.03
_PAUSE_FRAMES = 8

_Blocks = Iterator[tuple[Samples, int]]


class Windows:
    """Collects one turn's audio as mono at `rate`, and cuts it at pauses into `seconds` or less."""

    def __init__(self, rate: int, seconds: float) -> None:
        self._rate = rate
        self._size = int(rate * seconds)
        self._heard_seconds = 0.0
        self._held: list[Samples] = []
        self._held_size = 0
        self._mono = Mono(rate)
        self._partial_frame = b""

    def feed(self, audio: Audio) -> Iterator[Samples]:
        """The windows that `audio` completes, decoded as they are asked for."""
        for block, rate in self._read_file(audio.file) if audio.file else self._read_pcm(audio):
            self._heard_seconds += len(block) / rate
            self._check_length(0)
            self._hold(self._mono.add(block, rate))
            yield from self._full_windows()

    def flush(self) -> list[Samples]:
        """The rest of the turn."""
        self._hold(self._mono.drain())
        windows = list(self._full_windows())
        if self._held_size:
            windows.append(np.concatenate(self._held))
        self._held, self._held_size = [], 0
        return windows

    def _read_pcm(self, audio: Audio) -> _Blocks:
        if not audio.pcm:
            return
        if audio.channels < 1:
            raise invalid(f"PCM audio needs at least one channel, got {audio.channels}", "audio")
        pcm = self._partial_frame + audio.pcm
        frames = len(pcm) // (2 * audio.channels)
        self._check_length(frames / _checked_rate(audio.sample_rate))
        self._partial_frame = pcm[frames * 2 * audio.channels :]
        samples = np.frombuffer(pcm, "<i2", frames * audio.channels).reshape(-1, audio.channels)
        step = max(1, _BLOCK_SAMPLES // audio.channels)
        for start in range(0, frames, step):
            yield samples[start : start + step] / np.float32(32768), audio.sample_rate

    def _read_file(self, data: bytes) -> _Blocks:
        for recording in self._survey(data):
            tracks = [
                ((block, _checked_rate(rate)) for block, rate in recording.blocks(track))
                for track in recording.tracks
            ]
            if len(tracks) == 1:
                yield from tracks[0]
            else:
                for block in side_by_side([Mono(self._rate).convert(each) for each in tracks]):
                    yield block, self._rate

    def _survey(self, data: bytes) -> list[Recording]:
        """All before any is decoded, so that no model works on what will be refused."""
        recordings: list[Recording] = []
        seconds = 0.0
        for file in files_in(data):
            if len(recordings) == MAX_JOINED_FILES:
                raise invalid(f"the audio is more than {MAX_JOINED_FILES} files joined", "audio")
            room = MAX_TURN_HOURS * 3600 - self._heard_seconds - seconds
            recordings.append(Recording.survey(file or data, room))
            seconds += recordings[-1].seconds
            self._check_length(seconds)
        return recordings

    def _check_length(self, coming_seconds: float) -> None:
        hours = (self._heard_seconds + coming_seconds) / 3600
        if hours > MAX_TURN_HOURS:
            raise invalid(
                f"the audio lasts {hours:.1f} hours or more; "
                f"the limit is {MAX_TURN_HOURS} hours a turn",
                "audio",
            )

    def _hold(self, samples: Samples) -> None:
        self._held.append(samples)
        self._held_size += len(samples)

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


def _checked_rate(rate: int) -> int:
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise invalid(
            f"the audio's sample rate is {rate} Hz; "
            f"it must be from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}",
            "audio",
        )
    return rate
