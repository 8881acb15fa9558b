"""The built-in voice pipeline, end to end, on small real models."""

import queue
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from grpc import StatusCode

import stagemesh
from http_kit import audio_of, openai_client, recording, user, working
from meshes import eventually, metric
from paths import ROOT
from stagemesh import Audio, Chunk, MeshError
from voice_kit import encode, likeness, steady_voice, words

pytestmark = pytest.mark.models

QUESTION = ROOT / "examples" / "question.wav"
ASKED = "Tell me about the ocean in five sentences."
SAMPLES = soundfile.read(QUESTION, dtype="float32")[0]
STEREO = np.stack([SAMPLES, SAMPLES / 2], axis=1)


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    overrides = [
        "stages.listen.model=openai/whisper-tiny",
        "stages.think.model=HuggingFaceTB/SmolLM2-135M-Instruct",
        f"stages.speak.model={steady_voice(tmp_path_factory.mktemp('voice'))}",
    ]
    with stagemesh.launch("voice", overrides=overrides) as client:
        yield client


def ask(mesh, inputs, max_tokens=16, **options):
    params = {"think": {"max_tokens": max_tokens}}
    return list(mesh.generate(inputs, params=params, timeout=120, **options))


def text(chunks, source, turn=0):
    return "".join(c.text for c in chunks if c.source == source and c.turn == turn)


def transcribe(mesh, inputs):
    return text(mesh.generate(inputs, outputs=["listen"], timeout=120), "listen")


def test_a_whisper_checkpoint_is_served_by_its_name():
    with stagemesh.launch("openai/whisper-tiny", cpu=True) as client:
        chunks = client.generate(Chunk(audio=Audio.from_file(QUESTION)), timeout=120)
        assert text(chunks, "listen") == ASKED


def test_a_spoken_question_gets_a_streamed_spoken_answer(mesh):
    chunks = ask(mesh, Chunk(audio=Audio.from_file(QUESTION)), max_tokens=60)
    answer = text(chunks, "think")
    assert text(chunks, "listen") == ASKED
    assert "ocean" in words(answer)
    assert text(chunks, "speak") == answer
    first_sound = next(at for at, chunk in enumerate(chunks) if chunk.audio)
    assert text(chunks[first_sound:], "think"), "speech starts while the text is being written"
    speech = [Chunk(audio=chunk.audio) for chunk in chunks if chunk.audio]
    assert likeness(transcribe(mesh, speech), answer) > 0.75


@pytest.mark.parametrize(
    ("format", "subtype", "rate"),
    [
        ("WAV", "FLOAT", 8000),
        ("FLAC", "PCM_24", 96000),
        ("MP3", None, 44100),
        ("OGG", "VORBIS", 22050),
        ("OGG", "OPUS", 48000),
    ],
)
def test_each_format(mesh, format, subtype, rate):
    file = encode(STEREO, format, subtype, rate)
    assert likeness(transcribe(mesh, Chunk(audio=Audio(file=file))), ASKED) > 0.8


def test_pcm_streamed_as_from_a_microphone(mesh):
    pcm = encode(STEREO, "RAW", "PCM_16", 48000)
    chunks = (
        Chunk(audio=Audio(pcm=pcm[at : at + 3840], sample_rate=48000, channels=2))
        for at in range(0, len(pcm), 3840)
    )
    assert words(transcribe(mesh, chunks)) == words(ASKED)


def test_text_and_a_one_word_answer(mesh):
    chunks = ask(mesh, "What is the capital of France?", max_tokens=1)
    assert text(chunks, "listen") == ""
    (word,) = words(text(chunks, "think"))
    assert [words(chunk.text) for chunk in chunks if chunk.audio] == [[word]]


def test_chat_history(mesh):
    history = [
        {"role": "user", "content": "My dog is called Biscuit."},
        {"role": "assistant", "content": "What a fine name for a dog."},
    ]
    chunks = ask(mesh, Chunk(messages=history, text="What is my dog called?"))
    assert "biscuit" in words(text(chunks, "speak"))


