"""This machine's microphone and speaker, through PortAudio."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

from stagemesh.media import Audio
from stagemesh_coordinator.cli.options import UsageError

_BLOCKS_A_SECOND = 50
_RATES = (8000, 48000)
# How long a room still sounds after the speaker has stopped.
_ECHO_SECONDS = 0.3
_LOST_SECONDS = 10


class DeviceLost(Exception):
    pass


class Microphone:
    def __init__(self, device: str | None) -> None:
        self._blocks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.stream = _open("input", device, lambda block, *_: self._blocks.put(bytes(block)))

    def read(self) -> Audio:
        try:
            pcm = self._blocks.get(timeout=_LOST_SECONDS)
        except queue.Empty:
            raise DeviceLost(f"the microphone has sent nothing for {_LOST_SECONDS} s") from None
        return Audio(pcm=pcm, sample_rate=round(self.stream.samplerate))


class Speaker:
    """Plays answers in their order, and knows how much of each has been heard."""

    def __init__(self, device: str | None) -> None:
        self._soxr = _imported("soxr")
        self._lock = threading.Lock()
        self._waiting: deque[tuple[str, memoryview]] = deque()
        self._played_bytes: Counter[str] = Counter()
        self._sounded_at = -np.inf
        # The answer whose sound is still coming.
        self._item_id = ""
        self._resampler: Any = None
        self._source_rate = 0
        self.stream = _open("output", device, self._fill)
        self._rate, self._latency = round(self.stream.samplerate), self.stream.latency

    @property
    def is_audible(self) -> bool:
        echoes = time.monotonic() < self._sounded_at + self._latency + _ECHO_SECONDS
        return bool(self._item_id or self._waiting) or echoes

    def play(self, item_id: str, audio: Audio) -> None:
        if (item_id, audio.sample_rate) != (self._item_id, self._source_rate):
            self.end_answer()
            self._item_id, self._source_rate = item_id, audio.sample_rate
            self._resampler = self._soxr.ResampleStream(audio.sample_rate, self._rate, 1)
        self._add(self._resampler.resample_chunk(audio.samples()))

    def end_answer(self) -> None:
        if self._item_id:
            self._add(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))
            self._item_id = ""

    def stop(self) -> dict[str, int]:
        """The milliseconds that were heard of each answer which this cuts short."""
        with self._lock:
            cut = [item_id for item_id, _ in self._waiting] + [self._item_id]
            played, self._played_bytes = self._played_bytes, Counter()
            self._waiting.clear()
        self._item_id = ""
        return {each: played[each] * 500 // self._rate for each in cut if each}

    def _add(self, samples: Any) -> None:
        if pcm := Audio.from_samples(samples, self._rate).pcm:
            with self._lock:
                self._waiting.append((self._item_id, memoryview(pcm)))

    def _fill(self, block: Any, *_: object) -> None:
        sound = bytearray()
        with self._lock:
            while self._waiting and (room := len(block) - len(sound)):
                item_id, pcm = self._waiting.popleft()
                sound += pcm[:room]
                self._played_bytes[item_id] += len(pcm[:room])
                if len(pcm) > room:
                    self._waiting.appendleft((item_id, pcm[room:]))
        if sound:
            self._sounded_at = time.monotonic()
        block[:] = sound.ljust(len(block), b"\0")


@contextlib.contextmanager
def opened(input: str | None, output: str | None) -> Iterator[tuple[Microphone, Speaker]]:
    """Their streams have yet to be started."""
    microphone = Microphone(input)
    with contextlib.closing(microphone.stream):
        speaker = Speaker(output)
        with contextlib.closing(speaker.stream):
            yield microphone, speaker


def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise UsageError(f"talk needs {name}: `pip install 'stagemesh[talk]'`") from None
    except OSError as error:
        raise UsageError(f"{error}; on Debian or Ubuntu, `apt install libportaudio2`") from None


def _open(kind: str, name: str | None, callback: Any) -> Any:
    sounddevice = _imported("sounddevice")
    what = "microphone" if kind == "input" else "speaker"
    devices = [each for each in sounddevice.query_devices() if each[f"max_{kind}_channels"]]
    if not devices:
        raise UsageError(f"this machine has no {what}; the console's call button uses a browser's")
    try:
        device = sounddevice.query_devices(int(name) if name and name.isdecimal() else name, kind)
        rate = int(np.clip(device["default_samplerate"], *_RATES))
        stream = sounddevice.RawInputStream if kind == "input" else sounddevice.RawOutputStream
        return stream(
            rate, rate // _BLOCKS_A_SECOND, device["index"], 1, "int16", callback=callback
        )
    except (sounddevice.PortAudioError, ValueError, OverflowError) as error:
        choices = ", ".join(f"{each['index']} ({each['name']})" for each in devices)
        message = f"cannot open the {what}: {error}; --{kind}-device takes {choices}"
        raise UsageError(message) from None
