"""Whisper's rules, on readings that a real model gives only now and then."""

import asyncio
from itertools import pairwise

import numpy as np
import pytest

from sounds import RATE, not_speech, silence
from stagemesh import MeshError
from stagemesh_services.models.whisper import languages
from stagemesh_services.models.whisper.alignment import Timing, _median_of_seven, places, timings
from stagemesh_services.models.whisper.hearing import Hearing, Passage
from stagemesh_services.models.whisper.network import slots_that_fit
from stagemesh_services.models.whisper.phrases import find_phrases
from stagemesh_services.models.whisper.reading import Guess, Job, Reading
from stagemesh_services.models.whisper.transcript import segments, timed_words

SOUND = not_speech("melody", 2)
LOOP = " go to the" + " shop and the" * 20


def reading(spellings, logprob=-0.2, complete=True, no_speech=0.1, language="en", heat=0.0):
    edges = np.linspace(0, len(SOUND), len(spellings) + 2).astype(int).tolist()
    return Reading(
        None,
        [Guess(no_speech, {language: 0.95, "cy": 0.05})],
        language,
        heat,
        tokens=list(map(hash, spellings)),
        logprobs=[logprob] * (len(spellings) + 1),
        timings=[Timing(a, (a + b) // 2, b) for a, b in pairwise(edges)],
        spellings=spellings,
        complete=complete,
    )


def heard(usual, by_temperature=()):
    async def read(job):
        text, options = dict(by_temperature).get(job.temperature, usual)
        spellings = [f" {word}".encode() for word in text.split()]
        return reading(spellings, heat=job.temperature, **options)

    passages = asyncio.run(Hearing(read, Job(SOUND, [])).window(SOUND))
    return "".join(passage.reading.text for passage in passages)


def test_a_loop_gives_way_to_the_likeliest_other_temperature():
    others = {0.4: ("go to the shop now", {"logprob": -0.4}), 0.8: ("a b c d", {"logprob": -0.9})}
    assert heard((LOOP, {"complete": False}), others) == " go to the shop now"


def test_a_loop_at_every_temperature_is_cut_where_it_starts():
    assert heard((LOOP, {"complete": False})) == " go to the shop and"


def test_a_word_that_is_really_repeated_stays():
    assert heard(("never " * 12, {})) == " never" * 12


def test_doubtful_words_count_only_where_someone_speaks():
    assert heard(("hard to make this out", {"logprob": -1.3})) == " hard to make this out"
    assert heard(("hard to make this out", {"logprob": -0.7, "no_speech": 0.8})) == ""
    assert heard((LOOP, {"complete": False, "no_speech": 0.8})) == ""
    assert heard(("you", {"logprob": -1.3})) == ""


def test_phrases_are_found_whatever_their_level():
    hiss = np.random.default_rng(0).normal(0, 2e-4, 12 * RATE)
    sound = np.concatenate([SOUND, silence(7), SOUND / 20, silence(1)]) + hiss
    assert np.ravel(find_phrases(sound)) / RATE == pytest.approx([0, 2, 9, 11], abs=0.4)


def test_tokens_are_aligned_in_order():
    weights = np.full((2, 3, 60), 0.001)
    for token, (start, stop) in enumerate([(0, 10), (10, 40), (40, 60)]):
        weights[:, token, start:stop] = 1 / (stop - start)
    weights[:, 2, 3] = 0.5  # A stray look back does not undo the order.
    assert [(t.start // 320, t.stop // 320) for t in timings(places(weights), 60)] == [
        (0, 10),
        (10, 40),
        (40, 60),
    ]


def test_the_median_is_that_of_sorting():
    scores = np.random.default_rng(0).integers(0, 9, (2, 3, 200))
    padded = np.pad(scores, ((0, 0), (0, 0), (3, 3)), "edge")
    sevens = np.lib.stride_tricks.sliding_window_view(padded, 7, axis=2)
    assert (_median_of_seven(scores) == np.sort(sevens)[..., 3]).all()


def test_words_and_segments_keep_letters_whole():
    text = "\u4f60\u597d\u3002\u8c22".encode()
    passage = Passage(
        RATE, SOUND, reading([text[:2], text[2:6], text[6:9], text[9:]], language="zh")
    )
    words = timed_words(passage)
    assert [word.text for word in words] == ["\u4f60\u597d\u3002", "\u8c22"]
    assert 1 <= words[0].start < words[0].end <= words[1].start < words[1].end <= 3

    passage = Passage(0, SOUND, reading([b" Mr", b".", b" Sm", b"ith", b"?", b" Yes"]))
    found = segments(passage, timed_words(passage))
    assert [each["text"] for each in found] == [" Mr. Smith?", " Yes"]


@pytest.mark.parametrize(
    ("slot_mib", "free_gib", "total_gib", "slots"),
    [(43, 130, 140, 64), (340, 130, 140, 21), (340, 18, 24, 8), (43, 2, 140, 11), (340, 1, 140, 1)],
)
def test_the_slots_follow_the_card_and_what_is_free_of_it(slot_mib, free_gib, total_gib, slots):
    assert slots_that_fit(slot_mib << 20, free_gib << 30, total_gib << 30) == slots


@pytest.mark.parametrize(("free_gib", "slots"), [(130, 100), (9, 12)])
def test_a_stated_number_of_slots_is_a_ceiling(free_gib, slots):
    assert slots_that_fit(340 << 20, free_gib << 30, 140 << 30, asked=100) == slots


def test_languages_as_clients_name_them():
    known = ["en", "no", "zh"]
    given = ["en", "EN_us", "English", "nb-NO", "zh-Hans-CN", "", "auto", None]
    codes = [languages.code_of(each, known, "language") for each in given]
    assert codes == ["en", "en", "en", "no", "zh", None, None, None]
    with pytest.raises(MeshError, match="unknown language 'german'"):
        languages.code_of("german", known, "language")


def test_a_word_is_too_little_to_change_the_language():
    chances = {"en": 0.1, "cy": 0.6, "de": 0.3}
    assert languages.choose(chances, (), "en", 0.5) == "en"
    assert languages.choose(chances, (), "en", 4) == "cy"
    assert languages.choose(chances, ("en", "de"), None, 4) == "de"
