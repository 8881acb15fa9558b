"""How many tokens of prompts a step can take without making a listener run dry."""

from __future__ import annotations

import math

# The listener's sound must outlast this step, and as long again in the stages after it.
_MARGIN = 2
# A prompt is put off for at most this many times its own step, so that it too gets its turn.
_PATIENCE = 4


class Pace:
    """Learns what steps with prompts take, by the power of two of their tokens."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._put_off_at = math.inf

    def note(self, tokens: int, seconds: float) -> None:
        if tokens:
            # The mean of the two, so that one slow step does not hold up the prompts after it.
            size = tokens.bit_length()
            self._seconds[size] = (self._seconds.get(size, seconds) + seconds) / 2
            self._put_off_at = math.inf

    def allows(self, tokens: int, slack: float, now: float) -> bool:
        """`slack` is the least that any listener in the step has."""
        seconds = self._estimate(tokens.bit_length())
        if slack >= _MARGIN * seconds:
            return True
        self._put_off_at = min(self._put_off_at, now)
        return now - self._put_off_at > _PATIENCE * seconds

    def _estimate(self, size: int) -> float:
        """More tokens take no less time, and no more than in proportion."""
        bounds = (time * 2 ** max(0, size - known) for known, time in self._seconds.items())
        return self._seconds.get(size) or min(bounds, default=0)
