"""How a session finds turns, starts early and is interrupted."""

import asyncio

import pytest

from session_kit import (
    ANSWER,
    HEARING_SECONDS,
    PAUSE_MS,
    THINKING_SECONDS,
    WRITING_SECONDS,
    calling,
    letters,
    on_fake_clock,
    sound,
)
from stagemesh import Audio
from stagemesh_coordinator.live import events
from stagemesh_coordinator.live.items import Item, seconds_of
from stagemesh_coordinator.live.playback import Playback, Timeline
from stagemesh_coordinator.live.settings import Detection, Reply
from stagemesh_coordinator.tasks.errors import ApiError

WORK_SECONDS = HEARING_SECONDS + THINKING_SECONDS + WRITING_SECONDS


@on_fake_clock
async def test_a_spoken_turn_is_found_heard_and_answered():
    async with calling(reply=Reply("Be brief.")) as call:
        await call.quiet(1000)
        await call.ask("a")
        assert call.kinds() == [
            *("SpeechStarted", "SpeechStopped", "Committed", "ItemAdded", "ItemDone"),
            *("Transcribed", "AnswerStarted", "ItemAdded", "ItemDone", "AnswerEnded"),
        ]
        (start,), (stop,) = call.got(events.SpeechStarted), call.got(events.SpeechStopped)
        assert (start.ms, stop.ms) == (1000 - 300, 1400 + 500)
        assert start.item_id == stop.item_id == call.got(events.Committed)[0].item_id
        assert seconds_of(call.stages.heard[0]) == pytest.approx(0.3 + 0.4 + 0.064)
        assert call.got(events.ItemAdded)[1].after == start.item_id
        await call.ask("b")
        expected = ["system: Be brief.", "user: a", f"assistant: {ANSWER}", "user: b"]
        assert call.stages.prompts[1:] == [expected]
        assert call.statuses() == ["completed"] * 2
        assert call.metric("interruptions_total") == 0


@pytest.mark.parametrize("is_early", [True, False])
@on_fake_clock
async def test_the_early_start_works_during_the_silence(is_early):
    async with calling(detection=Detection(silence_ms=200, early_start=is_early)) as call:
        await call.ask("a")
        waited = (PAUSE_MS / 1000 if is_early else 0.2) + WORK_SECONDS
        assert call.time_of(events.Speech) - 0.4 == pytest.approx(waited, abs=0.005)
        assert call.metric("first_sound_seconds_sum") == pytest.approx(waited, abs=0.005)
        parts = ("detection", "transcription", "text", "speech")
        spent = [call.metric("wait_seconds_sum", part=each) for each in parts]
        expected = [0.2, 0, 0.18, 0.05] if is_early else [0.2, 0.1, 0.2, 0.05]
        assert spent == pytest.approx(expected, abs=0.005)
        assert call.metric("early_starts_total", outcome="used") == is_early


@pytest.mark.parametrize("pause_ms", [120, 240, 960])
@on_fake_clock
async def test_nothing_leaks_from_a_dropped_start(pause_ms):
    async with calling(detection=Detection(silence_ms=1000)) as call:
        call.stages.calls = 1
        await call.ask("a", pause_ms)
        await call.say("b", 2000)
        assert call.stages.heard and call.stages.running == 1  # only the detector
        assert [type(event) for _, event in call.log] == [events.SpeechStarted]
        await call.quiet(3000)
        assert [each.text for each in call.got(events.Transcribed)] == ["ab"]
        assert call.stages.prompts[-1] == ["user: ab"]
        (ended,) = call.got(events.AnswerEnded)
        assert [each.kind for each in ended.items] == ["assistant", "call"]
        assert call.speech_seconds() == 3
        assert call.metric("early_starts_total", outcome="dropped") == 1


@on_fake_clock
async def test_a_dropped_start_does_not_hear_an_older_turn_again():
    async with calling(detection=Detection(early_start=False)) as call:
        call.stages.errors["transcribe"] = [ApiError("no", status=500)] * 2
        await call.ask("a")
        call.change(detection=Detection())
        call.stages.errors["transcribe"].clear()
        call.log.clear()
        await call.ask("b", 400)
        await call.say("c", 400)
        assert call.kinds() == ["SpeechStarted"]
        await call.quiet(2000)
        assert call.stages.prompts == [["user: a", "user: bc"]]


@pytest.mark.parametrize("request_kind", ["transcribe", "prompt"])
@on_fake_clock
async def test_an_early_start_that_fails_costs_no_answer(request_kind):
    async with calling() as call:
        call.stages.errors[request_kind] = [ApiError("too many requests", status=429)]
        await call.ask("a")
        assert call.statuses() == ["completed"] and call.stages.prompts[-1] == ["user: a"]
        assert [(each.text, each.error) for each in call.got(events.Transcribed)] == [("a", None)]


