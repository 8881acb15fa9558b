"""The metrics of one pipeline's live sessions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import get_args

from stagemesh.telemetry import metrics
from stagemesh_coordinator.live.events import Status

_PARTS = ("detection", "transcription", "text", "speech")


class LiveRecorder:
    def __init__(self, label: str) -> None:
        self._label = label
        self.sessions = metrics.LIVE_SESSIONS.labels(label)
        # At 0, so that rate() sees their first increase.
        metrics.LIVE_INTERRUPTIONS.totals[(label,)] += 0
        metrics.LIVE_FIRST_SOUND.declare((label,))
        for status in get_args(Status):
            metrics.LIVE_ANSWERS.totals[label, status] += 0
        for outcome in ("used", "dropped"):
            metrics.LIVE_EARLY_STARTS.totals[label, outcome] += 0
        for part in _PARTS:
            metrics.LIVE_WAIT.declare((label, part))

    def answer(self, status: Status) -> None:
        metrics.LIVE_ANSWERS.totals[self._label, status] += 1

    def interruption(self) -> None:
        metrics.LIVE_INTERRUPTIONS.totals[(self._label,)] += 1

    def early_start(self, is_used: bool) -> None:
        metrics.LIVE_EARLY_STARTS.totals[self._label, "used" if is_used else "dropped"] += 1

    def first_sound(self, times: Sequence[float]) -> None:
        """`times` has the end of speech, and the end of each part. Work done early costs none."""
        times = list(accumulate(times, max))
        metrics.LIVE_FIRST_SOUND.observe(times[-1] - times[0], (self._label,))
        for part, (start, end) in zip(_PARTS, pairwise(times), strict=True):
            metrics.LIVE_WAIT.observe(end - start, (self._label, part))
