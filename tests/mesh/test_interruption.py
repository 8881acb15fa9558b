import asyncio
import time

import numpy as np
import pytest
from grpc import StatusCode

from meshes import Talk, events, eventually, mesh_fixture
from stagemesh import AsyncClient, Chunk, MeshError
from stagemesh.wire import codec
from stagemesh.wire.flow import parcel
from stagemesh_services.worker.inbox import Inbox

running, mesh = mesh_fixture(
    {"ears": {}, "mind": {"output": "text"}, "mouth": {"output": "audio"}},
    [
        {"from": "input", "to": "ears", "only": ["token_ids"]},
        {"from": "input", "to": "mind", "only": ["text", "messages"]},
        "ears mind",
        {"from": "mind", "to": "mouth", "send": "stages:relay"},
    ],
)


def turn(text, **fields):
    return Chunk(text=text, segment_end=True, **fields)


def until_closed(stream, number, outputs=2):
    chunks = []
    while sum(chunk.segment_end and chunk.turn == number for chunk in chunks) < outputs:
        chunks.append(next(stream))
    return chunks


@pytest.mark.parametrize(
    "pace",
    [{"size": 1, "pause": 0.01}, {"size": 1, "pause": 3600}, {"size": 400_000, "pause": 0}],
    ids=["streaming", "computing", "out of credit"],
)
def test_every_stage_stops_the_turn_and_the_conversation_goes_on(mesh, tmp_path, pace):
    talk, log = Talk(), tmp_path / "log"
    params = {"mind": {"do": "ramble", "log": str(log), **pace}}
    stream = mesh.generate(talk, params=params, timeout=60)
    for number in (0, 2):
        talk.say(turn("forever"))
        assert next(stream).text.startswith("x")
        time.sleep(0.2)
        stream.interrupt()
        rest = sorted(until_closed(stream, number), key=lambda chunk: chunk.source)
        assert rest == [
            Chunk(segment_end=True, finish_reason="interrupted", turn=number, source=source)
            for source in ("mind", "mouth")
        ]
        eventually(lambda: events(log)[-1] == "cancelled")
        talk.say(turn("hello"))
        answer = until_closed(stream, number + 1)
        assert [(chunk.text, chunk.turn) for chunk in answer if chunk.text] == [
            ("hello", number + 1)
        ] * 2
    talk.end()
    assert list(stream) == []


def test_a_stage_can_keep_its_state_and_learns_what_was_heard(mesh):
    talk = Talk()
    stream = mesh.generate(talk, outputs=["mind"], params={"mind": {"do": "remember"}}, timeout=60)
    talk.say(turn("forever"))
    while not next(stream).text:
        pass
    stream.interrupt("xx")
    talk.say(turn("short"))
    until_closed(stream, 1, outputs=1)
    # A listener can be behind an answer that is already complete.
    stream.interrupt("sh")
    talk.say(turn("last"))
    talk.end()
    last = [chunk.data for chunk in stream if chunk.data][-1]
    assert [text for text in last["seen"] if text] == ["forever", "short", "last"]
    assert last["heard"] == [[0, "xx"], [1, "sh"]]


def test_unread_input_is_dropped_but_for_its_messages(mesh, tmp_path):
    talk, log = Talk(), tmp_path / "log"
    # The interruption has to arrive before the stage wakes.
    params = {"mind": {"do": "sleep", "seconds": 3, "log": str(log)}}
    stream = mesh.generate(talk, outputs=["mind"], params=params, timeout=60)
    system = [{"role": "system", "content": "Be brief."}]
    talk.say(turn("dropped", messages=system))
    eventually(lambda: events(log))
    stream.interrupt()
    talk.say(turn("kept"))
    talk.end()
    got = [
        (chunk.text, chunk.messages)
        for chunk in stream
        if chunk.turn and chunk != Chunk(segment_end=True, turn=1, source="mind")
    ]
    assert got == [("", system), ("kept", [])]


def test_the_messages_of_a_large_dropped_chunk_stay_whole():
    large = np.arange(1 << 18)
    dropped = turn(
        "dropped", embeds=large, messages=[{"role": "system", "content": "", "x": large}]
    )

    async def main():
        inbox = Inbox(as_torch=False, max_buffer_mb=64)
        inbox.add_lane("input").put([parcel(codec.encode(dropped).SerializeToString())])
        inbox.skip_to(1)
        inbox.lanes["input"].end()
        return await anext(inbox)

    kept = asyncio.run(main())
    assert (kept.text, kept.embeds, kept.turn) == ("", None, 1)
    assert np.array_equal(kept.messages[0]["x"], large)


def test_the_async_client_interrupts(mesh):
    async def main():
        turns = asyncio.Queue()

        async def say():
            while text := await turns.get():
                yield turn(text)

        async with AsyncClient(mesh.address) as client:
            params = {"mind": {"do": "ramble", "size": 1, "pause": 0}}
            stream = client.generate(say(), outputs=["mouth"], params=params, timeout=60)
            turns.put_nowait("forever")
            assert stream.interrupt() is False  # The turn is queued, but has not been sent.
            await anext(stream)
            assert stream.interrupt() is True
            turns.put_nowait("hello")
            turns.put_nowait("")
            return [chunk.text or chunk.finish_reason async for chunk in stream]

    assert list(filter(None, asyncio.run(main()))) == ["interrupted", "hello"]


@pytest.mark.filterwarnings("error")
def test_an_interruption_before_any_turn_says_that_it_stopped_nothing(mesh, caplog):
    talk = Talk()
    stream = mesh.generate(talk, outputs=["mind"], timeout=60)
    assert stream.interrupt() is False
    assert caplog.messages == ["interrupt() stopped nothing, because no turn has been sent yet"]
    talk.say(turn("hello"))
    assert "".join(chunk.text for chunk in until_closed(stream, 0, outputs=1)) == "hello"
    assert stream.interrupt() is True
    assert len(caplog.messages) == 1
    talk.end()
    assert list(stream) == []


def test_a_request_without_open_input_cannot_be_interrupted(mesh):
    with pytest.raises(MeshError, match="use cancel") as caught:
        mesh.generate("x").interrupt()
    assert caught.value.code is StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize("source", ["", "input"], ids=["inputs", "inputs_from"])
@pytest.mark.parametrize("do", ["read_ahead", "swallow_a_cancel"])
def test_a_reader_that_is_about_to_die_does_not_take_the_next_turn(mesh, do, source):
    talk, params = Talk(), {"mind": {"do": do, "source": source}}
    stream = mesh.generate(talk, outputs=["mind"], params=params, timeout=60)
    talk.say(turn("forever"))
    next(stream)
    stream.interrupt()
    talk.say(turn("next"))
    talk.end()
    assert [chunk.text for chunk in stream if chunk.text] == ["next"]


def test_a_stage_that_answered_before_its_input_ended_still_gets_that_end(mesh):
    talk = Talk()
    params = {"mind": {"do": "ramble", "size": 1, "pause": 0.01}, "mouth": {"do": "answer_early"}}
    stream = mesh.generate(talk, outputs=["mouth"], params=params, timeout=60)
    talk.say(turn("forever"))
    assert next(stream) == turn("x", source="mouth")
    stream.interrupt()
    talk.say(turn("next"))
    talk.end()
    assert list(stream) == [turn("next", turn=1, source="mouth")]
