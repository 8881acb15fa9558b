"""What /v1/realtime refuses: it names the field, changes nothing, and the call goes on."""

import copy
import json
import re

import pytest

from live_stages import EDGES, STAGES
from meshes import mesh_fixture
from realtime_kit import (
    PICTURE,
    TOOL,
    WAV,
    connected,
    heard,
    message,
    nested,
    report,
    text_of,
)

running, mesh = mesh_fixture(STAGES, EDGES)


@pytest.fixture
def call(mesh):
    with connected(mesh) as call:
        call.until("session.created")
        yield call


REFUSED = {
    "type": "translation",
    "instructions": 5,
    "instruction": "a typo",
    "modalities": ["text"],
    "turn_detection": None,
    "output_modalities": ["video"],
    "max_output_tokens": 0,
    "temperature": 0.3,
    "tool_choice": "any",
    "prompt": {"id": "stored"},
    "include": ["item.input_audio_transcription.logprobs"],
    "reasoning.effort": "much",
    "truncation": "never",
    "audio.input.format.type": "audio/opus",
    "audio.input.format.rate": 16000,
    "audio.input.turn_detection.threshold": float("nan"),
    "audio.input.turn_detection.silence_duration_ms": -1,
    "audio.input.turn_detection.eagerness": "high",
    "audio.input.turn_detection.treshold": 0.1,
    "audio.input.turn_detection.silence_ms": 100,
    "audio.input.noise_reduction.type": "loud",
    "audio.input.format.channels": 2,
    "audio.input.transcription.locale": "de",
    "audio.input.sample_rate": 16000,
    "audio.output.language": "de",
    "audio.voice": "high",
    "reasoning.budget": 5,
    "transcription": {"language": "de"},
    "tool": [TOOL],
    "audio.input.transcription.prompt": "no stage reads this",
    "audio.output.voice": "nobody",
    "audio.output.speed": 3,
}


def test_a_refused_field_is_named_and_nothing_changes(call):
    for path, value in REFUSED.items():
        fields = {"instructions": "New."} | nested(path, value)
        error = call.refusal("session.update", session=fields)
        assert error["param"] == f"session.{path}"
        assert f"'session.{path}'" in error["message"]
    for path in ("audio.output.voice", "temperature", "max_output_tokens", "modalities"):
        error = call.refusal("response.create", response=nested(path, REFUSED[path]))
        assert error["param"] == f"response.{path}"
    for path, response in {
        "tools[0].type": {"tools": [{"type": "mcp", "server_label": "a"}]},
        "tools[0].input_schema": {"tools": [TOOL | {"input_schema": {}}]},
        "metadata": {"metadata": {"a": 1}},
        "audio.input": heard(turn_detection={}),
        "truncation": {"truncation": "auto"},
        "input": {"input": [{"type": "item_reference", "id": "none"}]},
        "input[0].content[0].type": {"input": [message(PICTURE, role="system")]},
    }.items():
        error = call.refusal("response.create", response=response)
        assert error["param"] == f"response.{path}" and "did you mean" not in error["message"]
    for path, (type, fields) in {
        "instructions": ("response.create", {"instructions": "Outside its `response`."}),
        "after": ("conversation.item.create", {"item": message("a"), "after": "root"}),
        "item.text": ("conversation.item.create", {"item": message(text="a")}),
        "item.content[0].format": ("conversation.item.create", {"item": message(WAV)}),
        "sample_rate": ("input_audio_buffer.append", {"audio": "AAAAAAAA", "sample_rate": 8000}),
    }.items():
        assert call.refusal(type, **fields)["param"] == path
    # An error waits in memory until it is read.
    assert len(str(call.refusal("session.update", session={"params": {"a" * 10**5: 1}}))) < 2000
    assert call.refusal("session.update", session={"instructions": "a" * 2**20})["param"]
    assert call.update() == call.events[0]["session"]
    assert report(call)["messages"] == [["user", "report"]]


