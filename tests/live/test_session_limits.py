"""A session's limits, its memory and its end, whatever the caller does."""

import asyncio
import contextlib
import gc
import random
import tracemalloc
from dataclasses import replace

import pytest

from session_kit import calling, on_fake_clock, sound
from stagemesh import Image
from stagemesh.pipeline.spec import Limits
from stagemesh_coordinator.live import events, items, outbox
from stagemesh_coordinator.live.items import Item
from stagemesh_coordinator.live.settings import Detection
from stagemesh_coordinator.tasks.errors import ApiError


@on_fake_clock
async def test_items_have_limits(monkeypatch):
    monkeypatch.setattr(items, "MAX_ITEMS", 4)
    monkeypatch.setattr(items, "MAX_HISTORY_MIB", 1)
    async with calling() as call:
        session = call.session
        session.add(Item("system", ["rules"]))
        for number in range(5):
            session.add(Item("user", [Image(bytes(400_000)), str(number)], str(number)))
        assert [session.get(each).size for each in "234"] == [1, 400_001, 400_001]
        with pytest.raises(ApiError, match="no item"):
            session.get("1")
        with pytest.raises(ApiError, match="'input' is over the limit of 4 items"):
            session.respond(items=[Item("user", ["x"]) for _ in range(5)])
        call.change(retention=None)
        await call.say("a", 200)
        for refused in (lambda: session.add(Item("user", ["x"])), session.commit, session.respond):
            with pytest.raises(ApiError, match="limit of 4 items"):
                refused()
        await call.quiet(1000)
        assert "limit of 4 items" in call.got(events.Problem)[0].error.message
        assert [each.item_id for each in call.got(events.Deleted)] == ["0", "1"]
        assert not call.got(events.Committed) and not call.statuses()
        with pytest.raises(ApiError, match="32 MiB and 64 parts"):
            session.add(Item("user", ["x"] * 65))


@pytest.mark.parametrize(
    ("quiet_ms", "limit", "at"), [(0, "idle_timeout", 13.25), (29_000, "timeout", 30)]
)
@on_fake_clock
async def test_a_session_runs_out_of_time(quiet_ms, limit, at):
    async with calling(Limits(session_timeout=30, session_idle_timeout=10)) as call:
        await call.type("x", seconds=0)
        await call.quiet(quiet_ms)
        assert f"(limits.session_{limit})" in (await call.served).message
        assert asyncio.get_running_loop().time() == pytest.approx(at)


@on_fake_clock
async def test_a_session_runs_out_of_time_while_its_last_sound_waits_for_the_detector():
    async with calling(Limits(session_timeout=5)) as call:
        call.stages.detector_error = ApiError("gone", status=503)
        await call.say("a", 400)
        await call.session.finish()
        assert (await call.served).code == "session_expired"


@on_fake_clock
async def test_answers_have_limits():
    async with calling() as call:
        call.stages.text = "w" * 2**20 + " over"
        for _ in range(4):
            call.session.respond(aside=True)
        with pytest.raises(ApiError, match="4 answers outside the conversation"):
            call.session.respond(aside=True)
        await asyncio.sleep(1)
        errors = [each.error.message for each in call.got(events.AnswerEnded)]
        assert errors == ["the answer's text is over 1 MiB"] * 4


@on_fake_clock
async def test_an_answer_that_the_sessions_end_cuts_off_gets_its_last_event():
    async with calling(Limits(session_timeout=1)) as call:
        call.stages.text = "word " * 100
        await call.type("x")
        assert call.kinds()[-2:] == ["ItemDone", "AnswerEnded"]
        assert call.got(events.AnswerEnded)[0].error.code == "session_expired"


