"""Whether a reading can be believed, and if not, where to cut the sound to hear it again."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise
from statistics import fmean
from typing import Literal, NamedTuple

from stagemesh_services.models.whisper import languages
from stagemesh_services.models.whisper.alignment import Timing
from stagemesh_services.models.whisper.phrases import RATE, Phrase, quietest_near
from stagemesh_services.models.whisper.reading import (
    MARKS,
    NO_SPEECH_PROBABILITY,
    Guess,
    Job,
    Reading,
)

# These two limits are those of Whisper's authors.
MAX_COMPRESSION_RATIO = 2.4
FAILED_LOGPROB = -1.0
# Words in sound that may not be speech count only if the model is surer of them than this.
DOUBTFUL_LOGPROB = -0.5
# The chance of no speech is mostly under the first for speech, and over the second for music.
_SPEECH, _NOISE = 0.45, 0.7
# The likeliest language's chance is over the first in clear speech, and under the second in music.
_A_LANGUAGE, _LIKE_A_LANGUAGE = 0.85, 0.6
# Noise is not heard again if it is shorter than a word, or this much quieter than the whole.
_WORD_SECONDS, _BACKGROUND = 0.3, 0.2
# In tokens a second: slower than anyone talks, than most do, and faster than a word is repeated.
_SPARSE, _FLUENT, _HURRIED = 1.6, 3.5, 12
# Prompted with a phrase's first words, the model takes them as written and starts this late.
_LATE = int(0.3 * RATE)
# A word reaches this far from where the model looked, and a second beyond that could hold others.
_REACH, _WORDLESS = int(0.35 * RATE), RATE
# A word starts this long before the model looks at it, and a phrase may hold so much of another
# language without showing it.
_LEAD, _STRAY = int(0.1 * RATE), int(1.5 * RATE)

Verdict = Literal["heard", "missed", "doubtful"]


class Part(NamedTuple):
    """Phrases in a row, and whether a reading's words for them are right, lacking or doubtful."""

    phrases: list[Phrase]
    verdict: Verdict


def is_a_language(guess: Guess) -> bool:
    return max(guess.languages.values()) > _A_LANGUAGE


def is_speech(guess: Guess) -> bool:
    is_telling = len(guess.languages) > 1 and is_a_language(guess)
    return guess.no_speech < (_NOISE if is_telling else _SPEECH)


def loops(job: Job, reading: Reading) -> bool:
    """Someone may really repeat themselves, which one phrase is short enough to tell."""
    may_be_real = len(job.phrases) == 1 and _pace(job, reading) < _HURRIED
    repeats = reading.compression_ratio > MAX_COMPRESSION_RATIO
    return not reading.complete or (repeats and not may_be_real)


def failed(job: Job, reading: Reading) -> bool:
    return loops(job, reading) or reading.logprob < FAILED_LOGPROB or not _has_words(reading)


def is_beyond_doubt(job: Job, reading: Reading) -> bool:
    """Plain speech in one language, all of which got its words."""
    chances = [guess.languages[reading.language] for guess in reading.guesses]
    return (
        not failed(job, reading)
        and all(map(is_speech, reading.guesses))
        and (len(job.allowed) == 1 or min(chances) > _LIKE_A_LANGUAGE)
        and [part.verdict for part in parts(job, reading)] == ["heard"]
    )


def prompt_may_harm(job: Job, prompted: Reading) -> bool:
    spoken = (p for p, guess in zip(job.phrases, prompted.guesses, strict=True) if is_speech(guess))
    if (first := next(spoken, None)) is None:
        return False
    return failed(job, prompted) or prompted.timings[0].peak - first.start > _LATE


def prompt_harmed(job: Job, prompted: Reading, plain: Reading) -> bool:
    return failed(job, prompted) or prompted.timings[0].peak - plain.timings[0].peak > _LATE


def is_invented(job: Job, reading: Reading) -> bool:
    if not _has_words(reading):
        return True
    if any(map(is_speech, reading.guesses)):
        # Speech that is hard to make out still gives many words. Noise gives a few.
        if reading.logprob < FAILED_LOGPROB:
            least = _SPARSE if any(map(is_a_language, reading.guesses)) else _FLUENT
        else:
            least = _SPARSE if job.passed_over and reading.logprob < DOUBTFUL_LOGPROB else 0
        return _pace(job, reading) < least
    is_unlikely = (
        job.passed_over
        or _pace(job, reading) < _SPARSE
        or all(guess.no_speech > NO_SPEECH_PROBABILITY for guess in reading.guesses)
    )
    return failed(job, reading) or (is_unlikely and reading.logprob < DOUBTFUL_LOGPROB)


def parts(job: Job, reading: Reading) -> list[Part]:
    """How to cut the sound: in one part, if the reading is as good as it gets."""
    phrases = job.phrases
    if cuts := _changes(phrases, _languages(job, reading)):
        return _cut(_up_to_the_words(job, reading, cuts), cuts)
    if failed(job, reading) or is_invented(job, reading):
        cuts = _changes(phrases, [guess.no_speech < _NOISE for guess in reading.guesses])
        # More words than the decoder holds, or it is repeating itself. Halves cure both.
        if not cuts and loops(job, reading) and any(map(is_speech, reading.guesses)):
            cuts = _middle(phrases)
        if cuts:
            return _cut(phrases, cuts)
        if is_invented(job, reading):
            return _sampled(phrases, reading.guesses)
    verdicts = [
        each
        for phrase, guess, words in zip(phrases, reading.guesses, _words(job, reading), strict=True)
        for each in _verdicts(job, phrase, guess, words)
    ]
    runs = groupby(verdicts, lambda each: each[1])
    return [Part([phrase for phrase, _ in run], verdict) for verdict, run in runs]


