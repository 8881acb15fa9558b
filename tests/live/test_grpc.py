"""The gRPC door to a live session, and the Python API over it."""

import asyncio
import gc
import json
import runpy
import signal
import subprocess
import sys
import threading
import wave

import grpc
import pytest
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import meshes
from http_stages import RATE
from live_stages import EDGES, STAGES, WORD_SECONDS
from meshes import eventually, metric
from paths import ROOT
from stagemesh import AsyncClient, Audio, Image, MeshError
from stagemesh.v1.live_pb2 import TalkRequest
from stagemesh.v1.live_pb2_grpc import LiveServiceStub

running, mesh = meshes.mesh_fixture(STAGES, EDGES)

with wave.open(str(ROOT / "examples/question.wav")) as file:
    QUESTION = Audio(pcm=file.readframes(file.getnframes()), sample_rate=file.getframerate())
WORD_SAMPLES = int(RATE * WORD_SECONDS)
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def quiet(seconds):
    rate = QUESTION.sample_rate
    return Audio(pcm=bytes(2 * round(rate * seconds)), sample_rate=rate)


def until(call, kind):
    events = []
    while not events or events[-1].kind != kind:
        events.append(next(call))
        assert kind == "problem" or events[-1].kind != "problem", events[-1]
    return events


def of(events, kind):
    return [event for event in events if event.kind == kind]


def text_of(events):
    return "".join(event.text for event in of(events, "text"))


def answer(call, *content, **settings):
    call.add(*content)
    call.respond(**settings)
    return until(call, "answer_ended")


def report(call, **settings):
    """What the model is given. It leaves the conversation as it was."""
    call.add("report", item_id="report")
    call.respond(aside=True, spoken=False, **settings)
    call.delete("report")
    seen = json.loads(text_of(until(call, "answer_ended")))
    return seen["messages"][:-1], seen["params"]


def sessions(mesh):
    return metric(mesh, "stagemesh_live_sessions")


def test_a_recording_is_answered_after_the_sending_side_closes(mesh):
    with mesh.call(model="test", timeout=60) as call:
        call.send(QUESTION)
        call.finish()
        events = list(call)
        with pytest.raises(MeshError, match="the call was finished"):
            call.send(QUESTION)
    kinds = [event.kind for event in events]
    assert kinds[:4] == ["started", "speech_started", "speech_stopped", "item_added"]
    (heard,), (ended,) = of(events, "transcript"), of(events, "answer_ended")
    assert events[0].model == "test"
    assert heard.item_id == events[1].item_id == events[3].item_id
    words = text_of(events).split()
    assert words == ["You", "said:", *heard.text.split()]
    assert (ended.status, ended.output_tokens, ended.error) == ("completed", len(words), None)
    samples = sum(len(event.audio.samples()) for event in of(events, "audio"))
    assert samples == len(words) * WORD_SAMPLES


def test_speech_from_another_thread_stops_the_answer(mesh):
    with mesh.call(timeout=60) as call:
        call.add("one two forever")
        call.respond()
        events = until(call, "audio")
        spoken = events[-1]
        if not of(events, "text"):  # It comes from another stage, and the sound may overtake it.
            until(call, "text")
        microphone = threading.Thread(target=lambda: (call.send(QUESTION), call.send(quiet(1))))
        microphone.start()
        ended = until(call, "answer_ended")[-1]
        assert (ended.status, ended.reason) == ("cancelled", "turn_detected")
        assert until(call, "answer_ended")[-1].status == "completed"
        microphone.join()
        call.truncate(spoken.item_id, 250)
        cut = until(call, "truncated")[-1]
        assert (cut.item_id, cut.ms, cut.text) == (spoken.item_id, 250, "You")
        assert report(call)[0][:2] == [["user", "one two forever"], ["assistant", "You"]]


def test_an_update_changes_only_what_it_sets(mesh):
    with mesh.call(instructions="Be brief.", params={"answer": {"words": 2}}, timeout=60) as call:
        call.update(params={"answer": {"tool_choice": "none"}}, options={"max_tokens": 9})
        call.update(tools=[TOOL], speed=2)
        messages, params = report(call)  # Unspoken, so the speed must not be refused.
        assert messages == [["system", "Be brief."]]
        assert params == {"words": 2, "tool_choice": "none", "max_tokens": 9, "tools": [TOOL]}
        assert report(call, instructions="Once.")[0] == [["system", "Once."]]
        call.update(instructions="", tools=None, params={"answer": {"words": None}})
        assert report(call) == ([], params | {"words": 0, "tools": []})
        sound = of(answer(call, "hello"), "audio")[0].audio
        assert len(sound.samples()) == WORD_SAMPLES // 2


