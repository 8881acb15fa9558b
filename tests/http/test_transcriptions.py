"""The fields and formats of the routes that listen, on users' own stages."""

import json

import openai
import pytest

import stagemesh
from http_kit import openai_client
from meshes import write_pipeline

SEGMENTS = [
    {"start": 0.0, "end": 59.9996, "text": " Tom & <b>\n\nJerry"},
    {"start": 3661.5, "end": 3662.25, "text": " a --> b"},
]


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    paths = [
        write_pipeline(
            tmp_path_factory.mktemp(name),
            {"hear": {"uses": f"transcribers:{name}", "output": "text"}},
            name=name,
        )
        for name in ("plain", "timed")
    ]
    with stagemesh.launch(paths) as mesh:
        yield openai_client(mesh).audio


def test_a_stages_segments_in_each_format(audio):
    def create(format):
        file = json.dumps(SEGMENTS).encode()
        return audio.transcriptions.create(model="timed", file=file, response_format=format)

    verbose = create("verbose_json")
    assert [(each.id, each.end) for each in verbose.segments] == [(0, 59.9996), (1, 3662.25)]
    assert verbose.duration == 3662.25
    assert create("srt") == (
        "1\n00:00:00,000 --> 00:01:00,000\nTom & <b> Jerry\n\n"
        "2\n01:01:01,500 --> 01:01:02,250\na -> b\n\n"
    )
    assert create("vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nTom &amp; &lt;b&gt; Jerry\n\n"
        "01:01:01.500 --> 01:01:02.250\na --&gt; b\n\n"
    )


@pytest.mark.parametrize("keywords", [["a b"], "a b", '["a b"]'])
def test_fields_reach_the_stage_as_they_were_meant(audio, keywords):
    options = {"model": "timed", "file": b"[]", "prompt": "123"}
    text = audio.translations.create(**options, extra_body={"keywords": keywords}).text
    expected = {"task": "translate", "prompt": "123", "keywords": ["a b"]}
    assert json.loads(text) == expected | {"timestamp_granularities": []}


@pytest.mark.parametrize(
    "options",
    [
        {"chunking_strategy": "auto", "temperature": 0, "prompt": "", "language": ""},
        {"chunking_strategy": {"type": "server_vad", "threshold": 0.4}},
        {"timestamp_granularities": ["segment"], "extra_body": {"vad_filter": True, "user": "me"}},
    ],
)
def test_harmless_fields_are_accepted(audio, options):
    assert audio.transcriptions.create(model="plain", file=b"hi", **options).text == "hi"


@pytest.mark.parametrize(
    ("model", "param", "value", "more"),
    [
        *[("plain", "response_format", each, {}) for each in ("verbose_json", "srt", "vtt")],
        ("plain", "prompt", "Names", {}),
        ("plain", "temperature", 0.5, {}),
        ("plain", "languages", ["en"], {}),
        ("plain", "include", ["logprobs"], {}),
        ("plain", "file", b"", {}),
        ("timed", "response_format", "diarized_json", {}),
        ("timed", "response_format", "srt", {}),  # It declares timestamps, and gives none.
        ("timed", "known_speaker_names", ["agent"], {}),
        ("timed", "chunking_strategy", "sentences", {}),
        ("timed", "timestamp_granularities", ["word"], {}),
        ("timed", "timestamp_granularities", ["letter"], {"response_format": "verbose_json"}),
        ("timed", "stream", True, {"response_format": "srt"}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(audio, model, param, value, more):
    with pytest.raises(openai.BadRequestError) as raised:
        audio.transcriptions.create(**{"model": model, "file": b"[]", param: value, **more})
    assert raised.value.param == param


def test_a_stage_that_cannot_translate_does_not_transcribe_instead(audio):
    with pytest.raises(openai.NotFoundError, match="cannot translate"):
        audio.translations.create(model="plain", file=b"hola")
