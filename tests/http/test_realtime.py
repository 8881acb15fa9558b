"""/v1/realtime through the official client, on plain stages and the real detector."""

import asyncio
import io
import json
import time

import numpy as np
import pytest
import soundfile

from http_stages import PITCH
from live_stages import EDGES, STAGES, WORD_SECONDS
from meshes import mesh_fixture
from realtime_kit import (
    HEARD,
    PICTURE,
    RATE,
    TOOL,
    WEATHER,
    connected,
    encoded,
    heard,
    message,
    nested,
    pcm_of,
    report,
    said,
    sound_of,
    text_of,
)
from stagemesh import Audio
from stagemesh_coordinator.http.openai.realtime.answering import Answering
from stagemesh_coordinator.http.openai.realtime.setup import Setup
from stagemesh_coordinator.http.openai.realtime.writing import Writer
from stagemesh_coordinator.live import events
from stagemesh_coordinator.live.settings import Reply
from stagemesh_coordinator.tasks import sound

running, mesh = mesh_fixture(STAGES, EDGES)
PCM = {"type": "audio/pcm", "rate": RATE}
SECOND = bytes(2 * RATE)


@pytest.fixture
def call(mesh):
    with connected(mesh) as call:
        call.until("session.created")
        yield call


def kinds(sent):
    names = [each["type"] for each in sent]
    return [name for at, name in enumerate(names) if name not in names[:at]]


