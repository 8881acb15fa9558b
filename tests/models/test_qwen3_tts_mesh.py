"""Qwen3-TTS through real processes: alone, and after a stage that is still writing."""

import base64
import json
import os
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import stagemesh
import tiny
from http_kit import openai_client
from meshes import Talk, cli, wait_until_idle
from paths import ROOT
from realtime_kit import connected, sound_of
from realtime_kit import text_of as said_in
from stage_calls import text_of
from stagemesh import Chunk
from stagemesh.pipeline.load import load_pipeline
from stagemesh_services.models.qwen3_tts.reference import PYTHON as VARIABLE
from tts_kit import (
    GREEDY,
    PYTHON,
    QUESTION,
    TEXT,
    WEATHER,
    assert_same_sound,
    by_the_authors,
    needs_authors,
    samples_of,
    write_checkpoints,
)

pytestmark = needs_authors

WORDS = "Why is the sky blue?"
VOICES = {"ada": QUESTION, "bo": WEATHER}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("tts"), cloned=["base"])["cloned"]


@pytest.fixture(scope="module")
def theirs(folder):
    cases = [(folder, TEXT, {"ref_audio": file, "ref_text": WORDS}) for file in VOICES.values()]
    return {name: e.sound.samples() for name, e in zip(VOICES, by_the_authors(cases), strict=True)}


@pytest.fixture(scope="module")
def running(folder, tmp_path_factory):
    """`voice-gpu`, with two talkers, and `max_tokens` as the proper end of their speech."""
    think = tiny.causal_checkpoint(tmp_path_factory.mktemp("think"))
    overrides = [
        "stages.listen={uses: live_stages:hear, output: text}",
        f"stages.think.model={think}",
        "stages.think.params={temperature: 0, max_tokens: 12, ignore_eos: true}",
        *(f"stages.{stage}.model={folder}" for stage in ("talker", "vocoder")),
        "stages.talker.replicas=2",
        "stages.talker.args.dtype=float32",
        f"stages.talker.params={json.dumps(GREEDY)}",
        "stages.vocoder.uses=benchmarks.ending_speech:EndingDecoder",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests/support")]))
        with stagemesh.launch("voice-gpu", overrides=overrides, cpu=True) as client:
            with openai_client(client) as api:
                for name, file in VOICES.items():
                    api.post(
                        "/audio/voices",
                        cast_to=object,
                        body={"name": name, "ref_text": WORDS},
                        files={"audio_sample": ("voice.wav", file)},
                        options={"headers": {"Content-Type": "multipart/form-data"}},
                    )
            yield client


@pytest.fixture
def mesh(running):
    yield running
    wait_until_idle(running)


def speech(api, voice, **more):
    made = api.audio.speech.create(
        model="tts-1", input=TEXT, voice=voice, response_format="pcm", extra_body=more
    )
    return np.frombuffer(made.content, "<i2") / 32768


def url_of(file):
    return f"data:audio/wav;base64,{base64.b64encode(file).decode()}"


def test_a_checkpoint_resolves_to_the_pipeline(folder):
    pipeline = load_pipeline(folder)
    assert pipeline.name == "qwen3-tts"
    assert {stage.model for stage in pipeline.stages.values()} == {str(folder)}


def test_the_official_client_gets_its_own_voice_from_every_replica(mesh, theirs):
    def ask(number):
        name = list(VOICES)[number % 2]
        if number % 3:
            return name, speech(api, name)
        return name, speech(api, "alloy", ref_audio=url_of(VOICES[name]), ref_text=WORDS)

    with openai_client(mesh) as api, ThreadPoolExecutor(6) as pool:
        for name, samples in pool.map(ask, range(18)):
            assert_same_sound(samples, theirs[name])
    assert np.abs(theirs["ada"] - theirs["bo"]).max() > 0.01


def test_a_bad_recording_or_language_is_a_bad_request(mesh):
    with openai_client(mesh) as api:
        for more, param in [
            ({"ref_audio": url_of(QUESTION[:44])}, "ref_audio"),
            ({"ref_audio": url_of(QUESTION), "language": "Elvish"}, "language"),
            ({"ref_audio": url_of(QUESTION), "instructions": "Sing."}, "instructions"),
        ]:
            with pytest.raises(openai.BadRequestError) as raised:
                speech(api, "alloy", **more)
            assert raised.value.param == param


def test_it_speaks_while_the_text_is_still_coming(mesh):
    talk, params = Talk(), {"talker": {"ref_audio": QUESTION}}
    talk.say(Chunk(text=TEXT[:20]))
    stream = iter(mesh.generate(talk, entry="talker", params=params))
    first = next(chunk for chunk in stream if chunk.audio)
    talk.say(Chunk(text=TEXT[20:]))
    talk.end()
    whole = mesh.generate(TEXT, entry="talker", params=params)
    assert_same_sound(samples_of([first, *stream]), samples_of(whole))


def test_a_call_hears_the_chat_models_answer_in_a_registered_voice(mesh):
    with connected(mesh) as call:
        call.update(audio={"output": {"voice": "bo"}, "input": {"turn_detection": None}})
        response = call.respond("Hello")
    written = text_of(mesh.generate("Hello", outputs=["text"]))
    assert said_in(response) == written and written.strip()
    alone = mesh.generate(written, entry="talker", params={"talker": {"voice": "bo"}})
    assert_same_sound(np.frombuffer(sound_of(call.events), "<i2") / 32768, samples_of(alone))


def test_verify_compares_it_with_the_authors_package(folder):
    clone = ["--param-file", f"talker.ref_audio={ROOT / 'examples/question.wav'}"]
    clone += ["--param", f"talker.ref_text={WORDS}"]
    result = cli("verify", folder, *clone, "--json", env=os.environ | {VARIABLE: str(PYTHON)})
    assert result.returncode == 0, result.stdout + result.stderr
    stages = json.loads(result.stdout)["stages"]
    assert stages["vocoder"]["independent"]
    assert stages["vocoder"]["fields"]["audio"]["result"] == "match"


def test_run_writes_the_sound(mesh, theirs, tmp_path):
    flags = ["--entry", "talker", "--param", "talker.voice=ada", "--out", tmp_path]
    result = cli("run", "--address", mesh.address, "--text", TEXT, *flags)
    assert result.returncode == 0, result.stderr
    with wave.open(str(tmp_path / "vocoder.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    assert_same_sound(samples, theirs["ada"])
