"""The programs in examples/clients, each with its real client, against `stagemesh serve voice`."""

import base64
import json
import os
import re
import subprocess
import wave

import pytest

from http_kit import address_of, openai_client
from meshes import background, eventually, free_address, is_ready, wait_until_idle
from paths import ROOT
from realtime_kit import (
    HEARD,
    RATE,
    WEATHER,
    connected,
    overheard,
    sound_of,
    talk_over_an_answer,
    text_of,
    validated,
)
from stagemesh import Audio, Chunk, Client
from voice_kit import likeness, steady_voice, words

PYTHON = ROOT / ".venv/clients/bin/python"
EXAMPLES = ROOT / "examples/clients"
NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
}
# Pipecat names a level on each line. The others log only warnings and errors, and name none.
COMPLAINT = r"(?i)\| (error|critical)|traceback|failed|returned an error"
# A model's answer may have several lines, so only these begin a new text.
LABEL = r"(?m)^(assistant|function_call|greeting|interrupted|parsed|streamed|tool|user): "
ADA = "Person(name='Ada', age=36)"

pytestmark = [
    pytest.mark.models,
    pytest.mark.skipif(not PYTHON.exists(), reason="needs .venv/clients, which `make test` makes"),
]


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    voice = steady_voice(tmp_path_factory.mktemp("voice"))
    address = free_address()
    flags = ["--listen", address, "--http", "127.0.0.1:0", "--set", f"stages.speak.model={voice}"]
    with (
        background("serve", "voice", *flags, env=os.environ | NO_TELEMETRY) as server,
        Client(address) as client,
    ):
        # The weights may have to be downloaded.
        eventually(lambda: server.poll() is not None or is_ready(client), 240)
        assert server.poll() is None
        yield client


