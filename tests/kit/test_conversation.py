"""`Conversation` and `request.kept`, in a stage that has no model."""

import asyncio

import pytest

from stage_calls import Call
from stagemesh import Audio, Chunk, Conversation, Image, MeshError, parts_of
from stagemesh_services.kit import run_stage

PICTURE, FILE = Image(b"png"), Audio(file=b"wav")


def recorder(seen, **options):
    """It answers "ok", and then waits for ever if the question was "wait"."""

    async def stage(request):
        async for turn in Conversation(request, 100, **options):
            seen.append([(each["role"], *parts_of(each)) for each in turn.messages] or turn.raw)
            yield turn.said(Chunk(text="ok"))
            if turn.messages and turn.messages[-1]["content"] == "wait":
                await asyncio.Event().wait()

    return stage


def saying(role, text, **fields):
    return Chunk(messages=[{"role": role, "content": text}], **fields)


def turns(*chunks, **options):
    seen = []
    run_stage(recorder(seen, **options), chunks)
    return seen


def test_the_history_keeps_its_media_and_pieces_of_pcm_are_one_recording():
    pcm = [Chunk(audio=Audio(pcm=bytes([n, 0]), sample_rate=8000)) for n in (1, 2)]
    first = [Chunk(text="a"), Chunk(image=PICTURE), *pcm, Chunk(audio=FILE, segment_end=True)]
    _, later = turns(*first, Chunk(text="b"), system="s", takes=("image", "audio"))
    recording = Audio(pcm=b"\1\0\2\0", sample_rate=8000)
    asked = ("user", PICTURE, recording, FILE, "a")
    assert later == [("system", "s"), asked, ("assistant", "ok"), ("user", "b")]


def test_a_picture_joins_the_question_in_the_turns_messages():
    messages = [{"role": "user", "content": ["a", PICTURE]}]
    got = turns(Chunk(messages=messages), Chunk(image=Image(b"new")), takes=("image",))
    assert got == [[("user", Image(b"new"), "a", PICTURE)]]


def test_an_interruption_cuts_an_answer_that_is_running_or_long_finished():
    async def main(seen):
        talk = Call(recorder(seen), *(Chunk(text=t, segment_end=True) for t in ("a", "wait")))
        await talk.turn()
        await anext(talk)
        await talk.interrupt(1, "o")
        await talk.interrupt(0, "")
        talk.send(Chunk(text="c"), None)
        assert [chunk.finish_reason async for chunk in talk] == ["interrupted", ""]

    asyncio.run(main(seen := []))
    cut = [("user", "a"), ("assistant",), ("user", "wait"), ("assistant", "o"), ("user", "c")]
    assert seen[-1] == cut


@pytest.mark.parametrize("was_read", [True, False])
@pytest.mark.parametrize("resent", [True, False])
def test_an_interrupted_turns_messages_count_unless_the_next_has_its_own(was_read, resent):
    async def main(seen):
        talk = Call(recorder(seen), *[saying("system", "old")] * was_read)
        await asyncio.sleep(0.01)
        talk.task.interrupt(0, "")
        talk.send(*[saying("system", "old")] * (not was_read), Chunk(segment_end=True))
        talk.send(*[saying("system", "new")] * resent, Chunk(text="a"), None)
        return [chunk async for chunk in talk]

    asyncio.run(main(seen := []))
    assert seen == [[("system", "new" if resent else "old"), ("user", "a")]]


@pytest.mark.parametrize(
    ("read", "after", "options", "expected"),
    [
        ([saying("system", "s")], [Chunk(text="b")], {}, [["s", "a", "b"]]),
        ([], [Chunk(text="b")], {"early": True}, [["a", "b"]]),
        ([], [Chunk(text="b"), saying("system", "new")], {}, [["new", "b"]]),
        ([], [], {}, []),
    ],
    ids=["half read", "early", "replaced late in the next turn", "no next turn"],
)
@pytest.mark.parametrize("turns_cut", [1, 2])
def test_unread_messages_join_the_history_and_ask_nothing(
    read, after, options, expected, turns_cut
):
    async def main(seen):
        talk = Call(recorder(seen, **options), *read)
        await asyncio.sleep(0.01)
        talk.send(saying("user", "a", segment_end=True))
        talk.send(*[Chunk(text="lost", segment_end=True)] * (turns_cut - 1))
        for number in range(turns_cut):
            talk.task.interrupt(number, "")
        talk.send(*after, None)
        return [chunk async for chunk in talk]

    asyncio.run(main(seen := []))
    assert [[text for _, text in prompt] for prompt in seen] == expected


def test_another_models_reasoning_does_not_count_against_the_context():
    assert turns(*[Chunk(token_ids=[1])] * 150, Chunk(text="a")) == [[("user", "a")]]


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([Chunk(audio=FILE)], "takes text, messages, image, token_ids, data.x; got audio"),
        ([Chunk(messages=[{"role": "user", "content": [FILE]}])], "got audio"),
        ([Chunk(token_ids=[1]), Chunk(image=PICTURE)], "not both"),
        ([Chunk(token_ids=[1] * 60)] * 2, "120 tokens, but the context holds 100"),
        ([Chunk(messages=[{"role": "user", "x": [["y" * 30_000]]}])], "characters"),
        ([Chunk(messages=[{"role": ""}] * 3000)], "characters"),
        ([Chunk(data={"x": 1})] * 2000, "chunks of data"),
    ],
)
def test_what_a_stage_cannot_take_is_refused(chunks, cause):
    with pytest.raises(MeshError, match=cause):
        turns(*chunks, takes=("image", "token_ids", "data.x"))


def test_what_is_kept_outlasts_an_interruption_and_is_closed_once():
    events = []

    class State:
        def __init__(self):
            events.append("made")

        def close(self):
            events.append("closed")

    async def stage(request):
        request.kept("state", State)
        async for chunk in request.inputs:
            events.append(chunk.text)
            if chunk.segment_end:
                await asyncio.Event().wait()
            yield chunk

    async def main():
        talk = Call(stage, Chunk(text="a", segment_end=True))
        await talk.interrupt(0)
        talk.send(Chunk(text="b"), None)
        return [chunk async for chunk in talk]

    asyncio.run(main())
    assert events == ["made", "a", "b", "closed"]
