"""From the chance of speech in each step, to where speech starts, pauses and ends."""

from __future__ import annotations

from stagemesh_services.models.detector.silero import STEP_MS

# What happened, and where in the sound.
Event = tuple[str, int]

_PAUSE_MS = 64
# Longer than a click, and shorter than a "no".
_SHORTEST_SPEECH_MS = 96
# How often it says that nobody speaks, so that a call can drop that sound.
_QUIET_EVERY_MS = 2048
# Silero is never sure, so beyond these it would hear speech always, or never.
_LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = 0.1, 0.95


class Turns:
    """One stream's turns. When a pause has lasted long enough, its owner calls `end`."""

    def __init__(self, threshold: float) -> None:
        self._start_at = min(max(threshold, _LOWEST_THRESHOLD), _HIGHEST_THRESHOLD)
        # Lower, so that a chance which hovers around the threshold is not many pauses.
        self._stop_at = max(self._start_at - 0.15, self._start_at * 0.7)
        self.ms = 0
        # Where the open turn began, if there is one.
        self.began: int | None = None
        self._speaking = False
        self._stopped = 0
        # Where the last `end` or `quiet` was.
        self._settled = 0
        # How long the sound has disagreed with `_speaking`.
        self._doubt_ms = 0

    @property
    def quiet_ms(self) -> int:
        """How long the open turn has paused. It is 0 while a sound may yet prove to be speech."""
        is_paused = self.began is not None and not self._speaking and not self._doubt_ms
        return self.ms - self._stopped if is_paused else 0

    def step(self, chance: float) -> Event | None:
        self.ms += STEP_MS
        needed = self._stop_at if self._speaking or self._doubt_ms else self._start_at
        self._doubt_ms = 0 if (chance >= needed) == self._speaking else self._doubt_ms + STEP_MS
        if self._doubt_ms >= (_PAUSE_MS if self._speaking else _SHORTEST_SPEECH_MS):
            return self._change()
        if self.began is not None or self._doubt_ms or self.ms - self._settled < _QUIET_EVERY_MS:
            return None
        self._settled = self.ms
        return "quiet", self.ms

    def end(self) -> Event:
        self.began, self._settled = None, self.ms
        return "end", self.ms

    def close(self) -> list[Event]:
        """The sound is over, and so is a turn that was open."""
        events = [self._change()] if self._speaking else []
        return events if self.began is None else [*events, self.end()]

    def _change(self) -> Event:
        at, self._doubt_ms = self.ms - self._doubt_ms, 0
        self._speaking = not self._speaking
        if not self._speaking:
            self._stopped = at
            return "pause", at
        if self.began is None:
            self.began = at
        return "speech", at
