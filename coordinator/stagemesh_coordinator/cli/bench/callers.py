"""Callers who arrive at random, whether or not the mesh keeps up."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from stagemesh.client.aio import AsyncClient
from stagemesh.errors import MeshError
from stagemesh_coordinator.cli.bench.listening import Answer, Window, sleep_until
from stagemesh_coordinator.cli.bench.questions import Question, Questions

_FIRST_ANSWERS = 8
_MOST_DRAIN_SECONDS = 3
_AGAIN_SECONDS = 0.25


@dataclass(frozen=True)
class Load:
    client: AsyncClient
    questions: Questions
    # How long an answer plays.
    mean_seconds: float
    seconds: float
    # None chooses one that is long enough.
    ramp: float | None = None
    patience: float = 60
    seed: int = 0
    # More arguments of `generate`.
    request: Mapping[str, Any] = field(default_factory=dict)
    # Entered for as long as a window lasts.
    watch: Callable[[], contextlib.AbstractAsyncContextManager[Any]] = contextlib.nullcontext

    async def follow(self, window: Window) -> None:
        """Returns when the window is over and its answers are settled. Keep up the load so long."""
        await sleep_until(window.start)
        async with self.watch():
            await sleep_until(window.end)
        await window.settle(self.patience)

    async def drain(self) -> None:
        """Lets the stages drop what was cancelled, so that it does not burden the next window."""
        limit = time.monotonic() + _MOST_DRAIN_SECONDS
        while time.monotonic() < limit:
            stages = (await self.client.describe(model=self.request.get("model", ""))).stages
            if not any(each.active_requests for stage in stages for each in stage.replicas):
                return
            await asyncio.sleep(0.1)


async def ask(load: Load, question: Question, answer: Answer) -> None:
    answer.params, speaker = question.params, None
    try:
        stream = load.client.generate(question.inputs, params=question.params, **load.request)
        async with stream:
            async for chunk in stream:
                # A caller listens to one voice.
                if chunk.audio and chunk.audio.pcm and speaker in (None, chunk.source):
                    speaker = chunk.source
                    answer.hear(chunk.audio, chunk.turn)
        answer.summary = stream.summary
        answer.end()
    except MeshError as error:
        answer.error = error


async def learn_mean_seconds(load: Load) -> float:
    """Warms the mesh up, and raises the error of a question that can never succeed.

    Set lengths are checked too, since a model may stop before its limit.
    """
    questions, chance = load.questions, random.Random(f"warm-up {load.seed}")
    heard, asked = 0.0, 0.0
    for _ in range(2 if questions.lengths else _FIRST_ANSWERS):
        question, answer = questions.make(chance), Answer(time.monotonic())
        await ask(load, question, answer)
        if answer.error:
            raise answer.error
        heard += answer.playback.seconds
        asked += question.answer_seconds
    if questions.lengths:
        return heard / asked * sum(questions.answer_seconds) / 2
    return heard / _FIRST_ANSWERS


def arrivals(rate: float, ramp: float, seconds: float, chance: random.Random) -> Iterator[float]:
    """A Poisson process given its count in each stretch, so that luck offers no lighter load."""
    start = 0.0
    for length in itertools.chain([ramp], itertools.repeat(seconds)):
        count = max(round(rate * length), 1 if length else 0)
        yield from sorted(start + length * chance.random() for _ in range(count))
        start += length


def head_start(
    rate: float, ramp: float, lengths: tuple[float, float], chance: random.Random
) -> list[tuple[float, float]]:
    """Those who would have come before the ramp and would still be listening after it.

    Each comes during the ramp, and asks for the seconds that it would have left. So a ramp can be
    far shorter than an answer.
    """
    callers, reach = [], max(0, lengths[1] - ramp)
    for _ in range(round(rate * reach)):
        end = chance.uniform(*lengths) - chance.uniform(0, reach)
        if end > ramp:
            at = chance.uniform(0, 0.75 * ramp)
            callers.append((at, max(end - at, lengths[0])))
    return sorted(callers)


async def listeners(load: Load, count: float) -> Window:
    """Keeps `count` callers listening on average."""
    questions, rate = load.questions, count / load.mean_seconds
    ramp = load.ramp
    if ramp is None:
        ramp = load.mean_seconds * (0.5 if questions.lengths else 2)
    # Each level has its own lengths, which the levels before it have not warmed.
    times, early, asking = (random.Random(f"{load.seed} {count} {use}") for use in range(3))
    ahead = head_start(rate, ramp, questions.answer_seconds, early) if questions.lengths else []
    begin = time.monotonic() + 0.05
    window = Window(begin + ramp, begin + ramp + load.seconds)
    async with window.running() as start:

        async def arrive(at: float, question: Question) -> None:
            # Listed before it is due, so that a late loop cannot leave it out of the count.
            window.answers.append(answer := Answer(begin + at))
            await sleep_until(answer.due)
            start(insist(question, answer))

        async def insist(question: Question, answer: Answer) -> None:
            """The ramp's callers come faster than later ones, and the window needs them all."""
            await ask(load, question, answer)
            while answer.is_refused and time.monotonic() + _AGAIN_SECONDS < window.start:
                await asyncio.sleep(_AGAIN_SECONDS)
                window.answers.append(answer := Answer(answer.due))
                await ask(load, question, answer)

        async def come_early() -> None:
            for at, seconds in ahead:
                await arrive(at, questions.make(early, seconds))

        async def come() -> None:
            for at in arrivals(rate, ramp, load.seconds, times):
                await arrive(at, questions.make(asking))

        start(come_early())
        start(come())
        await load.follow(window)
    await load.drain()
    return window