def test_with_detection_off_the_caller_makes_the_turns(mesh):
    with mesh.call(turn_detection=False, transcription={"language": "fr"}, timeout=60) as call:
        call.send(QUESTION)
        call.clear()
        call.send(quiet(0.5))
        call.commit()
        events = until(call, "transcript")
        assert [event.kind for event in events] == ["started", "item_added", "transcript"]
        call.respond(tag="mine")
        events = until(call, "answer_ended")
        assert text_of(events) == "You said: a sound of 500 ms fr "
        assert of(events, "answer_started")[0].tag == of(events, "accepted")[0].tag == "mine"


@pytest.mark.parametrize("early_start", [True, False])
def test_detection_comes_back_on_as_it_was(mesh, early_start):
    before = metric(mesh, "stagemesh_live_early_starts_total")
    detection = {"enabled": False, "silence_ms": 1500, "early_start": early_start}
    with mesh.call(turn_detection=detection, transcription=False, timeout=60) as call:
        call.update(turn_detection=True)
        call.send(QUESTION)
        call.send(quiet(3))
        events = until(call, "answer_ended")
    length = len(QUESTION.samples()) * 1000 / QUESTION.sample_rate
    assert of(events, "speech_stopped")[0].ms > length + 800
    assert not of(events, "transcript")
    assert (metric(mesh, "stagemesh_live_early_starts_total") > before) == early_start


@pytest.mark.parametrize("transcription", [True, False])
def test_params_reach_the_transcriber(mesh, transcription):
    params = {"hear": {"language": "fr"}}
    with mesh.call(params=params, transcription=transcription, timeout=60) as call:
        assert text_of(answer(call, quiet(0.1))).split()[-2:] == ["ms", "fr"]


def test_a_call_may_only_transcribe(mesh):
    with mesh.call(transcribe_only=True, timeout=60) as call:
        call.send(QUESTION)
        call.finish()
        events = list(call)
    assert events[-1].text.startswith("a sound of")
    assert not of(events, "answer_started")


def test_items_are_added_in_place_and_media_is_not_sent_back(mesh):
    with mesh.call(timeout=60) as call:
        call.add("What is this?", Image(bytes(5 << 20)), item_id="picture")
        call.add("Gone.", item_id="gone")
        call.add("First.", role="system", previous_item_id="root")
        call.add("A cat.", role="assistant", previous_item_id="picture")
        call.delete("gone")
        assert report(call)[0] == [
            ["system", "First."],
            ["user", "What is this?", f"<image of {5 << 20} bytes>"],
            ["assistant", "A cat."],
        ]


def test_a_large_sound_comes_in_pieces_that_a_client_takes(mesh):
    speed = 1 / 512
    with mesh.call(speed=speed, options={"max_tokens": 1}, timeout=60) as call:
        events = answer(call, "hello")
    size = sum(len(event.audio.pcm) for event in of(events, "audio"))
    assert size == 2 * RATE * WORD_SECONDS / speed > 4 << 20
    assert (events[-1].status, events[-1].reason) == ("incomplete", "max_output_tokens")


def test_a_tool_is_called_and_its_result_is_answered(mesh):
    with mesh.call(tools=[TOOL], timeout=60) as call:
        (asked,) = of(answer(call, "Weather?"), "tool_call")
        assert (asked.name, json.loads(asked.arguments)) == ("weather", {"city": "Paris"})
        call.add("sunny", role="tool", call_id=asked.call_id)
        call.add("{}", role="assistant", call_id="mine", name="weather")
        call.add("windy", role="tool", call_id="mine")
        call.respond()
        events = until(call, "answer_ended")
        assert (text_of(events), of(events, "tool_call")) == ("You said: windy ", [])


@pytest.mark.parametrize("action", ["cancel_answer", "interrupt"])
def test_the_caller_stops_an_answer(mesh, action):
    with mesh.call(timeout=60) as call:
        call.add("forever")
        call.respond()
        until(call, "audio")
        getattr(call, action)()
        ended = until(call, "answer_ended")[-1]
        assert (ended.status, ended.reason) == ("cancelled", "client_cancelled")


def test_a_stages_error_fails_one_answer(mesh):
    with mesh.call(timeout=60) as call:
        ended = answer(call, "PERMISSION_DENIED")[-1]
        assert (ended.status, ended.error.code) == ("failed", StatusCode.PERMISSION_DENIED)
        assert ended.error.message == "stage 'answer': as asked"
        assert answer(call, "again")[-1].status == "completed"


def user(*content, **more):
    return {"add": {"item": {"role": "user", "content": content or [{"text": "hi"}], **more}}}


def option(name, value):
    return {"update": {"answer": {"instructions": "Lost.", "options": {name: value}}}}


def nested(depth):
    return {"list_value": {"values": [nested(depth - 1)]}} if depth else {}


