"""How much sound a turn should start with, so that its listener lasts until more comes."""

from __future__ import annotations

import math

# As long as a crowd that arrives just after the first chunk can hold up the second.
_LEAST_SECONDS = 0.1
# A slow start foretells slow frames.
_SHARE_OF_WAIT = 0.4
# The next listener may fall this many times further behind than the last ones did.
_MARGIN = 1.25
_MEMORY_SECONDS = 10.0


class FirstChunk:
    """Learns from the turns that have just begun. A turn never starts with more than `most`."""

    def __init__(self, most: float) -> None:
        self._most = most
        self._lag, self._noted_at = 0.0, -math.inf

    def seconds(self, waited: float, now: float) -> float:
        wanted = max(_LEAST_SECONDS, _SHARE_OF_WAIT * waited, _MARGIN * self._recent_lag(now))
        return min(wanted, self._most)

    def note(self, lag: float, now: float) -> None:
        """`lag` is how much of its first chunk a listener had used up when a later one came."""
        self._lag, self._noted_at = max(self._recent_lag(now), min(lag, self._most)), now

    def _recent_lag(self, now: float) -> float:
        return self._lag * math.exp((self._noted_at - now) / _MEMORY_SECONDS)
