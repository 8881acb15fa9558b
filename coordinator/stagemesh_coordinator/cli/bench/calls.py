"""Callers who hold live calls: they speak into an open microphone, listen, and speak again."""

from __future__ import annotations

import asyncio
import contextlib
import io
import random
import time
from dataclasses import replace

from grpc import StatusCode

from stagemesh.client.calls import AsyncCall
from stagemesh.errors import MeshError
from stagemesh.media import Audio
from stagemesh_coordinator.cli.bench.callers import Load
from stagemesh_coordinator.cli.bench.listening import Answer, Window, sleep_until
from stagemesh_coordinator.cli.bench.questions import Question

_CHUNK_SECONDS = 0.04
_OPENING_SECONDS = 1.0
# Between the end of an answer and the next question.
_PAUSE_SECONDS = (0.3, 1.0)


class _Microphone:
    """Sends each piece when it would have been recorded, and silence between questions."""

    def __init__(self, rate: int) -> None:
        self._rate, self._speech = rate, io.BytesIO()
        self._recorded_until = time.monotonic()

    def say(self, pcm: bytes) -> float:
        """Gives the time at which it will have been said."""
        self._speech = io.BytesIO(pcm)
        return self._recorded_until + len(pcm) / (2 * self._rate)

    async def run(self, call: AsyncCall) -> None:
        size = 2 * round(self._rate * _CHUNK_SECONDS)
        with contextlib.suppress(MeshError):  # The call's reader learns why.
            while True:
                pcm = self._speech.read(size).ljust(size, b"\0")
                self._recorded_until += size / (2 * self._rate)
                await sleep_until(self._recorded_until)
                await call.send(Audio(pcm=pcm, sample_rate=self._rate))


async def calls(load: Load, count: int) -> Window:
    """Holds `count` calls. An answer counts if its question ends in the window."""
    ramp = load.mean_seconds if load.ramp is None else load.ramp
    begin = time.monotonic() + _OPENING_SECONDS
    window = Window(begin + ramp, begin + ramp + load.seconds)
    async with window.running() as start:
        for number in range(count):
            start(_hold(load, window, random.Random(f"{load.seed} {count} {number}")))
        await load.follow(window)
        # A call that has hung since the ramp asked nothing in the window, and must not vanish.
        for answer in [each for each in window.answers if each.due < window.start]:
            if not (answer.is_whole or answer.error or answer.plays_until > window.start):
                error = MeshError(StatusCode.DEADLINE_EXCEEDED, "an answer of the ramp never ended")
                window.answers.append(Answer(window.start, error=error))
    await load.drain()
    return window


async def _hold(load: Load, window: Window, chance: random.Random) -> None:
    questions, answer = load.questions, None
    assert questions.speech is not None
    await asyncio.sleep(chance.uniform(0, _OPENING_SECONDS))
    # First questions end evenly over the time that a turn takes, as later ones will.
    shortest, longest = questions.question_seconds
    turn_seconds = (shortest + longest + sum(_PAUSE_SECONDS)) / 2 + load.mean_seconds
    left = shortest + chance.uniform(0, turn_seconds)
    seconds = min(chance.uniform(shortest, longest), left)
    question = replace(questions, question_seconds=(seconds, seconds)).make(chance)
    speak_at = time.monotonic() + left - seconds
    try:
        async with load.client.call(model=load.request.get("model", "")) as call:
            microphone = _Microphone(questions.speech.rate)
            sending = asyncio.create_task(microphone.run(call))
            try:
                while True:
                    await sleep_until(speak_at)
                    window.answers.append(answer := await _speak(call, microphone, question))
                    await _listen(call, answer)
                    question = questions.make(chance)
                    speak_at = max(answer.plays_until, time.monotonic())
                    speak_at += chance.uniform(*_PAUSE_SECONDS)
            finally:
                sending.cancel()
    except MeshError as error:
        if answer and not answer.is_whole:
            answer.error = error
        # A call that is refused or lost at any time is one fewer in the window.
        if answer not in window.judged or (answer and answer.is_whole):
            window.answers.append(Answer(window.start, error=error))


async def _speak(call: AsyncCall, microphone: _Microphone, question: Question) -> Answer:
    await call.update(params=question.params)
    if shown := [each.image or each.text for each in question.inputs if not each.audio]:
        await call.add(*shown)
    pcm = b"".join(each.audio.pcm for each in question.inputs if each.audio)
    return Answer(microphone.say(pcm), question.params)


async def _listen(call: AsyncCall, answer: Answer) -> None:
    """A detector may end a turn in the middle of the question. What comes of that is ignored."""
    async for event in call:
        now = time.monotonic()
        if event.kind == "problem" and event.error:
            raise event.error
        if event.kind == "speech_stopped":
            answer.decided = now
        elif event.kind == "speech_started":
            answer.decided = None
        elif answer.decided is None or now < answer.due:
            continue
        elif event.audio:
            answer.hear(event.audio)
        elif event.kind == "answer_ended" and event.status != "cancelled":
            if event.error:
                answer.error = event.error
            else:
                answer.end()
            return
    raise MeshError(StatusCode.UNAVAILABLE, "the mesh ended the call")
