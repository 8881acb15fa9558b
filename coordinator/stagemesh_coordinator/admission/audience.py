"""The listeners whose sound is still being made, and whether it is made fast enough."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from stagemesh.urgency import NORMAL

# A stream should gain this much slack each second, until it has `_ENOUGH_SECONDS`.
_GAIN = 0.15
_ENOUGH_SECONDS = 0.5
# The share of the streams that may be behind.
_STRAGGLERS = 0.1
# The pace is a mean over about this long.
_PACE_SECONDS = 1.0
# After a silence the first chunks are taken to have needed this long, and not to have been free.
_FIRST_CHUNK_SECONDS = 0.2
# The pace below which nobody is added. Slack alone tells too late: stages that serve the most
# urgent first hide an overload until every listener's buffer is empty.
_LEAST_PACE = 1.25
# The pace of fewer streams says only when their last chunks came.
_CROWD = 8
# A busy stage is late. One that has left its listener dry for this long is stuck.
_STUCK_SECONDS = 3.0


def _never() -> bool:
    return False


@dataclass(eq=False, slots=True)
class Ticket:
    """One request for sound."""

    caller: int = 0
    priority: int = NORMAL
    # A turn of a live call that is under way.
    is_turn: bool = False
    # Whether its own client is holding it back, which says nothing of the stages.
    is_held: Callable[[], bool] = _never

    def is_judged(self) -> bool:
        return self.priority >= NORMAL and not self.is_held()


@dataclass(slots=True)
class _Stream:
    started_at: float
    runs_out_at: float


@dataclass(frozen=True, slots=True)
class Survey:
    judged: int = 0
    behind: int = 0
    # Seconds of sound that the average stream gets each second.
    pace: float = math.inf

    @property
    def room(self) -> float:
        """How many more streams could share what is being made now."""
        if self.behind > _STRAGGLERS * self.judged:
            return 0.0
        return self.judged * (self.pace / _LEAST_PACE - 1) if self.judged >= _CROWD else math.inf

    @property
    def is_full(self) -> bool:
        return self.room < 1

    @property
    def spare(self) -> float:
        """From 0 to 1: the share of the pace that the listeners could do without."""
        return 0.0 if self.is_full else 1 - _LEAST_PACE / max(self.pace, _LEAST_PACE)


class Audience:
    def __init__(self) -> None:
        self._streams: dict[Ticket, _Stream] = {}
        # Seconds of sound, which fade from the count as they age, as of `_heard_at`.
        self._made, self._heard_at = 0.0, -math.inf
        self._counted_since = -math.inf

    def __len__(self) -> int:
        return len(self._streams)

    def hear(self, ticket: Ticket, slack: float, now: float) -> float | None:
        """Notes a chunk. The result is the slack that was left before it, unless it is a first."""
        if (stream := self._streams.get(ticket)) is None:
            self._streams[ticket], left = _Stream(now, now + slack), None
        else:
            left, stream.runs_out_at = max(0.0, stream.runs_out_at - now), now + slack
        if ticket.is_judged():
            if not self._made or now - self._heard_at > _STUCK_SECONDS:
                self._made, self._heard_at = 0.0, now
                self._counted_since = now - _FIRST_CHUNK_SECONDS
            self._made *= _fading(now - self._heard_at)
            self._made, self._heard_at = self._made + max(0.0, slack - (left or 0.0)), now
        return left

    def remove(self, ticket: Ticket) -> bool:
        was_playing = self._streams.pop(ticket, None) is not None
        if not self._streams:
            self._made = 0.0
        return was_playing

    def survey(self, now: float) -> Survey:
        streams = [
            stream
            for ticket, stream in self._streams.items()
            if now - stream.runs_out_at < _STUCK_SECONDS and ticket.is_judged()
        ]
        if not streams:
            return Survey()
        behind = sum(
            each.runs_out_at - now < min(_GAIN * (now - each.started_at), _ENOUGH_SECONDS)
            for each in streams
        )
        seconds = _PACE_SECONDS * (1 - _fading(now - self._counted_since))
        throughput = self._made * _fading(now - self._heard_at) / seconds
        return Survey(len(streams), behind, throughput / len(streams))


def _fading(seconds: float) -> float:
    return math.exp(-seconds / _PACE_SECONDS)
