"""Piper behind a real server: what a listener hears, in which voice, how fast and in what file."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import openai
import pytest

import stagemesh
from http_kit import openai_client, post, posted
from meshes import write_pipeline
from paths import ROOT
from stage_calls import loaded
from stagemesh import Audio, Chunk, MeshError
from stagemesh_services.models.piper import DEFAULT_VOICE, Piper, voice, voice_files
from voice_kit import run, steady_voice

pytestmark = pytest.mark.models

SPEECH = "/v1/audio/speech"
HELLO = "Good morning to you all."
# What is written, and what Whisper writes on hearing it said rightly.
HEARD = {
    "They raised $2.5M in 1984.": r"\$2\.5 million in 1984",
    "It is -5°C and the wind is 30 km/h.": r"(minus |-)(5|five) degrees celsius.* 30 k\w+ per hour",
    "Dr. Smith comes on 2024-03-15.": r"(dr\.?|doctor) smith comes on march 15(th)?,? 2024",
    "## Read **this** [page](https://a.com/b) 🎉": r"^read this page\W*$",
    "Add 1/2 cup and wait 10-20 min.": r"half a cup and w\w+ (10|ten) to (20|twenty) minutes",
    "Write to help@example.com today.": r"help ?(at|@) ?example( dot |\.)com",
}


def variant(steady, name, **changes):
    """The same weights with other settings."""
    path = Path(steady).with_name(f"{name}.onnx")
    path.symlink_to(steady)
    settings = json.loads(Path(f"{steady}.json").read_bytes())
    Path(f"{path}.json").write_text(json.dumps(settings | changes))
    return path


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    steady = steady_voice(folder)
    variant(steady, "deep", audio={"sample_rate": 16000})
    speak = {"uses": "piper", "model": steady, "args": {"voices": ["deep.onnx"]}, "output": "audio"}
    listen = {"uses": "whisper", "model": "openai/whisper-base", "output": "text"}
    with stagemesh.launch(
        write_pipeline(folder, {"speak": speak, "listen": listen}), cpu=True
    ) as m:
        yield m


@pytest.fixture(scope="module")
def api(mesh):
    return openai_client(mesh)


def speak(api, text=HELLO, **fields):
    fields = {"input": text, "voice": "alloy", "response_format": "pcm"} | fields
    return api.audio.speech.create(**fields | {"model": "test"}).content


def hear(mesh, file):
    params = {"listen": {"language": "en"}}
    chunks = mesh.generate(
        Chunk(audio=Audio(file=file)), entry="listen", params=params, timeout=200
    )
    return "".join(chunk.text for chunk in chunks).strip().lower()


def test_text_is_said_as_a_person_would_read_it(mesh, api):
    files = {text: speak(api, text, response_format="wav") for text in HEARD}
    for name in ("signs", "money"):
        body = json.loads((ROOT / f"tests/data/cases/speak-{name}.json").read_bytes())
        files[name] = speak(api, **body)
    with ThreadPoolExecutor(len(files)) as pool:  # so that they make one batch
        heard = dict(zip(files, pool.map(lambda f: hear(mesh, f), files.values()), strict=True))
    expected = HEARD | {
        "signs": r"greater than or equal to (90|ninety).*less than (5|five).*(c|see|sea).?sharp",
        "money": r"costs? (\$40|(40|forty) dollars)",
    }
    assert {key: text for key, text in heard.items() if not re.search(expected[key], text)} == {}
    # Whisper writes "$40" for "dollar forty" too.
    assert speak(api, "The ticket costs $40.") == speak(api, "The ticket costs forty dollars.")


def test_chunks_carry_the_text_as_it_was_written(mesh):
    pieces = ["It costs **$1.50** on Jan. 5, 2024.", " See [this. One](https://a.com) 🎉"]
    chunks = mesh.generate("".join(pieces), entry="speak", timeout=60)
    assert [chunk.text for chunk in chunks if chunk.audio] == pieces


def test_an_emoji_is_named_when_there_is_nothing_else_to_say(api):
    assert speak(api, "**👍👍**") == speak(api, "thumbs up")
    assert speak(api, "Good. 👍") == speak(api, "Good.")


def test_voices_are_listed_and_chosen(mesh, api):
    listed = {"voices": [{"id": name, "name": name} for name in ("voice", "deep")]}
    for query in ("", "?model=test"):
        assert api.get(f"/audio/voices{query}", cast_to=object) == listed
    usual, deep = speak(api, voice="voice"), speak(api, voice="deep")
    assert len(deep) / len(usual) == pytest.approx(22050 / 16000, rel=0.01)
    assert [speak(api, voice=name) for name in ("alloy", "fable")] == [usual, usual]
    assert [speak(api, voice=name) for name in ("echo", {"id": "deep"})] == [deep, deep]
    chunks = mesh.generate(HELLO, entry="speak", params={"speak": {"voice": "deep"}}, timeout=60)
    assert {chunk.audio.sample_rate for chunk in chunks if chunk.audio} == {16000}


def test_an_unknown_voice_is_refused_with_the_known_ones(mesh, api):
    with pytest.raises(openai.BadRequestError, match="one of voice, deep") as caught:
        speak(api, voice="nobody")
    assert caught.value.param == "voice"
    with pytest.raises(MeshError, match="one of voice, deep"):
        list(mesh.generate(HELLO, entry="speak", params={"speak": {"voice": "nobody"}}))


def pitch(pcm):
    """The lag, within a voice's range, at which the sound is most like itself."""
    spectrum = np.abs(np.fft.rfft(np.frombuffer(pcm, "<i2"))) ** 2
    return 24000 / (70 + np.fft.irfft(spectrum)[70:200].argmax())


