"""A session's items, answers and faults."""

import asyncio
from dataclasses import replace

import pytest

from session_kit import ANSWER, calling, on_fake_clock, sound
from stagemesh import Image
from stagemesh_coordinator.live import events
from stagemesh_coordinator.live.items import START, Item
from stagemesh_coordinator.live.mesh_stages import _sendable
from stagemesh_coordinator.live.settings import Detection, Reply
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.message import Message

SAID = f"assistant: {ANSWER}"


@on_fake_clock
async def test_items_are_added_anywhere_and_deleted():
    async with calling() as call:
        session = call.session
        session.add(Item("user", ["c"], "c"))
        session.add(Item("system", ["a"], "a"), START)
        session.add(Item("assistant", ["b"], "b"), "a")
        session.add(Item("user", [Image(b"png"), sound("d", 100)], "d"))
        session.delete("c")
        for refused, code in [
            (lambda: session.add(Item("user", ["x"], "a")), "item_create_duplicate_item_id"),
            (lambda: session.add(Item("user", ["x"]), "c"), "item_create_invalid_previous_item_id"),
            (lambda: session.add(Item("result", ["x"], call_id="z")), "invalid_tool_call_id"),
            (lambda: session.get("c"), "item_retrieve_invalid_item_id"),
            (lambda: session.delete("c"), "item_delete_invalid_item_id"),
            (session.cancel, "response_cancel_not_active"),
        ]:
            with pytest.raises(ApiError) as caught:
                refused()
            assert caught.value.code == code
        session.respond()
        await asyncio.sleep(1)
        assert [each.after for each in call.got(events.ItemAdded)] == [None, None, "a", "c", "d"]
        assert call.stages.prompts == [["system: a", "assistant: b", "user: b'png' d"]]


@on_fake_clock
async def test_one_answer_at_a_time_and_others_outside_the_history():
    async with calling() as call:
        await call.type("x", seconds=0.1)
        with pytest.raises(ApiError, match="already has an active response"):
            call.session.respond()
        given = [call.got(events.ItemAdded)[0].item.id, Item("user", ["aside"])]
        call.session.respond(Reply("Sum up.", spoken=False), items=given, aside=True, tag=7)
        call.session.add(Item("user", ["late"]))
        await asyncio.sleep(5)
        assert [each.tag for each in call.got(events.AnswerStarted)] == [None, 7]
        await call.type("y")
        assert call.stages.prompts[1:] == [
            ["system: Sum up.", "user: x", "user: aside"],
            ["user: x", SAID, "user: late", "user: y"],
        ]


@on_fake_clock
async def test_a_call_waits_for_its_result_and_the_callers_word():
    async with calling() as call:
        call.stages.calls, call.stages.text = 2, ""
        await call.ask("a")
        call.stages.calls = 0
        call.session.add(Item("result", ["sunny"], call_id="c0"))
        await asyncio.sleep(5)
        assert len(call.stages.prompts) == 1
        call.session.respond()
        await asyncio.sleep(1)
        assert call.stages.prompts[1] == ["user: a", "assistant: c0 c1", "tool: sunny"]


@on_fake_clock
async def test_an_answer_to_items_of_its_own_goes_last_and_drops_no_history():
    async with calling() as call:
        await call.type("x")
        first = call.got(events.ItemAdded)[0].item.id
        call.stages.context = 2
        call.session.respond(items=[first, Item("assistant", ["b"]), Item("user", ["c"])])
        await asyncio.sleep(5)
        call.stages.context = 100
        call.session.respond(items=[Item("user", ["d"])])
        await asyncio.sleep(5)
        await call.type("y")
        assert call.stages.prompts[-1] == ["user: x", SAID, SAID, SAID, "user: y"]


@on_fake_clock
async def test_only_items_of_the_conversation_get_a_transcript():
    async with calling() as call:
        call.session.add(Item("user", [sound("a", 100)], "a"))
        call.session.respond()
        call.session.delete("a")
        call.session.respond(items=[Item("user", [sound("b", 100)])], aside=True)
        await asyncio.sleep(5)
        assert ["user: b"] in call.stages.prompts and not call.got(events.Transcribed)


@pytest.mark.parametrize(
    ("is_deleted", "end"),
    [(True, [SAID]), (False, [f"{SAID} c0", "tool: sunny"])],
    ids=["deleted", "dropped"],
)
@on_fake_clock
async def test_the_model_never_gets_a_result_without_its_call(is_deleted, end):
    async with calling() as call:
        call.stages.calls = 1
        await call.type("x")
        call.stages.calls, call.stages.context = 0, 100 if is_deleted else 2
        await call.type("y")
        call.stages.context = 100
        call.session.add(Item("result", ["sunny"], call_id="c0"))
        if is_deleted:
            call.session.delete(call.got(events.AnswerEnded)[0].items[1].id)
        call.session.respond()
        await asyncio.sleep(1)
        assert call.stages.prompts[-1] == ["user: x", SAID] * is_deleted + ["user: y", *end]


def test_the_media_of_a_question_outlast_a_call_of_a_tool():
    old, new = Message("user", [Image(b"old")], {}), Message("user", [Image(b"new")], {})
    call = Message("assistant", [], {"tool_calls": [{"id": "c0"}]})
    _sendable([old, Message("assistant", ["a"], {}), new, call, Message("tool", ["b"], {})], None)
    assert (old.parts, new.parts) == ([""], [Image(b"new")])


