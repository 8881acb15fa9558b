"""How much sound a turn should start with, so that its listener lasts until more comes."""

from __future__ import annotations

import math
from collections import deque

# For the prompts of a crowd that arrives just after the first chunk, which nothing foretells.
LEAST_SECONDS = 0.1
# A slow start foretells slow frames.
_SHARE_OF_WAIT = 0.4
# The worst lags may be their own clients' doing, so the rest count, with a margin.
_WORST_SHARE, _MARGIN = 0.1, 2
_RECENT_TURNS, _RECENT_SECONDS = 200, 10.0


class FirstChunk:
    """Learns from the turns that have just begun. `longest` is the most that a chunk can cover."""

    def __init__(self, least: float, longest: float) -> None:
        self._least, self._longest = least, longest
        self._lags: deque[tuple[float, float]] = deque(maxlen=_RECENT_TURNS)

    def seconds(self, waited: float, now: float) -> float:
        lags = sorted((lag for at, lag in self._lags if now - at < _RECENT_SECONDS), reverse=True)
        usual = max(lags[math.ceil(_WORST_SHARE * len(lags)) :], default=0.0)
        # A stall may hit fewer turns than that. Two listeners are a sign of one, unless no first
        # chunk could have saved them.
        rare = max([lag for lag in lags if lag <= self._longest][1:], default=0.0)
        return max(self._least, _SHARE_OF_WAIT * waited, _MARGIN * usual, rare)

    def note(self, lag: float, now: float) -> None:
        """`lag` is the most of its first chunk that a listener used up before the next few came."""
        self._lags.append((now, lag))