def test_a_conversation_mixes_speech_and_text(mesh):
    turns = [
        Chunk(text="What is the capital of France?", segment_end=True),
        Chunk(audio=Audio.from_file(QUESTION), segment_end=True),
        Chunk(text="What is the capital of Italy?", segment_end=True),
    ]
    answered = queue.Queue()

    def one_after_each_answer():
        for turn in turns:
            yield turn
            answered.get(timeout=120)

    chunks = []
    params = {"think": {"max_tokens": 12}}
    for chunk in mesh.generate(one_after_each_answer(), params=params, timeout=120):
        chunks.append(chunk)
        if chunk.source == "speak" and chunk.segment_end:
            answered.put(chunk.turn)
    assert [text(chunks, "listen", turn) for turn in range(3)] == ["", ASKED, ""]
    for turn, expected in enumerate(["paris", "ocean", "rome"]):
        assert expected in words(text(chunks, "speak", turn))
    assert {chunk.turn for chunk in chunks if chunk.audio} == {0, 1, 2}


def test_silence_gets_no_answer(mesh):
    chunks = ask(mesh, Chunk(audio=Audio(file=encode(0 * SAMPLES))))
    assert not any(chunk.text or chunk.audio for chunk in chunks)


def test_text_may_enter_at_speak(mesh):
    chunks = mesh.generate("Good morning. It is **warm** today.", entry="speak", timeout=120)
    spoken = [chunk.text for chunk in chunks if chunk.audio]
    assert spoken == ["Good morning.", " It is **warm** today."]


def test_undecodable_audio_fails_only_its_request(mesh):
    with pytest.raises(MeshError, match="Format not recognised") as raised:
        ask(mesh, Chunk(audio=Audio(file=b"this is not audio" * 9)))
    assert (raised.value.code, raised.value.stage) == (StatusCode.INVALID_ARGUMENT, "listen")
    assert transcribe(mesh, Chunk(audio=Audio.from_file(QUESTION))) == ASKED


def test_an_openai_program_holds_a_spoken_exchange(mesh, tmp_path):
    api, follow_up = openai_client(mesh), "What is the capital of France?"
    speech = api.audio.speech.create(model="voice", voice="alloy", input=follow_up)
    speech.write_to_file(tmp_path / "next.mp3")
    soundfile.write(tmp_path / "next.wav", *soundfile.read(tmp_path / "next.mp3"))

    def heard(name):
        return api.audio.transcriptions.create(model="voice", file=tmp_path / name).text

    assert words(heard("next.mp3")) == words(follow_up), "it is read aloud, not answered"
    command = [sys.executable, QUESTION.with_name("openai_voice.py"), QUESTION, "next.wav"]
    command += [f"--base-url={api.base_url}", "--max-tokens=24", "--out=."]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=240)
    first, second = printed.removesuffix("[answer-2.wav]\n").split("[answer-1.wav]")
    assert "ocean" in words(first) and "paris" in words(second)
    assert likeness(heard("answer-1.wav"), first) > 0.75


def test_closing_an_openai_stream_stops_every_stage(mesh):
    before = metric(mesh, "stagemesh_requests_total", code="CANCELLED")
    with openai_client(mesh).chat.completions.create(
        model="voice",
        messages=[user(recording(QUESTION.read_bytes()))],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        stream=True,
        max_tokens=8000,
        extra_body={"ignore_eos": True},
    ) as stream:
        next(event for event in stream if audio_of(event).get("data"))
        assert working(mesh) >= {"think", "speak"}
    eventually(lambda: not working(mesh))
    assert metric(mesh, "stagemesh_requests_total", code="CANCELLED") == before + 1


def test_the_conversation_example_interrupts_and_goes_on(mesh, tmp_path):
    command = [
        sys.executable,
        QUESTION.with_name("conversation.py"),
        mesh.address,
        tmp_path / "a.wav",
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[0].startswith("turn 0: ") and lines[1] == "(interrupted)"
    assert lines[2].startswith("turn 1: ") and not any("turn 0" in line for line in lines[2:])
    assert soundfile.info(tmp_path / "a.wav").duration > 1
