"""The model: one batch of sounds goes in, and what it made of each comes out."""

from __future__ import annotations

import re
import zlib
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration
from transformers.convert_slow_tokenizer import bytes_to_unicode

from stagemesh_services.kit import Checkpoint, prepack_linears
from stagemesh_services.models.whisper import languages
from stagemesh_services.models.whisper.alignment import SAMPLES_A_STATE, Timing, align
from stagemesh_services.models.whisper.decoder import Decoder, Gaze, use_eager_attention
from stagemesh_services.models.whisper.phrases import MAX_PHRASE_SECONDS, RATE, Phrase

NO_SPEECH_PROBABILITY = 0.6
# Above fast speech in the scripts that take the most tokens.
MAX_TOKENS_PER_SECOND = 40
# So many tokens of so few kinds are a loop, and it is no use to go on.
_LOOP_TOKENS, _LOOP_KINDS = 48, 8
# A phrase is judged with two seconds or more of silence after it.
_PHRASE_STATES = (MAX_PHRASE_SECONDS + 2) * RATE // SAMPLES_A_STATE
_CAPTION = re.compile("\\[|\u266a".encode())
_BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}


@dataclass(frozen=True)
class Guess:
    """What the decoder's first step says of some sound."""

    no_speech: float
    languages: dict[str, float]


@dataclass
class Job:
    samples: np.ndarray
    phrases: list[Phrase]
    # The languages that it may be in, where the caller says, and the one that was last spoken.
    allowed: tuple[str, ...] = ()
    last: str | None = None
    task: str = "transcribe"
    prompt: tuple[int, ...] = ()
    temperature: float = 0.0
    seed: int = 0
    # Whether a reading of more sound found no words in this.
    passed_over: bool = False
    # An earlier reading of the same sound, whose encoding serves again.
    earlier: Reading | None = None
    abandoned: bool = False


@dataclass
class Reading:
    encoded: torch.Tensor
    guesses: list[Guess]  # one for each phrase
    language: str
    temperature: float
    tokens: list[int] = field(default_factory=list)
    # These have one more item than `tokens`, for the token that ended them.
    logprobs: list[float] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    spellings: list[bytes] = field(default_factory=list)
    complete: bool = False

    @property
    def text(self) -> str:
        return b"".join(self.spellings).decode(errors="ignore")

    @property
    def logprob(self) -> float:
        return sum(self.logprobs) / len(self.logprobs)

    @property
    def compression_ratio(self) -> float:
        text = self.text.strip().encode()
        return len(text) / len(zlib.compress(text))


