"""What is made of a reading. The chances and times are like those that whisper-base gave."""

import numpy as np
import pytest

from sounds import RATE, silence
from stagemesh_services.models.whisper import judgement
from stagemesh_services.models.whisper.alignment import Timing
from stagemesh_services.models.whisper.hearing import Passage
from stagemesh_services.models.whisper.phrases import Phrase, find_phrases
from stagemesh_services.models.whisper.reading import Guess, Job, Reading
from stagemesh_services.models.whisper.transcript import timed_words


def talk(seconds):
    time = np.arange(int(seconds * RATE)) / RATE
    return (np.sin(2000 * time) * (2 + np.sin(25 * time)) / 9).astype(np.float32)


def guess(no_speech, **chances):
    return Guess(no_speech, {"en": 0.01, "de": 0.01} | chances)


def reading(guesses, peaks, logprob=-0.1):
    """English, with a word at each of `peaks`, which lasts until the next or for 0.3 s."""
    starts = [int(each * RATE) for each in (*peaks, peaks[-1] + 0.3)]
    spellings = [f" w{at}x{at * 7919}".encode() for at in range(len(peaks))]
    timings = list(map(Timing, starts, starts, [*starts[1:], starts[-1]]))
    tokens, logprobs = list(range(len(peaks))), [logprob] * len(starts)
    return Reading(None, guesses, "en", 0, tokens, logprobs, timings, spellings, True)


def job(samples, *spans, **more):
    return Job(samples, [Phrase(int(a * RATE), int(b * RATE)) for a, b in spans], **more)


def spans(parts):
    return [at / RATE for part in parts for at in (part.phrases[0].start, part.phrases[-1].stop)]


def test_a_short_clause_does_not_join_the_farther_neighbour():
    sound = np.concatenate([talk(2), silence(0.5), talk(0.8), silence(0.25), talk(4.6)])
    assert [each.seconds for each in find_phrases(sound)] == pytest.approx([2, 0.8, 4.6], abs=0.1)


def test_a_short_clause_of_no_clear_language_goes_with_its_sentence():
    heard = job(talk(9), (0, 0.7), (0.9, 5.3), (6.1, 8.5))
    guesses = [guess(0.6, de=0.44, en=0.37), guess(0.3, de=0.9), guess(0.2, en=0.99)]
    parts = judgement.parts(heard, reading(guesses, np.arange(0.1, 8.3, 0.3)))
    assert spans(parts) == pytest.approx([0, 5.3, 6.1, 8.5])


@pytest.mark.parametrize(
    ("codes", "peaks"),
    [(("en", "de"), np.arange(0, 2.8, 0.3)), (("de", "en"), np.arange(3.1, 8, 0.3))],
)
def test_a_language_that_changes_within_a_phrase_is_cut_where_its_words_do(codes, peaks):
    guesses = [guess(0.1, **{code: 0.95}) for code in codes]
    parts = judgement.parts(job(talk(8.5), (0, 3.9), (4, 8.5)), reading(guesses, peaks))
    assert spans(parts) == pytest.approx([0, 3, 3, 8.5], abs=0.2)


@pytest.mark.parametrize(("chance", "verdicts"), [(0.85, ["heard", "missed"]), (0.45, ["heard"])])
def test_faint_sound_is_heard_again_if_it_has_a_language(chance, verdicts):
    heard = job(np.concatenate([talk(3), talk(3) / 50]), (0, 2.6), (3.3, 5.5))
    guesses = [guess(0.02, en=1), guess(0.85, en=chance)]
    parts = judgement.parts(heard, reading(guesses, np.arange(0, 2.5, 0.3)))
    assert [part.verdict for part in parts] == verdicts


@pytest.mark.parametrize(("logprob", "invented"), [(-0.98, True), (-0.2, False)])
def test_a_few_unsure_words_in_long_music_are_invented(logprob, invented):
    guesses = [guess(0.57, en=0.65), guess(0.9, en=0.44)]
    thanks = reading(guesses, [0.1, 0.7, 0.8, 6], logprob)
    assert judgement.is_invented(job(talk(6.1), (0, 1.8), (1.8, 6.1)), thanks) is invented


@pytest.mark.parametrize(("between", "start"), [(talk(3), 0.6), (silence(3), 3.6)])
def test_a_last_word_is_not_put_in_the_noise_after_it(between, start):
    heard = reading([guess(0.1, en=1)], [0, 0.3, 0.6])
    heard.spellings[2] += b"."
    heard.timings[2] = Timing(int(0.6 * RATE), int(3.7 * RATE), 4 * RATE)
    words = timed_words(Passage(0, np.concatenate([talk(0.6), between, talk(0.5)]), heard))
    assert words[2].start == pytest.approx(start, abs=0.1)