def pitch_of(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def test_a_new_session_shows_what_it_does(call):
    session = call.events[0]["session"]
    assert (session["model"], session["output_modalities"]) == ("test", ["audio"])
    assert session["expires_at"] == pytest.approx(time.time() + 3600, abs=120)
    assert session["audio"]["input"] == {
        "format": PCM,
        "transcription": {"model": "test"},
        "noise_reduction": None,
        "turn_detection": {
            "type": "server_vad",
            "threshold": 0.5,
            "prefix_padding_ms": 300,
            "silence_duration_ms": 500,
            "idle_timeout_ms": None,
            "create_response": True,
            "interrupt_response": True,
        },
    }
    assert call.update(**session) == session


def test_a_spoken_turn_and_its_answer_come_in_the_protocols_order(call):
    call.append(SECOND + pcm_of(WEATHER) + SECOND)
    response = call.done()
    assert kinds(each for each in call.events[1:] if "transcript" not in each["type"]) == [
        *(f"input_audio_buffer.{n}" for n in ("speech_started", "speech_stopped", "committed")),
        *("conversation.item.added", "conversation.item.done", "response.created"),
        *("response.output_item.added", "response.content_part.added"),
        *("response.output_audio.delta", "response.output_audio.done"),
        *("response.content_part.done", "response.output_item.done", "response.done"),
    ]
    started, stopped, committed = call.events[1:4]
    question, answer = call.of("conversation.item.added")
    (words,) = call.of(HEARD)
    ids = {each["item_id"] for each in (started, stopped, committed, words)}
    assert ids == {question["item"]["id"]} == {answer["previous_item_id"]}
    assert 600 < started["audio_start_ms"] < 1500 < 2500 < stopped["audio_end_ms"]
    assert (question["item"]["content"][0]["transcript"], answer["item"]["content"]) == (None, [])
    deltas = "".join(each["delta"] for each in call.of("response.output_audio_transcript.delta"))
    assert deltas == text_of(response) == f"You said: {words['transcript']} "
    samples = np.frombuffer(sound_of(call.events), "<i2")
    assert len(samples) == pytest.approx(len(deltas.split()) * WORD_SECONDS * RATE, abs=8)
    assert pitch_of(samples, RATE) == pytest.approx(PITCH, abs=5)
    assert response["usage"]["output_tokens"] == len(deltas.split())


def test_speech_cancels_an_answer_and_the_client_says_what_was_played(call):
    call.add(message("one two three forever"))
    call.send("response.create")
    while len(sound_of(call.events)) < len(SECOND):
        item_id = call.until("response.output_audio.delta")["item_id"]
    # The words come from another stage, and their sound may overtake them.
    while len(call.of(words := "response.output_audio_transcript.delta")) < 3:
        call.until(words)
    call.append(pcm_of(WEATHER) + SECOND)
    assert call.done()["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
    assert call.done()["status"] == "completed"
    call.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=800)
    assert call.until("conversation.item.truncated")["audio_end_ms"] == 800
    assert report(call)["messages"][1][1].split() == ["You", "said:", "one"]
    late = {"item_id": item_id, "content_index": 0, "audio_end_ms": 10**400}
    assert call.refusal("conversation.item.truncate", **late)["param"] == "audio_end_ms"


def test_a_client_cancels_or_clears_what_it_has_not_played(call):
    error = call.refusal("response.cancel")
    assert error["code"] == "response_cancel_not_active"
    assert error["message"].startswith("Cancellation failed")
    call.add(message("forever"))
    call.send("response.create")
    assert call.refusal("response.create")["code"] == "conversation_already_has_active_response"
    call.send("response.cancel")
    assert call.done()["status_details"]["reason"] == "client_cancelled"
    long = call.respond("go", words=400)
    call.send("output_audio_buffer.clear")
    assert call.until("output_audio_buffer.cleared")["response_id"] == long["id"]
    assert "w399" in text_of(long)
    assert "w399" not in report(call)["messages"][-2][1]


def test_without_detection_the_client_commits_and_asks(call):
    call.update(**heard(turn_detection=None, transcription={"language": "de"}))
    call.append(SECOND)
    call.send("input_audio_buffer.clear")
    call.until("input_audio_buffer.cleared")
    assert call.refusal("input_audio_buffer.commit")["code"] == "input_audio_buffer_commit_empty"
    for piece in (SECOND[:1000], b"", SECOND[1000:24000]):
        call.append(piece)
    # Every later sample would be made of two halves.
    assert call.refusal("input_audio_buffer.append", audio=encoded(bytes(961)))["param"] == "audio"
    call.send("input_audio_buffer.commit")
    assert call.until(HEARD)["usage"] == {"type": "duration", "seconds": 0.5}
    assert not call.of("response.created")
    assert text_of(call.respond()) == "You said: a sound of 500 ms de "


def test_a_recording_with_an_empty_transcript_is_heard_with_the_stages_params(call):
    call.update(params={"hear": {"language": "fr"}, "answer": {"words": 1}})
    recording = {"type": "input_audio", "audio": encoded(SECOND), "transcript": ""}
    assert text_of(call.respond(recording)) == "You said: a sound of 1000 ms fr w0 "


def test_a_recording_that_cannot_be_transcribed_is_no_error_event(call):
    call.update(params={"hear": {"language": 5}})
    call.add(message({"type": "input_audio", "audio": encoded(SECOND)}, id="a"))
    failed = call.until("conversation.item.input_audio_transcription.failed")
    assert (failed["item_id"], failed["content_index"]) == ("a", 0)
    assert "language" in failed["error"]["message"]


def test_a_quiet_caller_is_spoken_to(call):
    call.update(**heard(turn_detection={"idle_timeout_ms": 1}))
    call.add(message("hi"))
    time.sleep(0.01)
    call.append(SECOND[:960])
    timeout = call.until("input_audio_buffer.timeout_triggered")
    assert call.until("input_audio_buffer.committed")["item_id"] == timeout["item_id"]
    assert call.done()["status"] == "completed"


@pytest.mark.parametrize(("kind", "law"), [("audio/pcmu", "ULAW"), ("audio/pcma", "ALAW")])
def test_g711_goes_both_ways_as_another_library_has_it(call, kind, law):
    raw = {"samplerate": 8000, "format": "RAW", "subtype": law}
    format = {"format": {"type": kind}}
    call.update(audio={"input": format, "output": format})
    question = np.pad(np.frombuffer(pcm_of(WEATHER, 8000), "<i2"), (0, 8000))
    soundfile.write(file := io.BytesIO(), question, **raw)
    call.append(file.getvalue())
    words = text_of(call.done()).split()
    assert 1200 < int(words[-2]) < len(question) / 8 - 900
    samples, _ = soundfile.read(io.BytesIO(sound_of(call.events)), channels=1, **raw)
    assert len(samples) == pytest.approx(len(words) * WORD_SECONDS * 8000, abs=2)
    assert pitch_of(samples, 8000) == pytest.approx(PITCH, abs=5)
    assert samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.03)