@pytest.mark.parametrize(
    ("edit", "prompt"),
    [
        (lambda call: call.change(reply=Reply("New.")), ["system: New.", "user: x", "user: a"]),
        (lambda call: call.change(transcription={"language": "!"}), ["user: x", "user: a!"]),
        (lambda call: call.session.add(Item("user", ["y"])), ["user: x", "user: y", "user: a"]),
        (lambda call: call.session.delete("x"), ["user: a"]),
    ],
)
@on_fake_clock
async def test_an_early_start_never_answers_what_has_since_changed(edit, prompt):
    async with calling() as call:
        call.session.add(Item("user", ["x"], "x"))
        await call.ask("a", 320)
        assert call.stages.prompts == [["user: x", "user: a"]]
        edit(call)
        await call.quiet(3000)
        assert call.stages.prompts[1:] == [prompt]
        assert call.statuses() == ["completed"] and len(call.got(events.Transcribed)) == 1


@on_fake_clock
async def test_speech_cancels_an_answer_and_only_the_heard_words_stay():
    async with calling() as call:
        call.stages.text, call.stages.calls = " ".join(f"w{n}" for n in range(200)), 1
        await call.ask("a", 520 + 1160)
        await call.say("b", 120)
        assert call.stages.running == 1
        (ended,) = call.got(events.AnswerEnded)
        assert (ended.status, ended.reason) == ("cancelled", "turn_detected")
        assert [(each.kind, each.status) for each in ended.items] == [("assistant", "incomplete")]
        assert ended.items[0].text == "".join(each.text for each in call.got(events.Text))
        assert call.kinds()[-4:] == ["SpeechStarted", "ItemDone", "AnswerEnded", "Truncated"]
        await call.quiet(600)
        assert call.stages.prompts[-1] == ["user: a", "assistant: w0 w1", "user: b"]
        assert call.metric("interruptions_total") == 1


@pytest.mark.parametrize("says_its_text", [True, False])
@pytest.mark.parametrize(
    ("after_ms", "kept"), [(760, ["one"]), (1720, ["one two three"]), (3200, [ANSWER])]
)
@on_fake_clock
async def test_speech_after_the_last_sound_was_sent_cuts_it_too(after_ms, kept, says_its_text):
    async with calling() as call:
        call.stages.says_its_text = says_its_text
        await call.ask("a", 520 + after_ms)
        assert call.statuses() == ["completed"]
        await call.ask("b")
        assert call.stages.prompts[-1] == ["user: a", f"assistant: {kept[0]}", "user: b"]
        assert call.metric("interruptions_total") == (kept != [ANSWER])


@pytest.mark.parametrize(
    ("ms", "kept"), [(0, None), (500, "one"), (2600, ANSWER[:-4]), (3000, ANSWER)]
)
@on_fake_clock
async def test_the_caller_knows_better_what_it_played(ms, kept):
    async with calling() as call:
        await call.ask("a", 2000)
        await call.say("b", 200)
        item = call.got(events.Truncated)[0].item_id
        with pytest.raises(ApiError, match="from 0 to 3000, got 3200"):
            call.session.truncate(item, 3200)
        with pytest.raises(ApiError, match="not of an answer that was spoken"):
            call.session.truncate(call.got(events.Committed)[0].item_id, 0)
        await call.quiet(200)  # The early start has read the session's own cut.
        call.session.truncate(item, ms)
        await call.quiet(1000)
        heard = [f"assistant: {kept}"] if kept else []
        assert call.stages.prompts[-1] == ["user: a", *heard, "user: b"]


@on_fake_clock
async def test_an_answer_that_waits_behind_another_in_the_player_was_not_heard():
    async with calling() as call:
        await call.type("x", seconds=0.6)
        await call.type("y", seconds=0.6)
        await call.ask("a")
        assert call.stages.prompts[-1] == ["user: x", "assistant: one", "user: y", "user: a"]


@on_fake_clock
async def test_deleting_an_answer_that_waits_in_the_player_leaves_the_one_that_plays():
    async with calling() as call:
        await call.type("x", seconds=0.6)
        await call.type("y", seconds=0.6)
        call.session.delete(call.got(events.AnswerEnded)[1].items[0].id)
        await call.type("z", seconds=1.2)
        call.session.interrupt()
        await call.type("!")
        heard = ["user: x", "assistant: one two three four", "user: y", "user: z", "user: !"]
        assert call.stages.prompts[-1] == heard


@on_fake_clock
async def test_words_that_the_voice_never_reached_do_not_stay():
    async with calling() as call:
        call.stages.most_spoken = 2
        await call.type("x")
        await call.type("y")
        assert call.statuses() == ["incomplete"] * 2
        assert call.stages.prompts[-1] == ["user: x", "assistant: one two", "user: y"]


