"""Whether a stage's audio leaves in time for a listener who starts playing at once."""

from __future__ import annotations

import time

from stagemesh.media import Audio


class Playback:
    __slots__ = ("_runs_out_at", "_turn", "seconds", "underruns")

    def __init__(self) -> None:
        self.seconds = 0.0
        self.underruns = 0
        self._turn = -1
        self._runs_out_at = 0.0

    def add(self, audio: Audio, turn: int) -> float | None:
        """Gives how long the listener can now play on, or None if this was no PCM."""
        size = len(audio.pcm)
        if not size or not audio.sample_rate:
            return None
        now = time.monotonic()
        if turn != self._turn:
            self._turn, self._runs_out_at = turn, now
        elif now > self._runs_out_at:
            self.underruns += 1
            self._runs_out_at = now  # The listener waited, and plays on from here.
        seconds = size / (2 * (audio.channels or 1) * audio.sample_rate)
        self.seconds += seconds
        self._runs_out_at += seconds
        return self._runs_out_at - now