MALFORMED = [
    ({}, "action"),
    ({"start": {}}, "start"),
    ({"audio": {"pcm": b"00"}}, "audio"),
    ({"audio": {"file": b"RIFF", "sample_rate": 16000}}, "audio"),
    ({"audio": {"pcm": b"0000", "sample_rate": 16000, "channels": 2}}, "audio"),
    ({"update": {"retention": float("nan")}}, "retention"),
    ({"update": {"turn_detection": {"threshold": float("nan")}}}, "threshold"),
    ({"update": {"turn_detection": {"enabled": False, "silence_ms": 2**32 - 1}}}, "silence_ms"),
    ({"update": {"answer": {"speed": 0}}}, "speed"),
    ({"update": {"answer": {"voice": "nobody"}}}, "voice"),
    ({"update": {"answer": {"instructions": "x" * (5 << 20)}}}, "settings"),
    (option("temperature", {"double_value": 0.5}), "temperature"),
    (option("params", {"int_value": 1}), "options.params"),
    (
        {"update": {"answer": {"params": {"detect": {"fields": {"a": {"int_value": 1}}}}}}},
        "params.detect",
    ),
    (option("tools", nested(30)), "tools"),
    (option("words", {"tensor_value": {"dtype": 2, "shape": [2], "data": b"00"}}), "words"),
    (option("n" * 100_000, {"tensor_value": {}}), "n" * 200),
    (user(role="robot"), "item.role"),
    (user({}), "item.content"),
    ({"add": {"item": {"role": "user"}}}, "item.content"),
    (user({"audio": {"pcm": b"00"}}), "item.content[0]"),
    (user({"image": {"data": b"0"}}, role="system"), "item.content[0]"),
    (user({"video": {"data": b"0"}}), "item.content"),
    (user(call_id="a"), "item.call_id"),
    (user(role="tool", call_id="a"), "item.call_id"),
    (user(role="assistant", call_id="a"), "item.name"),
    (user(id="x" * 200), "item.id"),
    ({"delete": {"item_id": "x" * (5 << 20)}}, "item_id"),
    ({"truncate": {"item_id": "none"}}, "item_id"),
    ({"commit": {}}, ""),
    ({"cancel": {}}, ""),
]


def test_what_is_malformed_is_refused_by_name_and_changes_nothing(mesh):
    requests = [{"start": {}}]
    requests += [{"tag": str(at), **each} for at, (each, _) in enumerate(MALFORMED)]
    requests += [user({"text": "Lost."}) | {"tag": "x" * 129}, user({"text": "report"})]
    requests += [{"respond": {"answer": {"spoken": False}}}]
    with grpc.insecure_channel(mesh.address) as channel:
        talk = LiveServiceStub(channel).Talk
        responses = list(talk((TalkRequest(**each) for each in requests), timeout=60))
    refused = [(r.tag, r.problem.error.param) for r in responses if r.HasField("problem")]
    assert refused == [*((str(at), name) for at, (_, name) in enumerate(MALFORMED)), ("", "tag")]
    seen = json.loads("".join(response.text.text for response in responses))
    assert seen["messages"] == [["user", "report"]]


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "must be `start`"),
        ([TalkRequest(commit={}).SerializeToString()], "must be `start`"),
        ([TalkRequest(start={}).SerializeToString(), b"\xff\xff"], "malformed"),
    ],
)
def test_a_stream_that_is_no_call_ends_with_a_status(mesh, messages, words):
    with grpc.insecure_channel(mesh.address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.stream_stream("/stagemesh.v1.LiveService/Talk")(iter(messages), timeout=60))
    assert caught.value.code() is StatusCode.INVALID_ARGUMENT
    assert words in caught.value.details()


@pytest.mark.parametrize(
    ("settings", "param"),
    [
        ({"voice": "nobody"}, "voice"),
        ({"transcribe_only": True, "instructions": "Hi."}, "answer"),
        ({"instruction": "Hi."}, "instruction"),
        ({"instructions": 5}, "instructions"),
        ({"turn_detection": {"silence": 5}}, "turn_detection"),
        ({"turn_detection": {"silence_ms": -5}}, "turn_detection"),
        ({"transcription": "yes"}, "transcription"),
        ({"params": {"words": 5}}, "params"),
    ],
)
def test_bad_settings_are_raised_on_entering(mesh, settings, param):
    with pytest.raises(MeshError) as caught, mesh.call(**settings):
        pass
    assert (caught.value.code, caught.value.param) == (StatusCode.INVALID_ARGUMENT, param)


def test_the_client_refuses_what_it_cannot_send(mesh):
    with mesh.call(timeout=60) as call:
        for wrong in (b"00", Audio(file=b"RIFF"), Audio(pcm="00", sample_rate=16000)):
            with pytest.raises(MeshError, match=r"PCM|audio"):
                call.send(wrong)
        with pytest.raises(MeshError, match="got dict"):
            call.add({"text": "hi"})
        assert answer(call, "hi")[-1].status == "completed"


