"""Recordings and pictures as users have them, through real servers and the official client."""

import re
from itertools import pairwise

import numpy as np
import openai
import pytest

import stagemesh
from http_kit import openai_client, picture, user
from paths import ROOT
from sounds import RATE, not_speech, silence
from stagemesh import Audio, Chunk
from stagemesh_services.kit import Windows
from voice_kit import encode, words

pytestmark = pytest.mark.models

A = "Please water the green plants before dinner."
B = "The yellow bus leaves from the station tomorrow morning."


def case(name):
    return (ROOT / "tests/data/cases" / name).read_bytes()


def cut_from_the_case(*spans):
    windows = Windows(RATE, 60)
    (whole,) = [*windows.feed(Audio(file=case("english-then-spanish.ogg"))), *windows.flush()]
    return [whole[int(start * RATE) : int(stop * RATE)] for start, stop in spans]


@pytest.fixture(scope="module")
def said():
    return dict(zip("ABS", cut_from_the_case((0, 3), (3.2, 6.5), (32, 40)), strict=True))


@pytest.fixture(scope="module")
def mesh():
    with stagemesh.launch("transcribe") as client:
        yield client


@pytest.fixture(scope="module")
def hear(mesh):
    audio = openai_client(mesh).audio

    def create(*sounds, route=audio.transcriptions, **options):
        file = sounds[0] if isinstance(sounds[0], bytes) else encode(np.concatenate(sounds))
        return route.create(model="whisper-1", file=file, **options)

    create.translations = audio.translations
    return create


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("browser.webm", A),
        ("phone.m4a", A),
        ("joined.mp3", f"{A} {B}"),
        ("antiphase.flac", A),
        ("music.ogg", ""),
    ],
)
def test_the_cases(hear, name, expected):
    text = hear(case(name)).text
    assert (words(text), bool(text)) == (words(expected), bool(expected))


def test_a_change_of_language_between_windows(hear):
    *deltas, done = hear(case("english-then-spanish.ogg"), stream=True)
    assert len(deltas) == 2 and "".join(each.delta for each in deltas) == done.text
    assert words(deltas[0].delta) == words(f"{A} {B}") and "playa" in words(deltas[1].delta)


def test_a_change_of_language_within_a_window(hear, said):
    text = " ".join(words(hear(said["A"], said["S"], said["B"]).text))
    assert re.fullmatch(f"{' '.join(words(A))} buenos .* playa .* {' '.join(words(B))}", text)


def test_translation(hear, said):
    options = {"route": hear.translations, "response_format": "verbose_json"}
    english = hear(said["S"], **options)
    assert {"beach", "family"} <= set(words(english.text))
    assert (english.language, english.duration) == ("english", pytest.approx(8, abs=0.1))


@pytest.mark.parametrize(("kind", "seconds"), [("melody", 28), ("drums", 8), ("ringing", 3)])
def test_no_words_are_invented_even_with_a_prompt(hear, kind, seconds):
    assert hear(not_speech(kind, seconds, 5), prompt=A).text == ""


def test_speech_among_music_and_silence_is_whole_and_on_time(hear, said):
    sounds = not_speech("chords", 6), said["A"], silence(12), said["B"] / 30
    heard = hear(*sounds, response_format="verbose_json", timestamp_granularities=["word"])
    assert words(heard.text) == words(f"{A} {B}")
    assert [each.word for each in heard.words] == heard.text.split()
    assert all(a.start < a.end <= b.start for a, b in pairwise(heard.words))
    times = [time for each in heard.segments for time in (each.start, each.end)]
    assert times == pytest.approx([6.1, 8.7, 21.1, 24], abs=0.7)


def test_a_sentence_that_is_really_repeated_is_written_each_time(hear, said):
    assert words(hear(*[said["A"]] * 4).text) == words(A) * 4


@pytest.mark.parametrize("prompt", [A, "Please water the green", "<|es|>" * 2000])
def test_a_prompt_takes_no_words_away(hear, prompt):
    assert words(hear(case("plain.mp3"), prompt=prompt).text) == words(A)


def test_a_prompt_guides_the_spelling(hear, said):
    assert (
        "YellowBus" in hear(said["B"], prompt="We took the YellowBus. The YellowBus is cheap.").text
    )


def test_verbose_json_srt_and_vtt(hear):
    file = case("plain.mp3")
    verbose = hear(file, response_format="verbose_json", language="English")
    (segment,) = verbose.segments
    assert words(verbose.text) == words(segment.text) == words(A)
    assert (verbose.language, verbose.words) == ("english", None)
    assert 0 <= segment.start < 0.3 and 2.4 < segment.end <= verbose.duration < 2.9
    assert -0.5 < segment.avg_logprob < 0 and segment.no_speech_prob < 0.3
    times = f"00:00:{segment.start:06.3f} --> 00:00:{segment.end:06.3f}"
    srt = hear(file, response_format="srt", language="auto")
    assert srt == f"1\n{times.replace('.', ',')}\n{verbose.text}\n\n"
    assert hear(file, response_format="vtt") == f"WEBVTT\n\n{times}\n{verbose.text}\n\n"


def test_logprobs_and_temperature(hear):
    heard = hear(case("plain.mp3"), include=["logprobs"], temperature=0.2, languages=["de", "en"])
    assert words(heard.text) == words(A)
    assert "".join(each.token for each in heard.logprobs).strip() == heard.text
    assert all(-3 < each.logprob <= 0 for each in heard.logprobs)


def test_the_same_over_grpc(mesh, said):
    params = {"listen": {"timestamp_granularities": ["word"], "language": "en-US", "prompt": "Hi."}}
    chunks = list(mesh.generate(Chunk(audio=Audio.from_samples(said["B"], RATE)), params=params))
    timed = [word for chunk in chunks for word in chunk.data.get("words", ())]
    assert words(" ".join(each["word"] for each in timed)) == words(B)
    assert chunks[-1].data["duration"] == pytest.approx(3.3, abs=0.01)


@pytest.mark.parametrize(
    ("file", "options", "param"),
    [
        (b"not a sound" * 9, {}, "file"),
        (case("phone.m4a")[:9000], {}, "file"),
        (case("word.png"), {}, "file"),
        (case("plain.mp3"), {"language": "klingon"}, "language"),
        (case("plain.mp3"), {"temperature": 3}, "temperature"),
    ],
    ids=range(5),
)
def test_refusals_name_the_field(hear, file, options, param):
    with pytest.raises(openai.BadRequestError) as raised:
        hear(file, **options)
    assert raised.value.param == param


def test_the_word_in_a_picture():
    question = "What word is written in the picture?"
    later = [
        user(picture(case("word.png")), "Look at this."),
        {"role": "assistant", "content": "I see it."},
        user(question),
    ]
    with stagemesh.launch("vision", overrides=["stages.see.params.split_images=false"]) as mesh:
        create = openai_client(mesh).chat.completions.create
        for messages in ([user(picture(case("word.gif")), question)], later):
            answer = create(model="vision", messages=messages, max_tokens=16)
            assert "tiger" in words(answer.choices[0].message.content)