def test_an_update_merges_and_reaches_the_stages(call):
    call.update(instructions="Be brief.", tools=[TOOL], words=2, **said(voice={"id": "high"}))
    call.update(**heard(turn_detection={"threshold": 0.7, "idle_timeout_ms": 9000}))
    session = call.update(
        model="gpt-realtime-2.1",
        instructions=None,
        tool_choice="none",
        max_output_tokens=3,
        tracing="auto",
        **heard(turn_detection={"idle_timeout_ms": None}, noise_reduction={"type": "far_field"}),
    )
    detection = session["audio"]["input"]["turn_detection"]
    assert (detection["threshold"], detection["idle_timeout_ms"]) == (0.7, None)
    assert (session["instructions"], session["tools"]) == ("Be brief.", [TOOL])
    response = call.respond("a b c", **said(speed=1.25))
    assert response["status_details"] == {"type": "incomplete", "reason": "max_output_tokens"}
    samples = np.frombuffer(sound_of(call.events), "<i2")
    assert len(samples) == pytest.approx(3 * WORD_SECONDS * RATE / 1.25, abs=RATE / 1000)
    assert pitch_of(samples, RATE) == pytest.approx(2 * PITCH, abs=10)
    seen = report(call, instructions=None)
    assert (seen["messages"][0], seen["params"]["words"]) == (["system", "Be brief."], 2)
    semantic = {"type": "semantic_vad", "eagerness": "high"}
    session = call.update(instructions="", tools=[], words=None, **heard(turn_detection=semantic))
    assert session["audio"]["input"]["turn_detection"].items() > semantic.items()
    seen = report(call, max_output_tokens="inf")
    assert seen["messages"][0][0] == "user"
    assert seen["params"] == {"tools": [], "words": 0, "tool_choice": "none", "max_tokens": 1000}


def test_the_history_is_edited_anywhere(call):
    recording = {"type": "input_audio", "audio": encoded(SECOND), "transcript": "given"}
    speech = {"type": "output_audio", "transcript": "spoken"}
    assert call.add(message("first", PICTURE, id="a"))["previous_item_id"] is None
    assert call.add(message(recording, id="c"))["previous_item_id"] == "a"
    call.add(message(speech, role="assistant", id="b"), previous_item_id="a")
    call.add(message("rule", role="system"), previous_item_id="root")
    call.add(
        message(PICTURE | {"detail": "low"}, id="d", object="realtime.item", status="completed")
    )
    call.send("conversation.item.delete", item_id="d")
    assert call.until("conversation.item.deleted")["item_id"] == "d"
    for item_id, part in (("a", PICTURE), ("b", speech), ("c", recording)):
        call.send("conversation.item.retrieve", item_id=item_id)
        assert call.until("conversation.item.retrieved")["item"]["content"][-1] == part
    assert report(call)["messages"][:4] == [
        ["system", "rule"],
        ["user", "first", "<image of 5 bytes>"],
        ["assistant", "spoken"],
        ["user", "given"],
    ]
    twice = call.refusal("conversation.item.create", item=message("again", id="a"))
    assert twice["code"] == "item_create_duplicate_item_id"
    unknown = call.refusal("conversation.item.retrieve", item_id="d")
    assert unknown["code"] == "item_retrieve_invalid_item_id"