@on_fake_clock
async def test_settings_change_between_answers_and_a_bad_change_changes_nothing():
    async with calling() as call:
        session = call.session
        await call.type("x", seconds=0.1)
        session.update(replace(session.settings, reply=Reply("New.", spoken=False)))
        with pytest.raises(ApiError):
            session.update(replace(session.settings, reply=Reply(options={"bad": 1})))
        await asyncio.sleep(5)
        await call.type("y")
        assert call.stages.replies == [Reply(), Reply("New.", spoken=False)]
        assert call.speech_seconds() == 3


@on_fake_clock
async def test_a_cancel_keeps_what_was_played():
    async with calling() as call:
        call.stages.text = "word " * 100
        await call.type("x", seconds=1.3)
        call.session.cancel()
        await call.type("y", seconds=1)
        assert call.got(events.AnswerEnded)[0].reason == "client_cancelled"
        assert call.stages.prompts[-1] == ["user: x", "assistant: word word", "user: y"]


@on_fake_clock
async def test_a_failure_costs_one_answer_and_loses_no_question():
    async with calling(detection=Detection(early_start=False)) as call:
        call.stages.errors["transcribe"] = [ApiError("gone", status=503)]
        call.stages.errors["answer"] = [ApiError("broke", status=500)]
        for letter in "abc":
            await call.ask(letter)
        ends = call.got(events.AnswerEnded)
        assert [each.error and each.error.message for each in ends] == ["gone", "broke", None]
        assert call.got(events.Transcribed)[0].error.message == "gone"
        assert call.stages.prompts[-1] == ["user: a", "user: b", "assistant: one two", "user: c"]
        assert call.metric("answers_total", status="failed") == 2


@pytest.mark.parametrize(("status", "kept"), [(503, ["user: a"]), (400, [])])
@on_fake_clock
async def test_a_recording_outlasts_an_outage_but_not_a_second_refusal(status, kept):
    async with calling(detection=Detection(early_start=False)) as call:
        call.stages.errors["transcribe"] = [ApiError("no", status=status)]
        await call.ask("a")
        call.stages.errors["transcribe"] = [ApiError("no", status=status)]
        await call.type("x")
        await call.type("y")
        assert call.stages.prompts[-1] == [*kept, "user: x", SAID, "user: y"]


@on_fake_clock
async def test_a_question_is_not_blamed_for_a_dead_replica():
    async with calling() as call:
        await call.type("x")
        call.stages.errors["prompt"] = [ApiError("gone", status=503)]
        await call.type("y")
        call.stages.context = 3
        await call.type("z")
        assert call.stages.prompts[-1] == ["user: y", "user: z"]


@pytest.mark.parametrize("param", ["voice", "language", "instructions"])
@on_fake_clock
async def test_a_question_is_not_blamed_for_a_refused_voice(param):
    async with calling() as call:
        call.stages.errors["prompt"] = [ApiError("no", param), ApiError("no", param)]
        for text in "xyz":
            await call.type(text)
        assert call.stages.prompts[-1] == ["user: x", "user: y", "user: z"]


@on_fake_clock
async def test_a_bad_picture_anywhere_in_the_history_costs_only_itself():
    async with calling() as call:
        for kind, part in (("user", Image(b"bad")), ("user", "a"), ("assistant", "b")):
            call.session.add(Item(kind, [part]))
        await call.type("x")
        await call.type("y")
        assert call.statuses() == ["failed", "completed"]
        assert call.stages.prompts[-1] == ["user: a", "assistant: b", "user: x", "user: y"]


@on_fake_clock
async def test_a_result_that_is_too_long_does_not_cost_its_question():
    async with calling() as call:
        call.stages.calls, call.stages.text = 1, ""
        await call.type("x")
        call.session.add(Item("result", ["huge"], call_id="c0"))
        call.session.respond()
        await asyncio.sleep(1)
        await call.type("y")
        assert call.stages.prompts[-1] == ["user: x", "assistant: c0", "user: y"]


@pytest.mark.parametrize("bad", [Image(b"bad"), "huge"])
@on_fake_clock
async def test_a_bad_item_fails_one_answer_and_costs_no_history(bad):
    async with calling() as call:
        for part in ("x", bad, "y", "z"):
            await call.type(part)
        assert call.statuses() == ["completed", "failed", "completed", "completed"]
        assert call.stages.prompts[-1] == ["user: x", SAID, "user: y", SAID, "user: z"]


@on_fake_clock
async def test_old_turns_are_dropped_in_bulk_before_the_context_is_full():
    async with calling() as call:
        call.stages.context = 40
        call.session.add(Item("system", ["rules"]))
        call.session.add(Item("user", ["first"], "first"))
        for number in range(40):
            await call.type(str(number))
        prompts = call.stages.prompts
        assert call.statuses() == ["completed"] * 40 == ["completed"] * len(prompts)
        assert all(each[0] == "system: rules" and each[1].startswith("user") for each in prompts)
        assert 16 <= min(map(len, prompts[20:])) < max(map(len, prompts)) <= 32
        assert len({each[1] for each in prompts}) <= 6  # The prefix seldom changes.
        call.session.delete("first")  # The caller's mirror of the items is still right.


@pytest.mark.parametrize("retention", [0.5, None])
@on_fake_clock
async def test_a_history_that_is_too_long_is_cut_unless_that_is_forbidden(retention):
    async with calling(retention=retention) as call:
        call.stages.context = 10
        for number in range(60):
            call.session.add(Item("assistant" if number % 2 else "user", [str(number)]))
        await call.type("x")
        if retention:
            assert call.statuses() == ["completed"]
            assert call.stages.prompts[-1][-5:-3] == ["user: 56", "assistant: 57"]
        else:
            assert "the context holds" in call.got(events.AnswerEnded)[0].error.message
