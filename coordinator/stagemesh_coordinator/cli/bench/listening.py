"""An answer as its caller hears it, and the stretch of time in which answers count."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from grpc import StatusCode

from stagemesh.errors import MeshError
from stagemesh.media import Audio
from stagemesh.telemetry.playback import Playback
from stagemesh.v1.mesh_pb2 import Summary

_TICK_SECONDS = 0.01


@dataclass(eq=False)
class Answer:
    """Times are `time.monotonic()`. `due` is when its question was to be sent, or to end."""

    due: float
    params: dict[str, dict[str, Any]] = field(default_factory=dict)
    # In a live call, when the caller was told that its turn was over.
    decided: float | None = None
    first_sound: float | None = None
    # When each piece came, when it began to play, and its seconds.
    pieces: list[tuple[float, float, float]] = field(default_factory=list)
    playback: Playback = field(default_factory=Playback)
    # When it last ran dry.
    dry_at: float = -math.inf
    is_whole: bool = False
    error: MeshError | None = None
    summary: Summary | None = None

    def hear(self, audio: Audio, turn: int = 0) -> None:
        now, before, gaps = time.monotonic(), self.playback.seconds, self.playback.underruns
        if (left := self.playback.add(audio, turn)) is not None:
            seconds = self.playback.seconds - before
            self.first_sound = self.first_sound or now
            self.dry_at = now if self.playback.underruns > gaps else self.dry_at
            self.pieces.append((now, now + left - seconds, seconds))

    def end(self) -> None:
        self.is_whole = bool(self.pieces)
        if not self.pieces:
            self.error = MeshError(StatusCode.FAILED_PRECONDITION, "the answer had no PCM sound")

    @property
    def plays_until(self) -> float:
        return sum(self.pieces[-1][1:]) if self.pieces else self.due

    @property
    def is_refused(self) -> bool:
        """A stage that runs out of memory has the same status, and has failed."""
        if self.error is None or self.error.stage or self.pieces:
            return False
        return self.error.code is StatusCode.RESOURCE_EXHAUSTED

    @property
    def ran_dry(self) -> bool:
        """Speech that a failure cuts off has broken up too."""
        return bool(self.playback.underruns or (self.error and self.pieces))

    @property
    def is_settled(self) -> bool:
        """Whether nothing that may yet happen could make it count for worse."""
        return self.is_whole or self.error is not None or self.ran_dry


@dataclass
class Window:
    """`answers` has those of the ramp and the tail too, which load the mesh."""

    start: float
    end: float
    answers: list[Answer] = field(default_factory=list)
    # How late each tick of our own event loop was.
    lateness: list[float] = field(default_factory=list)

    @property
    def counted(self) -> list[Answer]:
        return [each for each in self.answers if self.start <= each.due < self.end]

    @property
    def judged(self) -> list[Answer]:
        """Also those of the ramp that failed, or ran dry once the window had begun."""
        ramp = (each for each in self.answers if each.due < self.start and not each.is_refused)
        return [*self.counted, *(each for each in ramp if each.error or each.dry_at >= self.start)]

    async def settle(self, patience: float) -> None:
        """Waits for the counted answers. One that is silent for `patience` seconds has failed."""
        await sleep_until(self.end)
        while waiting := [each for each in self.counted if not each.is_settled]:
            for answer in waiting:
                if time.monotonic() > answer.plays_until + patience:
                    message = f"no sound came for {patience:g} s"
                    answer.error = MeshError(StatusCode.DEADLINE_EXCEEDED, message)
            await asyncio.sleep(0.05)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Callable[[Coroutine[Any, Any, Any]], object]]:
        """Gives a function that starts a task. Leaving cancels those that still run."""
        tasks = []
        async with asyncio.TaskGroup() as group:
            tasks.append(group.create_task(self._tick()))
            yield lambda work: tasks.append(group.create_task(work))
            for task in tasks:
                task.cancel()

    async def _tick(self) -> None:
        await sleep_until(self.start)
        while True:
            due = time.monotonic() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            self.lateness.append(max(0, time.monotonic() - due))


async def sleep_until(moment: float) -> None:
    # Whoever is behind its schedule must still let the others run.
    await asyncio.sleep(0)
    # A loop's timers may fire a little early.
    while (left := moment - time.monotonic()) > 0:
        await asyncio.sleep(max(left, 0.001))