class Network:
    def __init__(self, checkpoint: Checkpoint) -> None:
        processor, device = checkpoint.processor, checkpoint.device
        self._features, self.tokenizer = processor.feature_extractor, processor.tokenizer
        self.window_seconds = self._features.chunk_length
        self._config = config = checkpoint.generation_config
        self.model = checkpoint.load(WhisperForConditionalGeneration).to(device)
        if device == "cpu":
            use_eager_attention(self.model.model.decoder)
            prepack_linears(self.model, checkpoint.dtype)
        # An English-only checkpoint was trained without language tokens, even if it lists them.
        multilingual = getattr(config, "is_multilingual", True)
        tokens = (multilingual and getattr(config, "lang_to_id", None)) or {}
        self._languages = {token.strip("<|>"): index for token, index in tokens.items()}
        self.languages = list(self._languages) or ["en"]
        self._start, self._end = config.decoder_start_token_id, self.tokenizer.eos_token_id
        self._no_timestamps, self._before_prompt = self.tokenizer.convert_tokens_to_ids(
            ["<|notimestamps|>", "<|startofprev|>"]
        )
        self._suppressed = torch.zeros(self.model.config.vocab_size, dtype=torch.bool).to(device)
        self._suppressed[config.suppress_tokens or []] = True
        self._suppressed[self._end + 1 :] = True
        # The checkpoint's list lets through some tokens that open a caption, as of "[MUSIC]".
        names = self.tokenizer.convert_ids_to_tokens(list(range(self._end)))
        self._spellings = [bytes(_BYTES[letter] for letter in name) for name in names]
        self._suppressed[
            [at for at, each in enumerate(self._spellings) if _CAPTION.search(each)]
        ] = True
        self._gaze = Gaze(self.model, getattr(config, "alignment_heads", None))
        with torch.inference_mode():
            self._silence = self._encode([np.zeros(RATE, np.float32)])[0]

    @torch.inference_mode()
    def read(self, jobs: list[Job]) -> list[Reading]:
        fresh = iter(self._encode([job.samples for job in jobs if not job.earlier]))
        encoded = torch.stack([job.earlier.encoded if job.earlier else next(fresh) for job in jobs])
        decoder = Decoder(self.model, encoded)
        wholes = self._guesses(decoder.step([[self._start]] * len(jobs)))
        readings = list(map(self._begin, jobs, encoded, wholes))
        rows = list(map(self._task_tokens, jobs, readings))
        prompts = list(map(self._prompt_tokens, jobs, readings))
        lengths = [len(prompt) + 1 + len(row) for prompt, row in zip(prompts, rows, strict=True)]
        if any(prompts):  # They go before the start token, whose step must not see them.
            decoder = Decoder(self.model, encoded)
            rows = [[*prompt, self._start, *row] for prompt, row in zip(prompts, rows, strict=True)]
        with self._gaze.watching():
            self._write(decoder, rows, list(map(self._writer, jobs, readings, lengths)))
        return readings

    def _encode(self, sounds: list[np.ndarray]) -> torch.Tensor:
        if not sounds:
            return torch.empty(0)
        # Float files may exceed full scale.
        clips = [each / max(1.0, np.abs(each).max()) for each in sounds]
        mel = self._features(clips, sampling_rate=RATE, return_tensors="pt").input_features
        return self.model.model.encoder(mel.to(self.model.device, self.model.dtype))[0]

    def _guesses(self, logits: torch.Tensor) -> list[Guess]:
        no_speech = logits.softmax(-1)[:, self._no_timestamps - 1].tolist()
        chances = logits[:, list(self._languages.values()) or [0]].softmax(-1).tolist()
        by_code = [dict(zip(self.languages, row, strict=True)) for row in chances]
        return list(map(Guess, no_speech, by_code))

    def _begin(self, job: Job, encoded: torch.Tensor, whole: Guess) -> Reading:
        if job.earlier:
            return Reading(encoded, job.earlier.guesses, job.earlier.language, job.temperature)
        guesses = [whole] if len(job.phrases) == 1 else self._guess_each(encoded, job.phrases)
        seconds = sum(phrase.seconds for phrase in job.phrases)
        language = languages.choose(whole.languages, job.allowed, job.last, seconds)
        return Reading(encoded, guesses, language, job.temperature)

    def _guess_each(self, encoded: torch.Tensor, phrases: list[Phrase]) -> list[Guess]:
        """Shows the decoder each phrase's own states, which costs a fraction of encoding it."""
        alone = self._silence[-_PHRASE_STATES:].repeat(len(phrases), 1, 1)
        for row, (start, stop) in zip(alone, phrases, strict=True):
            states = encoded[max(0, start // SAMPLES_A_STATE - 3) : stop // SAMPLES_A_STATE + 3]
            states = states[:_PHRASE_STATES]
            row[: len(states)] = states
        return self._guesses(Decoder(self.model, alone).step([[self._start]] * len(phrases)))

    def _task_tokens(self, job: Job, reading: Reading) -> list[int]:
        if not self._languages:
            return [self._no_timestamps]
        task = "transcribe" if reading.language == "en" else job.task
        language = self._languages[reading.language]
        return [language, self._config.task_to_id[task], self._no_timestamps]

    def _prompt_tokens(self, job: Job, reading: Reading) -> list[int]:
        # With nobody speaking, the model would write the prompt out again, and be sure of it.
        if not job.prompt or all(g.no_speech > NO_SPEECH_PROBABILITY for g in reading.guesses):
            return []
        return [self._before_prompt, *job.prompt[1 - self.model.config.max_target_positions // 2 :]]

    def _writer(self, job: Job, reading: Reading, used: int) -> _Writer:
        plausible = 8 + MAX_TOKENS_PER_SECOND * len(job.samples) // RATE
        room = min(self.model.config.max_target_positions - used, plausible)
        chance = torch.Generator(self.model.device).manual_seed(job.seed)
        return _Writer(job, reading, room, chance)

    def _write(self, decoder: Decoder, rows: list[list[int]], writers: list[_Writer]) -> None:
        logits = decoder.step(rows)
        logits[:, self._config.begin_suppress_tokens or []] = -torch.inf
        running = writers
        while True:
            logprobs = logits.masked_fill_(self._suppressed, -torch.inf).log_softmax(-1)
            picks = logprobs.argmax(-1, keepdim=True)
            for row, writer in enumerate(running):
                if heat := writer.job.temperature:
                    odds = ((logprobs[row] - logprobs[row].max()) / max(heat, 1e-3)).exp()
                    picks[row] = torch.multinomial(odds, 1, generator=writer.chance)
            chosen = picks[:, 0].tolist(), logprobs.gather(1, picks)[:, 0].tolist()
            steps = zip(running, *chosen, self._gaze.queries(), strict=True)
            kept = [row for row, (w, *step) in enumerate(steps) if w.goes_on(self._end, *step)]
            if not kept:
                break
            if len(kept) < len(running):
                running = [running[row] for row in kept]
                decoder.keep(kept)
            logits = decoder.step([writer.reading.tokens[-1:] for writer in running])
        for writer in writers:
            self._finish(writer)

    def _finish(self, writer: _Writer) -> None:
        job, reading = writer.job, writer.reading
        reading.spellings = [self._spellings[token] for token in reading.tokens]
        if not job.abandoned:
            states = reading.encoded[: len(job.samples) // SAMPLES_A_STATE]
            reading.timings = align(self._gaze.weights(writer.queries, states))


@dataclass
class _Writer:
    job: Job
    reading: Reading
    room: int
    chance: torch.Generator
    queries: list[torch.Tensor] = field(default_factory=list)

    def goes_on(self, end: int, token: int, logprob: float, query: torch.Tensor) -> bool:
        tokens = self.reading.tokens
        self.queries.append(query)
        self.reading.logprobs.append(logprob)
        self.reading.complete = token == end
        loops = len(tokens) >= _LOOP_TOKENS and len(set(tokens[-_LOOP_TOKENS:])) <= _LOOP_KINDS
        if token == end or loops or len(tokens) >= self.room or self.job.abandoned:
            return False
        tokens.append(token)
        return True