@pytest.mark.parametrize(
    ("pieces", "seconds", "heard"),
    [
        ([("Hello there, my friend.", 4)], 2.3, "Hello there,"),
        ([("\u4f60\u597d\u4e16\u754c", 4)], 2.5, "\u4f60\u597d"),
        ([("aa bb ", 1), ("", 1), ("cc", 1)], 1.5, "aa"),
        ([("aa bb ", 0), ("", 2), ("cc ", 0), ("dd", 2)], 3, "aa bb cc"),
        ([("aa", 1), (" :)", 0)], 0.99, ""),
        ([("aa", 1), (" :)", 0)], 1, "aa :)"),
    ],
)
def test_the_map_from_time_to_text(pieces, seconds, heard):
    timeline = Timeline("".join(text for text, _ in pieces), is_whole=True)
    for text, length in pieces:
        Playback().add(timeline, text, length, now=0)
    assert timeline.text_at(seconds) == heard


def test_a_gap_in_the_sound_is_not_counted_as_heard():
    playback, timeline = Playback(), Timeline("aa bb")
    playback.add(timeline, "aa", 1, now=0)
    playback.add(timeline, "bb", 1, now=5)
    assert (timeline.played(4), timeline.played(5.5), playback.until) == (1, 1.5, 6)


@on_fake_clock
async def test_without_interruptions_a_turn_waits_for_the_answer():
    async with calling(detection=Detection(interrupts=False)) as call:
        call.stages.text = text = "word " * 59 + "end"
        await call.ask("a", 600)
        await call.ask("b", 9000)
        assert call.statuses() == ["completed"] * 2
        assert call.stages.prompts[1:] == [["user: a", f"assistant: {text}", "user: b"]]


@on_fake_clock
async def test_a_turn_that_waits_is_answered_also_behind_a_system_message():
    async with calling(detection=Detection(interrupts=False)) as call:
        call.stages.text = "word " * 60
        await call.ask("a", 600)
        await call.ask("b", 600)
        call.session.add(Item("system", ["Be brief."]))
        await call.quiet(9000)
        assert call.stages.prompts[-1][-2:] == ["user: b", "system: Be brief."]


@on_fake_clock
async def test_turns_that_end_just_as_an_answer_does_are_all_answered():
    async with calling(detection=Detection(interrupts=False)) as call:
        await call.ask("a", 600)
        call.change(detection=Detection(interrupts=False, silence_ms=100))
        await asyncio.sleep(0.001)
        pieces = [sound(each, ms).pcm for c in "bc" for each, ms in ((c, 100), ("\0", 200))]
        call.session.append(Audio(pcm=b"".join(pieces), sample_rate=8000))
        call.session.cancel()
        await call.session.finish()
        assert call.statuses() == ["cancelled", "completed", "completed"]
        assert call.stages.prompts[-1][-1] == "user: c"


@pytest.mark.parametrize("settings", [{"detection": Detection(answers=False)}, {"reply": None}])
@on_fake_clock
async def test_turns_may_be_only_transcribed(settings):
    async with calling(**settings) as call:
        await call.ask("a")
        assert [each.text for each in call.got(events.Transcribed)] == ["a"]
        assert not call.stages.prompts


@on_fake_clock
async def test_a_noise_gets_no_answer_unless_it_cut_off_a_question():
    async with calling() as call:
        await call.ask("#")
        assert not call.stages.prompts and call.statuses() == ["completed"]
        await call.ask("a", 560)
        await call.ask("#")
        assert call.stages.prompts == [["user: a"]] * 2


@on_fake_clock
async def test_a_model_that_hears_gets_the_sound_and_waits_for_no_words():
    async with calling(detection=Detection(early_start=False)) as call:
        call.stages.hears = True
        await call.ask("a")
        assert call.time_of(events.Text) == pytest.approx(0.92 + THINKING_SECONDS, abs=0.005)
        call.change(transcription=None)
        await call.ask("b")
        assert call.stages.prompts[-1] == ["user: <a>", f"assistant: {ANSWER}", "user: <b>"]
        assert list(map(letters, call.stages.heard)) == ["a"]


@on_fake_clock
async def test_a_model_that_hears_only_the_question_gets_the_words_of_earlier_turns():
    async with calling() as call:
        call.stages.hears, call.stages.hears_earlier_turns = True, False
        await call.ask("a")
        call.stages.calls = 1
        await call.ask("b")
        call.session.add(Item("result", ["sunny"], call_id="c0"))
        call.session.respond()
        await asyncio.sleep(1)
        said = f"assistant: {ANSWER}"
        assert call.stages.prompts[-1] == [
            "user: a",
            said,
            "user: <b>",
            f"{said} c0",
            "tool: sunny",
        ]
