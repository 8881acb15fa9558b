"""The hub's handle on one front's process."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stagemesh.pipeline.spec import Pipeline
from stagemesh.process.children import Child, packed
from stagemesh.telemetry import metrics
from stagemesh_coordinator.multiprocess.line import Line

log = logging.getLogger(__name__)

_MODULE = "stagemesh_coordinator.multiprocess.front"
_ANSWER_SECONDS = 1
# Questions in a row without an answer. The kernel would go on giving it its share of the clients.
_MOST_UNANSWERED = 20
_REST_SECONDS = 0.5


class Seat:
    def __init__(
        self,
        number: int,
        pipelines: Sequence[Pipeline],
        settings: dict[str, Any],
        on_report: Callable[[], None],
    ) -> None:
        self._on_report = on_report
        self.number, self.title = number, f"coordinator-{number}"
        # Whether it has got far enough to answer.
        self.has_started = False
        # What it last held for clients, in all and for the one with the most.
        self.held = self.largest = 0
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            near, far = [], []
            for _ in range(2):
                one, other = socket.socketpair()
                near.append(ours.enter_context(one))
                far.append(theirs.enter_context(other).fileno())
            own = {"seat": number, "title": self.title, "lines": far}
            settings = settings | own | {"others": list(map(packed, pipelines[1:]))}
            shared: list[Any] = [settings["board"], *far]
            self.child = Child(_MODULE, self.title, pipelines[0], settings, {}, shared)
            ours.pop_all()
        self.line, self.blocking = map(Line, near)
        self.line.serve(self.take_report)

    def take_report(self, counted: list[Any], held: int, largest: int) -> None:
        self.has_started, self.held, self.largest = True, held, largest
        for tally, each in zip(metrics.TALLIES, counted, strict=True):
            tally.take_over(each)
        self._on_report()

    async def ask_briefly(self, name: str, *arguments: Any) -> bool:
        """Whether it has done that in time. Either way it will."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self.line.ask(name, *arguments)
                return True
        return False

    async def watch(self) -> None:
        """Never returns. Has it report, and kills it if it has stopped answering."""
        unanswered = 0
        while True:
            if not self.has_started or await self.ask_briefly("report"):
                unanswered = 0
                await asyncio.sleep(_REST_SECONDS)
            elif (unanswered := unanswered + 1) == _MOST_UNANSWERED:
                log.warning("killing %s, which has stopped answering", self.title)
                self.child.process.kill()


async def survey(seats: Iterable[Seat]) -> None:
    """Brings the metrics up to date, and what each front holds."""
    await asyncio.gather(*(each.ask_briefly("report") for each in seats if each.has_started))
