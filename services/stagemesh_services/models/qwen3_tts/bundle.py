"""Sends the frames of speech that is well ahead together: a chunk costs far more than a frame."""

from __future__ import annotations

import time

import numpy as np

from stagemesh import Chunk

_FRAME_SECONDS = 0.08
# With less sound than this sent ahead of its playback, each frame leaves at once.
_AHEAD_SECONDS = 0.5
_MOST_FRAMES = 8


class Bundle:
    """One utterance's steps that have not been sent."""

    def __init__(self) -> None:
        self._steps: list[Chunk] = []
        # When all that was sent will have been played.
        self._played_at = 0.0

    def add(self, step: Chunk, may_wait: bool) -> Chunk | None:
        """The chunk to send now, if any. With `may_wait`, another step is sure to come."""
        self._steps.append(step)
        now, is_plain = time.monotonic(), len(step.data) == 1 and "codes" in step.data
        is_ahead = self._played_at - now > _AHEAD_SECONDS
        if may_wait and is_plain and is_ahead and len(self._steps) < _MOST_FRAMES:
            return None
        steps, self._steps = self._steps, []
        codes = [each.data["codes"] for each in steps if "codes" in each.data]
        self._played_at = max(self._played_at, now) + _FRAME_SECONDS * len(codes)
        if len(steps) > 1:
            step.token_ids = [token for each in steps for token in each.token_ids]
            step.data = step.data | {"codes": np.concatenate(codes)}
        return step
