"""A session's microphone: its buffer, the caller's commits, and a detector that fails."""

import asyncio
import tracemalloc

import pytest

from session_kit import (
    ANSWER,
    calling,
    on_fake_clock,
    sound,
)
from stagemesh import Audio
from stagemesh_coordinator.live import events, microphone, turns
from stagemesh_coordinator.live.settings import Detection
from stagemesh_coordinator.tasks.errors import ApiError


@on_fake_clock
async def test_a_commit_in_the_middle_of_a_sample_does_not_garble_what_follows():
    async with calling(detection=None) as call:
        for piece in (b"aAb", b"BcC"):
            call.session.append(Audio(pcm=piece, sample_rate=8000))
            call.session.commit()
        await asyncio.sleep(1)
        assert [each.pcm for each in call.stages.heard] == [b"aA", b"bBcC"]


@on_fake_clock
async def test_a_new_rate_loses_no_sound_that_the_detector_has_yet_to_judge():
    async with calling(reply=None) as call:
        for audio in (sound("a", 400), Audio(pcm=b"b" * 6400, sample_rate=16000)):
            call.session.append(audio)
            await call.session.ready()
        await call.session.finish()
        assert [each.text for each in call.got(events.Transcribed)] == ["a", "b"]


@on_fake_clock
async def test_the_caller_may_commit_each_turn():
    async with calling(detection=None) as call:
        with pytest.raises(ApiError, match="no sound to commit"):
            call.session.commit()
        call.session.append(sound("x", 100))
        call.session.clear()
        whole = sound("a", 100).pcm + sound("b", 100).pcm
        for piece in (whole[:33], whole[33:]):
            call.session.append(Audio(pcm=piece, sample_rate=8000))
        with pytest.raises(ApiError, match="new rate"):
            call.session.append(Audio(pcm=b"..", sample_rate=16000))
        call.session.commit()
        await asyncio.sleep(1)
        assert [each.pcm for each in call.stages.heard] == [whole] and not call.stages.prompts
        call.session.respond()
        await asyncio.sleep(1)
        assert call.stages.prompts == [["user: ab"]]


@on_fake_clock
async def test_a_commit_during_speech_takes_the_turn_once():
    async with calling() as call:
        await call.ask("a", 200)
        call.session.commit()
        await call.quiet(3000)
        (committed,) = call.got(events.Committed)
        assert committed.item_id == call.got(events.SpeechStarted)[0].item_id
        assert len(call.got(events.Transcribed)) == 1 and not call.statuses()


@on_fake_clock
async def test_a_recording_sent_at_once_is_answered_before_the_end():
    async with calling(detection=Detection(interrupts=False)) as call:
        pieces = [sound("a", 400), sound("\0", 2000), sound("b", 400)]
        call.session.append(Audio(pcm=b"".join(each.pcm for each in pieces), sample_rate=8000))
        await call.session.finish()
        assert call.statuses() == ["completed"] * 2
        assert call.stages.prompts[-1] == ["user: a", f"assistant: {ANSWER}", "user: b"]


@pytest.mark.parametrize(
    "detection", [Detection(silence_ms=1000), Detection(threshold=1)], ids=["slower", "deaf"]
)
@on_fake_clock
async def test_the_detector_may_change_in_the_middle_of_a_turn(detection):
    async with calling() as call:
        await call.quiet(400)
        await call.say("a", 400)
        call.change(detection=detection)
        await call.ask("b")
        assert len(call.got(events.SpeechStarted)) == 1
        assert call.got(events.SpeechStopped)[0].ms in (2200, 2100)
        assert call.stages.prompts[-1] == ["user: ab"] and call.statuses() == ["completed"]


@on_fake_clock
async def test_a_dead_detector_loses_no_word():
    async with calling() as call:
        await call.say("a", 400)
        call.stages.detector_error = ApiError("the replica is gone", status=503)
        await call.ask("b", 2000)
        call.stages.detector_error = None
        await call.quiet(6000)
        assert call.stages.prompts[-1] == ["user: ab"] and call.statuses() == ["completed"]
        assert not call.got(events.Problem)


@on_fake_clock
async def test_short_outages_of_the_detector_do_not_add_up_in_a_long_turn():
    async with calling() as call:
        for _ in range(2):
            await call.say("a", 31_000)
            call.stages.detector_error = ApiError("the replica is gone", status=503)
            await call.say("b", 200)
            call.stages.detector_error = None
        await call.quiet(3000)
        assert not call.got(events.Problem) and call.stages.prompts[-1] == ["user: ab"]


@pytest.mark.parametrize(("status", "seconds"), [(503, 30), (400, 0)])
@on_fake_clock
async def test_a_detector_that_stays_away_is_reported_once(status, seconds):
    async with calling() as call:
        call.stages.detector_error = ApiError("no detector", status=status)
        await call.ask("a", 40_000)
        assert len(call.got(events.Problem)) == 1
        assert seconds <= call.time_of(events.Problem) < seconds + 2
        call.session.commit()
        await asyncio.sleep(1)
        assert call.got(events.Transcribed)[0].text == "a"


@on_fake_clock
async def test_a_quiet_caller_is_prompted_after_the_answer_has_played():
    async with calling(detection=Detection(idle_timeout_ms=5000)) as call:
        await call.ask("a", 9000)
        assert call.time_of(events.TimedOut) == pytest.approx(0.92 + 3 + 5, abs=0.1)
        assert call.stages.prompts[-1] == ["user: a", f"assistant: {ANSWER}"]


@on_fake_clock
async def test_a_silent_microphone_holds_constant_memory():
    async def peak(call, seconds):
        tracemalloc.reset_peak()
        for _ in range(seconds):
            call.session.append(sound("\0", 1000))
            await asyncio.sleep(1)
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        async with calling() as call:
            first = await peak(call, 10)
            assert await peak(call, 200) < first + 50_000
    finally:
        tracemalloc.stop()


@on_fake_clock
async def test_buffered_sound_has_a_limit(monkeypatch):
    for module in (microphone, turns):
        monkeypatch.setattr(module, "MAX_BUFFER_MIB", 0.1)
    async with calling(detection=None) as call:
        call.session.append(sound("a", 6000))
        with pytest.raises(ApiError, match=r"limit of 0\.1 MiB"):
            call.session.append(sound("b", 1000))
        call.change(detection=Detection(answers=False))
        await call.ask("c")
        await call.say("d", 8000)
        await call.quiet(1000)
        # A turn that does not end is ended, and none of it is lost.
        assert [each.text for each in call.got(events.Transcribed)] == ["ac", "d", "d"]
        assert sum(each.pcm.count(b"d") for each in call.stages.heard) == 8 * 16000