@pytest.mark.parametrize("hears", [True, False])
@on_fake_clock
async def test_no_sound_waits_for_the_garbage_collector(hears):
    def held():
        call.log.clear()
        call.stages.heard.clear()
        return sum(size for t in tracemalloc.take_snapshot().traces if (size := t.size) > 60_000)

    async def speak(letter, then_ms):
        call.session.append(sound(letter, 4000))
        await call.session.ready()
        await call.quiet(then_ms)

    gc.disable()
    tracemalloc.start()
    try:
        async with calling() as call:
            call.stages.hears = hears
            for then_ms in (120, 320, 600, 1200):  # Two dropped starts, and two interruptions.
                await speak("a", then_ms)
            call.stages.errors["transcribe"] = [ApiError("no")]
            await speak("b", 2000)
            call.stages.errors["answer"] = [ApiError("no")]
            await speak("c", 2000)
            for committed in call.got(events.Committed):
                call.session.delete(committed.item_id)
            call.session.clear()
            await asyncio.sleep(1)
            assert not held()
            await speak("d", 600)
            await speak("e", 120)
        assert not held()
    finally:
        tracemalloc.stop()
        gc.enable()


@on_fake_clock
async def test_a_caller_that_does_not_read_holds_its_answer_back_and_is_dropped_in_the_end():
    async with calling() as call:
        call.stages.text = "word " * 1000
        call.reads.clear()
        await call.type("x", seconds=100)
        assert call.stages.running == 1
        call.reads.set()
        await asyncio.sleep(100)
        assert call.speech_seconds() == 500
        call.reads.clear()
        for _ in range(outbox.MAX_UNREAD_MIB):
            call.session.emit(events.Note("", 2**20))
        assert (await call.served).code == "output_unread"


@pytest.mark.parametrize("seed", range(30))
@on_fake_clock
async def test_whatever_a_caller_does_the_events_stay_in_order(seed, monkeypatch):
    monkeypatch.setattr(items, "MAX_ITEMS", 1024 if seed % 5 else 12)
    rng = random.Random(seed)
    async with calling() as call:
        session = call.session

        def some_item():
            return rng.choice(["none", *(each.item.id for each in call.got(events.ItemAdded))][-4:])

        def some_settings():
            flags = {name: rng.random() < 0.7 for name in ("answers", "interrupts", "early_start")}
            detection = Detection(silence_ms=rng.choice([200, 500]), **flags)
            return replace(session.settings, detection=detection if rng.random() < 0.8 else None)

        deeds = [
            *(session.commit, session.clear, session.respond, session.cancel, session.interrupt),
            lambda: session.respond(aside=True),
            lambda: session.add(Item("user", [sound("t", 40)]), rng.choice([None, some_item()])),
            lambda: session.delete(some_item()),
            lambda: session.truncate(some_item(), rng.randrange(1000)),
            lambda: session.update(some_settings()),
            lambda: call.stages.errors[rng.choice(list(call.stages.errors))].append(ApiError("x")),
        ]
        call.stages.calls, call.stages.hears = seed % 2, seed % 3 == 0
        for _ in range(80):
            await call.say(rng.choice("a\0\0"), rng.choice([0, 40, 120, 280, 600]))
            for deed in rng.sample(deeds, rng.choice([0, 1, 1, 3])):
                with contextlib.suppress(ApiError):
                    deed()
        await session.finish()
        assert not call.served.done()
        history = [each.id for each in session._context.history.items]

    answers, open_items, mirror, speaking = {}, set(), [], None
    for _, event in call.log:
        match event:
            case events.SpeechStarted():
                assert speaking is None
                speaking = event.item_id
            case events.SpeechStopped():
                assert speaking == event.item_id
                speaking = None
            case events.AnswerStarted():
                assert event.aside or all(answers.values())
                answers[event.answer_id] = event.aside
            case events.AnswerEnded():
                del answers[event.answer_id]
            case events.Text() | events.Speech():
                assert event.answer_id in answers and event.item_id in open_items
            case events.ItemAdded():
                open_items.add(event.item.id)
                if not (event.answer_id and answers[event.answer_id]):
                    mirror.insert(
                        mirror.index(event.after) + 1 if event.after else 0, event.item.id
                    )
            case events.ItemDone():
                open_items.remove(event.item.id)
            case events.Deleted():
                mirror.remove(event.item_id)
            case events.Transcribed() | events.Truncated():
                assert event.item_id in mirror
    assert not (answers or open_items or speaking)
    assert mirror == history
