"""When a pause is the end of a turn."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from stagemesh_services.models.detector.features import SAMPLES
from stagemesh_services.models.detector.silero import CONTEXT, STEP, STEP_MS, Floats
from stagemesh_services.models.detector.smart_turn import SmartTurn
from stagemesh_services.models.detector.turns import Turns

_ASK_AFTER_MS = 192
# Silero marks a start a little late.
_LEAD_MS = 320


class Ending:
    """One stream's rule: `silence_ms`, unless it is `semantic` and Smart Turn has a verdict."""

    def __init__(self, params: dict[str, Any], judge: SmartTurn) -> None:
        self._params, self._judge = params, judge
        self._steps: deque[Floats] = deque(maxlen=SAMPLES // STEP)
        # The pause that was last judged, by where it began, and the silence that it needs.
        self._verdict = (-1, 0)
        if params["semantic"]:
            judge.prepare()

    def hear(self, run: Floats, step: int) -> None:
        if self._params["semantic"]:
            start = CONTEXT + step * STEP
            self._steps.append(run[start : start + STEP])

    async def is_due(self, turns: Turns) -> bool:
        """For a turn that has paused. The stream waits, so events depend only on the sound."""
        quiet = turns.quiet_ms
        if not self._params["semantic"]:
            return quiet >= self._params["silence_ms"]
        if quiet < _ASK_AFTER_MS:
            return False
        if self._verdict[0] != turns.ms - quiet:
            self._verdict = (turns.ms - quiet, await self._silence_needed(turns))
        return quiet >= self._verdict[1]

    async def _silence_needed(self, turns: Turns) -> int:
        assert turns.began is not None
        count = (turns.ms - turns.began + _LEAD_MS) // STEP_MS
        has_finished = await self._judge.has_finished(np.concatenate(list(self._steps)[-count:]))
        if has_finished is None:
            return self._params["silence_ms"]
        return 0 if has_finished else self._params["max_silence_ms"]