def test_speed_scales_the_time_and_keeps_the_pitch(api):
    usual = speak(api)
    for speed in (0.25, 0.8, 1.5, 4):
        sound = speak(api, speed=speed)
        assert len(usual) / len(sound) == pytest.approx(speed, rel=0.02)
        assert pitch(sound) == pytest.approx(pitch(usual), rel=0.15)


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac", "wav"])
def test_each_format_holds_the_whole_speech(api, format):
    text = f"{HELLO} Sit down."
    with av.open(io.BytesIO(speak(api, text, response_format=format))) as file:
        codec = file.streams.audio[0].codec_context.codec.canonical_name
        seconds = sum(frame.samples / frame.sample_rate for frame in file.decode(audio=0))
    assert codec == {"wav": "pcm_s16le"}.get(format, format)
    assert -0.001 < seconds - len(speak(api, text)) / 48000 < 0.1


def test_events_end_with_usage(mesh, api):
    body = {"input": HELLO, "response_format": "pcm", "stream_format": "sse"}
    with posted(mesh, SPEECH, body) as link:
        lines = link.getresponse().read().split(b"\n\n")[:-1]
    *deltas, done = (json.loads(line.removeprefix(b"data: ")) for line in lines)
    assert b"".join(base64.b64decode(each["audio"]) for each in deltas) == speak(api)
    usage = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
    assert done == {"type": "speech.audio.done", "usage": usage}


def test_the_agents_sdks_own_instructions_ask_for_nothing(api):
    usual = (
        "You will receive partial sentences. Do not complete the sentence just read out the text."
    )
    assert speak(api, instructions=usual) == speak(api)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": "--- ..."}, "input"),
        ({"speed": 0.2}, "speed"),
        ({"speed": 4.1}, "speed"),
        ({"speed": "fast"}, "speed"),
        ({"voice": 3}, "voice"),
        ({"voice": {"name": "deep"}}, "voice.id"),
        ({"response_format": "wma"}, "response_format"),
        ({"instructions": "Whisper it."}, "instructions"),
        ({"sample_rate": 8000}, "sample_rate"),
    ],
)
def test_a_bad_field_is_named(mesh, fields, param):
    status, body = post(mesh, SPEECH, {"input": HELLO} | fields)
    assert (status, body["error"]["param"]) == (400, param)


def test_each_speaker_of_a_model_is_a_voice(tmp_path, monkeypatch):
    class Session:
        """As many samples as the speaker's number says."""

        def run(self, _, inputs):
            return [np.ones(100 + inputs["sid"][0], np.float32)]

    monkeypatch.setattr(voice, "_session", lambda *_: Session())
    speakers = {"num_speakers": 2, "speaker_id_map": {"ann": 0, "bob": 1}}
    with loaded(Piper, variant(steady_voice(tmp_path), "pair", **speakers)) as stage:
        names = stage.params["voice"].choices
        sounds = [run(stage, [Chunk(text="Hi")], voice=name)[0].audio for name in names]
    assert names == ("pair", "pair/ann", "pair/bob")
    assert [len(sound.samples()) for sound in sounds] == [100, 100, 101]


def test_bad_voices_stop_the_stage_from_loading(tmp_path):
    twin = variant(steady_voice(tmp_path), DEFAULT_VOICE)
    assert twin.stem == voice_files(DEFAULT_VOICE)[0].stem
    for voices, cause in (([3], "lists names"), ([str(twin)], "two voices are called")):
        with pytest.raises(MeshError, match=cause):
            loaded(Piper, DEFAULT_VOICE, voices=voices)
