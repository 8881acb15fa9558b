"""One window on its way through the decoder: what to feed it next, and when to stop."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from stagemesh_services.models.whisper import languages
from stagemesh_services.models.whisper.alignment import SAMPLES_A_STATE
from stagemesh_services.models.whisper.phrases import MAX_PHRASE_SECONDS, RATE, Phrase
from stagemesh_services.models.whisper.reading import (
    MARKS,
    NO_SPEECH_PROBABILITY,
    Guess,
    Job,
    Reading,
)
from stagemesh_services.models.whisper.vocabulary import Vocabulary

# Above fast speech in the scripts that take the most tokens.
MAX_TOKENS_PER_SECOND = 40
# So many tokens of so few kinds are a loop, and it is no use to go on.
_LOOP_TOKENS, _LOOP_KINDS = 48, 8
# With its padding sampled, the model must find each token likelier than all others together.
_SURE_LOGPROB = math.log(0.5)
# A phrase is judged with two seconds or more of silence after it.
_PHRASE_STATES = (MAX_PHRASE_SECONDS + 2) * RATE // SAMPLES_A_STATE


class View(NamedTuple):
    """`count` of a window's states from `first` on, and then those of silence up to `total`."""

    first: int
    count: int  # type: ignore[assignment]
    total: int


class Writer:
    """Its first step makes the guesses, which settle `ids`. Each later one adds a token to them."""

    reading: Reading

    def __init__(
        self, job: Job, encoded: torch.Tensor, vocabulary: Vocabulary, config: Any
    ) -> None:
        self.job, self.encoded, self._vocabulary = job, encoded, vocabulary
        self._states, self._positions = config.max_source_positions, config.max_target_positions
        self.ids: list[int] = []
        # How many of `ids` the decoder holds, and how many come before the text.
        self.fed = self.prefix = 0
        self.is_abandoned = False
        self.chance: torch.Generator | None = None
        # The length of the text at the last draw, and the generator's state before it.
        self._drawn: tuple[int, torch.Tensor] | None = None
        if job.temperature:
            self.chance = torch.Generator(encoded.device).manual_seed(job.seed)
        if job.earlier:
            self._begin(job.earlier.guesses, job.earlier.language)

    def views(self) -> list[View]:
        """To guess at: the whole, and each phrase's own states, for far less than encoding it."""
        phrases = self.job.phrases if len(self.job.phrases) > 1 else []
        states = len(self.encoded)
        return [View(0, states, states), *map(self._view, phrases)]

    def next_chance(self) -> torch.Generator:
        """The generator for its next token. A step that runs again draws the same."""
        assert self.chance
        if self._drawn and self._drawn[0] == len(self.ids):
            self.chance.set_state(self._drawn[1])
        self._drawn = len(self.ids), self.chance.get_state()
        return self.chance

    def take(self, answers: np.ndarray) -> bool:
        """Moves on by the decoder's answers, and says whether the text has ended."""
        if not self.ids:
            self._guess(answers)
            return False
        token, logprob = int(answers[0, 0]), float(answers[0, 1])
        reading, tokens = self.reading, self.reading.tokens
        self.fed = len(self.ids)
        reading.logprobs.append(logprob)
        if self.job.kept and logprob < _SURE_LOGPROB and not self._is_mark(token):
            return True
        reading.complete = token == self._vocabulary.end
        loops = len(tokens) >= _LOOP_TOKENS and len(set(tokens[-_LOOP_TOKENS:])) <= _LOOP_KINDS
        plausible = 8 + MAX_TOKENS_PER_SECOND * len(self.job.samples) // RATE
        if reading.complete or loops or len(tokens) >= plausible or self.fed >= self._positions:
            return True
        reading.spellings.append(self._vocabulary.spellings[token])
        tokens.append(token)
        self.ids.append(token)
        return False

    def _is_mark(self, token: int) -> bool:
        return token != self._vocabulary.end and not self._vocabulary.spellings[token].strip(MARKS)

    def _view(self, phrase: Phrase) -> View:
        first = max(0, phrase.start // SAMPLES_A_STATE - 3)
        stop = min(phrase.stop // SAMPLES_A_STATE + 3, self._states)
        total = min(_PHRASE_STATES, self._states)
        return View(first, min(stop - first, total), total)

    def _guess(self, answers: np.ndarray) -> None:
        job, codes = self.job, self._vocabulary.languages
        whole, *each = (
            Guess(no_speech, dict(zip(codes, chances, strict=True)))
            for no_speech, *chances in answers[:, 2:].tolist()
        )
        seconds = sum(phrase.seconds for phrase in job.phrases)
        language = languages.choose(whole.languages, job.allowed, job.last, seconds)
        self._begin(each or [whole], language)

    def _begin(self, guesses: list[Guess], language: str) -> None:
        job, vocabulary, prompt = self.job, self._vocabulary, []
        self.reading = Reading(self.encoded, guesses, language, job.temperature)
        # With nobody speaking, the model would write the prompt out again, and be sure of it.
        if job.prompt and not all(each.no_speech > NO_SPEECH_PROBABILITY for each in guesses):
            prompt = [vocabulary.before_prompt, *job.prompt[1 - self._positions // 2 :]]
        self.ids = [*prompt, vocabulary.start, *vocabulary.task_tokens(language, job.task)]
        self.prefix = len(self.ids)