def test_a_malformed_frame_gets_an_error_and_the_call_goes_on(call):
    update = '{"type": "session.update", "session": %s}'
    schema = update % '{"tools": [{"type": "function", "name": "a", "parameters": {"a": %s}}]}'
    append = '{"type": "input_audio_buffer.append", "audio": "%s"}'
    for frame, cause in [
        ("", "JSON"),
        ("[]", "an object"),
        (b"\0\1", "text frame"),
        ("{}", "'type' is required"),
        ('{"type": "\\ud83d"}', "'type' is not supported"),
        ("[" * 100_000, "nested too deeply"),
        (update % ("9" * 5000), "too long a number"),
        (schema % ("[" * 500 + "]" * 500), "nested"),
        (schema % "NaN", "not finite"),
        (schema % "1e999", "not finite"),
        (append % "é", "not base64"),
        (append % "AAAAA", "not base64"),
        (append % ("A" * 24 * 2**20), "limit of 16 MiB"),
    ]:
        call.connection.send_raw(frame)
        assert cause in call.until("error")["error"]["message"]
    call.update(**heard(turn_detection=None))
    call.append(bytes(15 * 2**20))
    call.connection.send_raw(
        json.dumps({"type": "conversation.item.create", "item": message("\ud83d")})
    )
    assert text_of(call.respond()) == "You said: \ufffd "


def variants(value):
    """The value with each of its parts, in turn, replaced by each kind of nonsense."""
    yield from (None, True, -1, 10**400, float("inf"), "", "\ud83d", [[]], {"": {}})
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            for each in variants(value[key]):
                changed = copy.copy(value)
                changed[key] = each
                yield changed


def test_no_value_of_any_field_fails_the_server(call):
    session = call.events[0]["session"] | {"tools": [TOOL], "reasoning": {"effort": "low"}}
    session["truncation"] = {"type": "retention_ratio", "retention_ratio": 0.8}
    session["tool_choice"] = {"type": "function", "name": "weather"}
    session["params"] = {"answer": {"words": 1}}
    session["audio"]["input"]["transcription"] |= {"language": "en", "keywords": []}
    recording = {"type": "input_audio", "audio": "AAAAAAAA", "transcript": "a"}
    response = {"conversation": "none", "metadata": {"a": "b"}, "input": [message("a", id="b")]}
    spoken = call.respond("hello")["output"][0]["id"]
    valid = {
        "conversation.item.truncate": {"item_id": spoken, "content_index": 0, "audio_end_ms": 1},
        "session.update": {"session": session, "event_id": "a"},
        "input_audio_buffer.append": {"audio": "AAAA"},
        "conversation.item.create": {"item": message("a", PICTURE, recording)},
        "conversation.item.retrieve": {"item_id": spoken},
        "conversation.item.delete": {"item_id": spoken},
        "response.create": {"response": response},
        "response.cancel": {"response_id": "a"},
    }
    tool_call = {"type": "function_call", "name": "a", "call_id": "a", "arguments": "{}", "id": "c"}
    result = {"type": "function_call_output", "call_id": "a", "output": "a"}
    items = [("conversation.item.create", {"item": each}) for each in (tool_call, result)]
    for type, fields in [*valid.items(), *items]:
        for event in variants({"type": type, **fields}):
            call.connection.send_raw(json.dumps(event))
        call.send("input_audio_buffer.clear")
        while call.read()["type"] != "input_audio_buffer.cleared":
            pass
    errors = [each["error"] for each in call.of("error")]
    assert len(errors) > 500
    assert not [each for each in errors if each["type"] == "server_error"]
    # Those that name no field are about the frame, or about what the session is doing.
    causes = "'the event' must be an object|active response|Cancellation failed|4 answers outside"
    assert not [e for e in errors if not (e["param"] or re.search(causes, e["message"]))]