def test_sending_to_a_call_that_has_failed_raises_why(mesh):
    call = mesh.call(voice="nobody")
    with pytest.raises(MeshError):
        next(call)
    with pytest.raises(MeshError) as caught:
        eventually(lambda: call.send(quiet(0.1)))
    assert caught.value.param == "voice"


@pytest.mark.parametrize("how", ["hang_up", "drop"])
def test_leaving_frees_the_session_and_its_requests(mesh, how):
    call = mesh.call()
    call.send(quiet(1))
    call.add("forever")
    call.respond()
    until(call, "audio")
    eventually(lambda: sessions(mesh) == 1)
    if how == "hang_up":
        call.hang_up()
        assert not of(call, "answer_ended")
        with pytest.raises(MeshError, match="hung up"):
            call.commit()
    else:
        del call
        gc.collect()
    eventually(lambda: sessions(mesh) == 0)


def test_a_frozen_client_is_found_by_keepalive(mesh):
    program = f"""
import os, signal, stagemesh
client = stagemesh.Client({mesh.address!r})
with client.call() as call:
    call.send(stagemesh.Audio(pcm=bytes(32000), sample_rate=16000))
    call.add("forever")
    call.respond()
    next(event for event in call if event.audio)
    print(flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as caller:
        try:
            assert caller.stdout.readline()
            eventually(lambda: sessions(mesh) == 1)
            caller.send_signal(signal.SIGSTOP)
            eventually(lambda: sessions(mesh) == 0)
        finally:
            caller.kill()


def test_the_example_saves_the_answer(mesh, tmp_path, capsys, monkeypatch):
    example = runpy.run_path(str(ROOT / "examples/live_call.py"))
    monkeypatch.setattr(example["time"], "sleep", lambda _: None)
    example["main"](mesh.address, str(tmp_path / "answer.wav"))
    monkeypatch.undo()
    heard, said, _ = capsys.readouterr().out.splitlines()
    assert said.strip() == heard.replace("heard:", "You said:")
    with wave.open(str(tmp_path / "answer.wav")) as file:
        assert file.getnframes() == len(said.split()) * WORD_SAMPLES


def test_reflection_lists_the_service(mesh):
    with grpc.insecure_channel(mesh.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "stagemesh.v1.LiveService" in database.get_services()
        file = database.FindFileContainingSymbol("stagemesh.v1.LiveService")
        assert file.name == "stagemesh/v1/live.proto"


def test_the_asyncio_client_sends_from_several_tasks(mesh):
    async def main():
        async with AsyncClient(mesh.address) as client:
            async with client.call(turn_detection=False, spoken=False, timeout=60) as call:
                await asyncio.gather(*(call.send(quiet(0.01)) for _ in range(100)))
                await call.commit()
                await call.respond()
                await call.finish()
                with pytest.raises(MeshError, match="the call was finished"):
                    await call.commit()
                events = [event async for event in call]
            assert (text_of(events), of(events, "audio")) == ("You said: a sound of 1000 ms ", [])

            async with client.call() as call:
                await anext(call)
                asyncio.get_running_loop().call_later(0.01, call.hang_up)
                assert [event async for event in call] == []

            with pytest.raises(MeshError, match="nobody"):
                async with client.call(voice="nobody"):
                    pass

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_write_that_meets_the_end_of_a_call_does_not_hide_its_status(mesh):
    async def send(call):
        while True:
            await call.send(quiet(0.1))

    async def main():
        async with AsyncClient(mesh.address) as client:
            for _ in range(30):
                call = client.call(voice="nobody")
                errors = await asyncio.gather(send(call), anext(call), return_exceptions=True)
                assert [error.param for error in errors] == ["voice", "voice"], errors
                stream = client.generate(iter(lambda: "x" * 3200, None), outputs=["nothing"])
                with pytest.raises(MeshError, match="nothing"):
                    await anext(stream)

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_caller_who_hangs_up_in_mid_sentence_is_not_answered(mesh):
    def heard():
        return metric(mesh, "stagemesh_stage_requests_total", stage="hear")

    half = Audio(pcm=QUESTION.pcm[: QUESTION.sample_rate * 2], sample_rate=QUESTION.sample_rate)
    before = heard()
    for _ in range(20):
        with mesh.call() as call:
            call.send(half)
            until(call, "speech_started")
    eventually(lambda: not sessions(mesh))
    assert heard() == before
    # What tells the two apart is a write, which succeeds only if the caller is still there.
    with grpc.insecure_channel(mesh.address) as channel:
        responses = LiveServiceStub(channel).Talk(iter([TalkRequest(start={})]))
        assert [each.WhichOneof("event") for each in responses] == ["started", None]