@pytest.fixture
def run(mesh, tmp_path):
    """Runs an example, and returns the labels that it printed, and their texts."""

    def run(program, *arguments, address=None):
        address = address or address_of(mesh)
        # Nothing is inherited, so the client finds no proxy, key or settings of the user's.
        environment = {
            "HOME": str(tmp_path),
            "OPENAI_BASE_URL": f"http://{address}/v1",
            "OPENAI_API_KEY": "unused",
            **NO_TELEMETRY,
        }
        tried = tmp_path / "addresses"
        fenced = [PYTHON, "-u", ROOT / "tests/clients/fenced.py", tried]
        done = subprocess.run(
            [*fenced, EXAMPLES / program, *arguments],
            env=environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=200,
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        assert not re.search(COMPLAINT, done.stderr)
        assert set(tried.read_text().split()) == {address}
        wait_until_idle(mesh)
        before, *parts = re.split(LABEL, done.stdout)
        assert not before
        return parts[::2], [text.removesuffix("\n") for text in parts[1::2]]

    return run


def transcript(mesh, audio):
    return "".join(chunk.text for chunk in mesh.generate(Chunk(audio=audio), outputs=["listen"]))


def tells_the_weather(answer):
    """Only the tool knows these."""
    return {"foggy", "17"} & set(words(answer))


@pytest.mark.parametrize("program", ["pipecat_voice.py", "livekit_voice.py"])
def test_a_voice_agent_greets_hears_calls_a_tool_and_answers_aloud(run, mesh, tmp_path, program):
    sound = tmp_path / "answer.wav"
    labels, texts = run(program, EXAMPLES / "weather.wav", sound)
    assert labels == ["assistant", "user", "tool", "assistant"]
    greeting, heard, city, answer = texts
    assert words(greeting)
    assert words(heard) == words("Tell me the weather in Paris.")
    assert city == "Paris"
    assert tells_the_weather(answer)
    assert likeness(transcript(mesh, Audio.from_file(sound)), f"{greeting} {answer}") > 0.75


def test_the_official_client_talks_over_an_answer_from_an_open_microphone(mesh):
    question = "What is the capital of France?"
    asked = {"model": "voice", "voice": "alloy", "input": question, "response_format": "pcm"}
    spoken = openai_client(mesh).audio.speech.create(**asked).content
    with connected(mesh) as call:
        answer, sound = talk_over_an_answer(call, spoken)
    heard = [words(each["transcript"]) for each in call.of(HEARD)]
    assert heard == [words("Tell me about the ocean in five sentences."), words(question)]
    assert "ocean" in words(text_of(call.of("response.done")[0]["response"]))
    assert answer["status"] == "completed"
    assert "paris" in words(text_of(answer))
    assert likeness(transcript(mesh, Audio(pcm=sound, sample_rate=RATE)), text_of(answer)) > 0.75
    # The first turn is not computed again.
    usage = answer["usage"]
    assert 0 < usage["input_token_details"]["cached_tokens"] < usage["input_tokens"]
    wait_until_idle(mesh)


@pytest.mark.parametrize(
    "program, first", [("pipecat_realtime.py", "greeting"), ("livekit_realtime.py", "interrupted")]
)
def test_a_realtime_agent_greets_is_interrupted_and_calls_a_tool(
    run, mesh, tmp_path, program, first
):
    sound = tmp_path / "answer.wav"
    with overheard(address_of(mesh)) as (address, sent, received):
        labels, texts = run(program, WEATHER, sound, address=address)
    said = dict(zip(labels, texts, strict=True))
    assert sorted(labels) == ["assistant", first, "tool", "user"]
    assert words(said["user"]) == words("Tell me the weather in Paris.")
    assert said["tool"] == "Paris"
    assert tells_the_weather(said["assistant"])

    events = list(map(validated, received))
    # LiveKit's own cancel races with the server's, and it passes over this error if it loses.
    errors = {each["error"]["code"] for each in events if each["type"] == "error"}
    assert errors <= {"response_cancel_not_active"}
    greeting, call, answer = (e["response"] for e in events if e["type"] == "response.done")
    assert [each["type"] for each in call["output"]] == ["function_call"]
    assert words(text_of(answer)) == words(said["assistant"])
    # The file begins with as much of the greeting as was played, whose broken word misleads.
    size = len(sound_of(each for each in events if each.get("response_id") == answer["id"]))
    with wave.open(str(sound)) as file:
        played = Audio(pcm=file.readframes(file.getnframes())[-size:], sample_rate=RATE)
    assert likeness(transcript(mesh, played), said["assistant"]) > 0.6
    # The client said how much of the greeting it had played, and the server took its word.
    (cut,) = (each for each in map(json.loads, sent) if each["type"].endswith("item.truncate"))
    assert cut["item_id"] == greeting["output"][0]["id"]
    cuts = [each for each in events if each["type"] == "conversation.item.truncated"]
    assert cuts[-1]["audio_end_ms"] == cut["audio_end_ms"]
    # The question stopped it while it was being written, or while it was playing.
    sent_bytes = sum(
        len(base64.b64decode(each["delta"]))
        for each in events
        if each["type"] == "response.output_audio.delta" and each["item_id"] == cut["item_id"]
    )
    assert greeting["status"] == "cancelled" or cut["audio_end_ms"] < 500 * sent_bytes // RATE


def test_langchain_calls_a_tool_and_gets_structured_output(run):
    labels, texts = run("langchain_chat.py")
    assert labels == ["tool", "assistant", "parsed"]
    city, answer, person = texts
    assert city == "Paris"
    assert tells_the_weather(answer)
    assert person == ADA


def test_the_agents_sdk_calls_a_tool_whole_and_streamed(run):
    labels, texts = run("agents_sdk.py")
    assert labels == ["tool", "assistant", "tool", "streamed", "assistant"]
    first_city, first_answer, second_city, streamed, second_answer = texts
    assert (first_city, second_city) == ("Paris", "London")
    assert tells_the_weather(first_answer)
    assert tells_the_weather(second_answer)
    assert streamed == second_answer


def test_the_official_client_parses_an_object_and_gets_one_call(run):
    labels, texts = run("openai_client.py")
    assert labels == ["parsed", "function_call"]
    person, call = texts
    assert person == ADA
    name, arguments = call.split(" ", 1)
    assert (name, json.loads(arguments)) == ("get_weather", {"city": "Paris"})
