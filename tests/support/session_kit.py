"""A session alone: stages that only sleep, on a clock that jumps to whatever is due next."""

import asyncio
import contextlib
import functools
import selectors
import uuid
from dataclasses import replace
from unittest import mock

from stagemesh import Audio
from stagemesh.pipeline.spec import Limits
from stagemesh.telemetry import metrics
from stagemesh_coordinator.live import events, microphone
from stagemesh_coordinator.live.items import Item, seconds_of
from stagemesh_coordinator.live.recording import LiveRecorder
from stagemesh_coordinator.live.session import Session
from stagemesh_coordinator.live.settings import Settings
from stagemesh_coordinator.live.stages import Outcome, Said
from stagemesh_coordinator.tasks.errors import ApiError

RATE = 8000
FRAME_MS = 20
FRAME_BYTES = 2 * RATE * FRAME_MS // 1000
PAUSE_MS = 80
HEARING_SECONDS, THINKING_SECONDS, WRITING_SECONDS, WORD_SECONDS = 0.1, 0.2, 0.05, 0.5
ANSWER = "one two three four five six"


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and nothing is due"
        self.now += timeout
        return []


def on_fake_clock(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        selector = _JumpingSelector()
        loop = asyncio.SelectorEventLoop(selector)
        loop.time = lambda: selector.now
        with (
            # The detector gets each frame as it comes, so that the tests' times are exact.
            mock.patch.object(microphone, "_LEAST_CHUNK_MS", 40),
            asyncio.Runner(loop_factory=lambda: loop) as runner,
        ):
            runner.run(test(*args, **kwargs))

    return run


def sound(letter, ms):
    """Speech is the byte of a letter over and over, and silence is "\\0"."""
    return Audio(pcm=letter.encode() * (2 * RATE * ms // 1000), sample_rate=RATE)


def letters(audio):
    return "".join(dict.fromkeys(audio.pcm.decode().replace("\0", "")))


class FakeStages:
    def __init__(self):
        self.hears, self.hears_earlier_turns = False, True
        self.prompts, self.replies, self.heard = [], [], []
        self.running = 0
        # Each is raised once, by the next request of its kind.
        self.errors = {"transcribe": [], "prompt": [], "answer": []}
        self.detector_error = None
        self.text, self.calls, self.says_its_text = ANSWER, 0, True
        # The voice stops after this many words.
        self.most_spoken = 10**6
        # In messages. Those who have a bad picture are refused.
        self.context = 10**6

    def check(self, settings):
        if settings.reply and "bad" in settings.reply.options:
            raise ApiError("no", "bad")

    def check_item(self, item):
        pass

    @contextlib.contextmanager
    def _request(self):
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1

    def _check_detector(self):
        if self.detector_error:
            raise self.detector_error

    async def detect(self, detection, sound, report):
        self._check_detector()
        at, rest, state, stopped = 0, b"", "quiet", 0
        with self._request():
            async for audio in sound:
                self._check_detector()
                rest += audio.pcm
                while len(rest) >= FRAME_BYTES:
                    is_loud = rest[0] and detection.threshold < 1
                    rest, at = rest[FRAME_BYTES:], at + FRAME_MS
                    if is_loud:
                        if state != "speech":
                            report(state := "speech", at - FRAME_MS)
                        stopped = at
                    elif state == "speech" and at - stopped >= PAUSE_MS:
                        report(state := "pause", stopped)
                    elif state == "pause" and at - stopped >= detection.silence_ms:
                        state = "quiet"
                        report("end", at)
                    elif state == "quiet" and at % 2000 == 0:
                        report("quiet", at)

    async def transcribe(self, audio, fields):
        with self._request():
            self.heard.append(audio)
            await asyncio.sleep(HEARING_SECONDS)
            if errors := self.errors["transcribe"]:
                raise errors.pop()
            return letters(audio).replace("#", "") + fields.get("language", "")

    async def answer(self, messages, reply, receive, take_text):
        self.prompts.append([_shown(each) for each in messages])
        self.replies.append(reply)
        with self._request():
            if errors := self.errors["prompt"]:
                raise errors.pop()
            if len(messages) > self.context or any("huge" in each.text for each in messages):
                raise ApiError("the prompt has many tokens, but the context holds few")
            if any(getattr(part, "data", b"") == b"bad" for m in messages for part in m.parts):
                raise ApiError("the picture is damaged", "image")
            await asyncio.sleep(THINKING_SECONDS)
            for number in range(self.calls):
                await receive(Said(calls=[Item("call", ["{}"], call_id=f"c{number}", name="f")]))
            words = self.text.split()
            for at, word in enumerate(words):
                if not take_text(text := " " * bool(at) + word):
                    await receive(Said(text=text))
                await asyncio.sleep(WRITING_SECONDS)
                if reply.spoken and at < self.most_spoken:
                    audio = sound("~", int(WORD_SECONDS * 1000))
                    await receive(Said(audio=audio, audio_text=word * self.says_its_text))
                if at == 1 and (errors := self.errors["answer"]):
                    raise errors.pop()
            usage, is_cut = events.Usage(len(messages), 1), len(words) > self.most_spoken
            return Outcome(usage, context_tokens=self.context, is_speech_cut=is_cut)


def _shown(message):
    parts = [
        f"<{letters(part)}>" if isinstance(part, Audio) else getattr(part, "data", part)
        for part in message.parts
    ]
    calls = [each["id"] for each in message.extra.get("tool_calls", ())]
    return " ".join(map(str, [f"{message.role}:", *parts, *calls]))


class Call:
    """The caller's end. `log` has each event with its time."""

    def __init__(self, limits, settings):
        self.stages, self.log, self.label = FakeStages(), [], uuid.uuid4().hex
        self.session = Session("test", self.stages, settings, limits, LiveRecorder(self.label))
        self.reads = asyncio.Event()
        self.reads.set()
        self.hung_up = asyncio.Event()
        self.served = asyncio.create_task(self.session.serve(self.hung_up.wait(), self._write))

    async def _write(self, event):
        await self.reads.wait()
        self.log.append((asyncio.get_running_loop().time(), event))

    async def say(self, letter, ms):
        """In real time."""
        for _ in range(ms // 40):
            await asyncio.sleep(0.04)
            self.session.append(sound(letter, 40))
            await self.session.ready()
        await asyncio.sleep(0.001)

    async def quiet(self, ms):
        await self.say("\0", ms)

    async def ask(self, letter, then_ms=5000):
        await self.say(letter, 400)
        await self.quiet(then_ms)

    async def type(self, *parts, seconds=5):
        self.session.add(Item("user", list(parts)))
        self.session.respond()
        await asyncio.sleep(seconds)

    def change(self, **settings):
        self.session.update(replace(self.session.settings, **settings))

    def got(self, kind):
        return [event for _, event in self.log if isinstance(event, kind)]

    def time_of(self, kind):
        return next(at for at, event in self.log if isinstance(event, kind))

    def kinds(self):
        """Less the pieces of an answer."""
        names = (type(event).__name__ for _, event in self.log)
        return [name for name in names if name not in ("Text", "Speech")]

    def statuses(self):
        return [each.status for each in self.got(events.AnswerEnded)]

    def speech_seconds(self):
        return sum(seconds_of(each.audio) for each in self.got(events.Speech))

    def metric(self, name, **labels):
        labels["pipeline"] = self.label
        return metrics.COORDINATOR.get_sample_value(f"stagemesh_live_{name}", labels)


@contextlib.asynccontextmanager
async def calling(limits=None, **settings):
    """After hanging up, no request and no task is left."""
    call = Call(limits or Limits(), Settings(**settings))
    yield call
    ended_by_itself = call.served.done()
    call.hung_up.set()
    assert await call.served is None or ended_by_itself
    await asyncio.sleep(0.001)
    assert not call.stages.running
    assert asyncio.all_tasks() == {asyncio.current_task()}