def _has_words(reading: Reading) -> bool:
    return any(letter.isalnum() for letter in reading.text)


def _pace(job: Job, reading: Reading) -> float:
    return len(reading.tokens) / sum(phrase.seconds for phrase in job.phrases)


def _languages(job: Job, reading: Reading) -> list[str | None]:
    """Each phrase's, where it is clear."""
    found: list[str | None] = []
    for phrase, guess in zip(job.phrases, reading.guesses, strict=True):
        code = languages.choose(guess.languages, job.allowed, reading.language, phrase.seconds)
        least = _LIKE_A_LANGUAGE if phrase.seconds < languages.SHORT_SECONDS else 0.3
        found.append(code if guess.no_speech < _NOISE and guess.languages[code] > least else None)
    # Those that are unclear then count as the whole, so that a lone other language is cut out.
    return found if reading.language in found else [each or reading.language for each in found]


def _up_to_the_words(job: Job, reading: Reading, cuts: list[int]) -> list[Phrase]:
    """A language may change within a phrase. A reading of just one of the two shows where."""
    phrases, said = list(job.phrases), list(_said(reading))
    if not said:
        return phrases
    (first, _), (last, _) = said[0], said[-1]
    begins, ends = first.peak - _LEAD, min(last.stop, last.peak + 2 * _REACH)
    for at in cuts:
        before, after = phrases[at - 1 : at + 1]
        near = range(
            max(before.start + RATE, before.stop - _STRAY),
            min(after.stop - RATE, after.start + _STRAY),
        )
        if after.start - before.stop > RATE or (begins in near) == (ends in near):
            continue
        edge = quietest_near(job.samples, begins if begins in near else ends)
        if not before.stop - _LEAD < edge < after.start + _LEAD:
            phrases[at - 1 : at + 1] = Phrase(before.start, edge), Phrase(edge, after.stop)
    return phrases


def _said(reading: Reading) -> Iterator[tuple[Timing, float]]:
    """The timing and the log probability of each token that has a sound."""
    tokens = zip(reading.spellings, reading.timings, reading.logprobs, strict=False)
    return ((timing, logprob) for text, timing, logprob in tokens if text.strip(MARKS))


def _words(job: Job, reading: Reading) -> list[list[tuple[int, float]]]:
    """For each phrase, where the model looked for each of its tokens, and how sure it was."""
    found: list[list[tuple[int, float]]] = [[] for _ in job.phrases]
    for (_, peak, _), logprob in _said(reading):
        away = [max(start - peak, peak - stop) for start, stop in job.phrases]
        found[away.index(min(away))].append((peak, logprob))
    return found


def _verdicts(
    job: Job, phrase: Phrase, guess: Guess, words: list[tuple[int, float]]
) -> Iterator[tuple[Phrase, Verdict]]:
    """The phrase, in pieces if the words cover only some of it."""
    if not words:
        # The model also takes for noise a sentence that it has already heard in this window.
        is_faint = job.samples[slice(*phrase)].std() < _BACKGROUND * job.samples.std()
        # Beside a loud speaker, a quiet one counts as no speech, but still has a language.
        is_faint &= len(guess.languages) == 1 or max(guess.languages.values()) < _LIKE_A_LANGUAGE
        is_nothing = not is_speech(guess) and (is_faint or phrase.seconds < _WORD_SECONDS)
        yield phrase, "heard" if is_nothing else "missed"
        return
    if guess.no_speech > _NOISE and max(guess.languages.values()) < _LIKE_A_LANGUAGE:
        is_doubtful = fmean(logprob for _, logprob in words) < DOUBTFUL_LOGPROB
        yield phrase, "doubtful" if is_doubtful else "heard"
        return
    done, inside = phrase.start, [min(max(peak, phrase.start), phrase.stop) for peak, _ in words]
    for before, after in pairwise([phrase.start - _REACH, *inside, phrase.stop + _REACH]):
        start, stop = before + _REACH, after - _REACH
        if stop - start > _WORDLESS:
            if start > phrase.start:
                start = quietest_near(job.samples, start)
                yield Phrase(done, start), "heard"
            done = quietest_near(job.samples, stop) if stop < phrase.stop else stop
            yield Phrase(start, done), "missed"
    if done < phrase.stop:
        yield Phrase(done, phrase.stop), "heard"


def _sampled(phrases: list[Phrase], guesses: list[Guess]) -> list[Part]:
    """One recording played again and again reads as noise, so the likeliest phrase gets a test."""
    chances = [max(guess.languages.values()) for guess in guesses]
    best = chances.index(max(chances)) if max(chances) > _LIKE_A_LANGUAGE else None
    return [Part([each], "missed" if at == best else "heard") for at, each in enumerate(phrases)]


def _cut(phrases: list[Phrase], cuts: list[int]) -> list[Part]:
    return [
        Part(phrases[begin:end], "doubtful") for begin, end in pairwise([0, *cuts, len(phrases)])
    ]


def _changes(phrases: list[Phrase], labels: Sequence[Hashable]) -> list[int]:
    """Where the label changes: across phrases that have none, at the longest pause."""
    known = [at for at, label in enumerate(labels) if label is not None]
    return [
        max(range(before + 1, after + 1), key=lambda at: _pause(phrases, at))
        for before, after in pairwise(known)
        if labels[before] != labels[after]
    ]


def _middle(phrases: list[Phrase]) -> list[int]:
    third = len(phrases) // 3
    places = range(max(third, 1), len(phrases) - third)
    return [max(places, key=lambda at: _pause(phrases, at))] if places else []


def _pause(phrases: list[Phrase], at: int) -> int:
    return phrases[at].start - phrases[at - 1].stop