def test_a_tool_is_called_and_its_result_is_answered(call):
    call.update(tools=[TOOL], tool_choice={"type": "function", "name": "weather"})
    (item,) = call.respond("hello")["output"]
    assert (item["name"], json.loads(item["arguments"])) == ("weather", {"city": "Paris"})
    assert kinds(call.events[-8:]) == [
        *("response.created", "response.output_item.added", "conversation.item.added"),
        *(f"response.function_call_arguments.{each}" for each in ("delta", "done")),
        *("response.output_item.done", "conversation.item.done", "response.done"),
    ]
    assert call.events[-6]["item"]["arguments"] == ""
    call.add({"type": "function_call_output", "call_id": item["call_id"], "output": "fog"})
    assert text_of(call.respond()) == "You said: fog "
    forced = {"type": "function", "function": {"name": "weather"}}
    assert report(call)["params"]["tool_choice"] == forced


def test_a_response_outside_the_conversation_runs_beside_it_and_leaves_no_item(call):
    call.add(message("forever", id="a"))
    call.send("response.create")
    call.until("response.output_audio.delta")
    input = [{"type": "item_reference", "id": "a"}, message("report")]
    aside = call.respond(
        conversation="none", input=input, metadata={"for": "me"}, output_modalities=["text"]
    )
    assert json.loads(text_of(aside))["messages"] == [["user", "forever"], ["user", "report"]]
    assert (aside["metadata"], aside["conversation_id"]) == ({"for": "me"}, None)
    first, second = (each["response"] for each in call.of("response.created"))
    assert second["metadata"] == {"for": "me"}
    assert len(call.of("conversation.item.added")) == 2
    call.send("response.cancel", response_id=first["id"])
    assert call.done()["status"] == "cancelled"


def test_a_stages_error_fails_one_response_and_is_no_error_event(call):
    failed = call.respond("INTERNAL")
    assert failed["status"] == "failed"
    assert failed["status_details"]["error"]["message"] == "stage 'answer': as asked"
    assert call.respond("again")["status"] == "completed"


@pytest.mark.parametrize("query", [{"intent": "transcription"}, {}])
def test_a_transcription_session_gives_words_and_no_responses(mesh, query):
    with connected(mesh, **query) as call:
        assert call.read()["session"]["type"] == query.get("intent", "realtime")
        call.update(
            type="transcription", **heard(transcription={"model": "whisper-1", "delay": "low"})
        )
        call.append(2 * (pcm_of(WEATHER) + SECOND))
        words = [call.until(HEARD) for _ in range(2)]
        assert call.refusal("response.create")["param"] == "type"
    turns = call.of("input_audio_buffer.committed")
    assert {each["item_id"] for each in words} == {each["item_id"] for each in turns}
    assert turns[1]["previous_item_id"] == turns[0]["item_id"]
    assert not call.of("response.created")


def test_a_session_that_cannot_answer_refuses_the_fields_of_answers(mesh):
    with connected(mesh, intent="transcription") as call:
        session = call.read()["session"]
        for path in ("instructions", "temperature", "audio.output"):
            error = call.refusal("session.update", session=nested(path, "a"))
            assert error["param"] == f"session.{path}"
        assert call.update(**session, instructions=None) == session


def test_sound_that_cannot_be_resampled_fails_its_response(monkeypatch):
    monkeypatch.setattr(sound, "_HAS_AV", False)
    writer = Writer(Setup("sess", "test", 0, "realtime", Answering(True), None, None, None))
    for event in (
        events.AnswerStarted("resp", Reply()),
        events.Speech("resp", "item", Audio(pcm=SECOND, sample_rate=22050)),
        events.AnswerEnded("resp", "completed", "", [], events.Usage()),
    ):
        sent = asyncio.run(writer.render(event))
    assert sent[0]["response"]["status"] == "failed"
    assert "stagemesh[audio]" in sent[0]["response"]["status_details"]["error"]["message"]
