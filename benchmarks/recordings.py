"""Short recordings of many kinds, with their words where those are known."""

from __future__ import annotations

import io
import re
import subprocess
import sys
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
from benchmarks.first_sound import QUESTIONS

from stagemesh_services.models.piper import voice_files
from stagemesh_services.models.piper.voice import Voice

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests" / "support"))
from sounds import RATE, not_speech  # noqa: E402

VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
WORDS = "Yes No Stop Okay Thanks Hello Seven Tomorrow Maybe Cancel London Please Goodbye Wait Sure"
ABROAD = {
    "de": ("Wie spät ist es jetzt?", "Ich möchte morgen mit dem Zug nach Berlin fahren."),
    "es": ("¿Dónde está la estación?", "Quiero reservar una mesa para cuatro personas."),
    "fr": ("Quelle heure est-il?", "Je voudrais acheter du pain et du fromage."),
    "it": ("Come stai oggi?", "Vorrei sapere quanto costa questo libro."),
    "pt": ("Onde fica o hospital?", "Eu gostaria de aprender a falar português."),
    "nl": ("Hoe laat is het?", "Ik wil graag een kopje koffie bestellen."),
    "pl": ("Gdzie jest dworzec?", "Jutro będzie bardzo ładna pogoda."),
    "ru": ("Который сейчас час?", "Я хочу купить билет на поезд."),
}
NOISES = ("melody", "chords", "band", "drums", "keys", "waves", "ringing", "dialling", "siren")


class Recording(NamedTuple):
    kind: str
    samples: np.ndarray
    # None where the words are not known.
    text: str | None


def recordings(folder: Path | None) -> list[Recording]:
    """The same every time. `folder` has more speech, and may have a Sphinx `*.transcription`."""
    chance = np.random.default_rng(0)
    files = list(_files(folder))
    voices = cycle(map(_steady, VOICES))
    asked = [Recording("questions", _said(next(voices), each), each) for each in QUESTIONS]
    words = [Recording("one word", _said(next(voices), f"{w}."), w) for w in WORDS.split()]
    found = [*files, *_cuts(files, chance), *asked, *words, *_abroad()]
    for at, (_, samples, text) in enumerate([*files, *asked, *words[:8]]):
        kind, changed = _spoilt(samples, at, chance)
        found.append(Recording(kind, changed.astype(np.float32), text))
    for seed, kind in enumerate(NOISES * 2):
        found.append(Recording("no speech", not_speech(kind, chance.uniform(1, 8), seed), ""))
    return [*found, Recording("no speech", np.zeros(RATE, np.float32), "")]


def _read(file: Path | io.BytesIO) -> np.ndarray:
    samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(1), rate, RATE)


def _files(folder: Path | None) -> Iterator[Recording]:
    paths = sorted([*(ROOT / "examples").rglob("*"), *(folder.iterdir() if folder else ())])
    lines = "".join(path.read_text() for path in paths if path.suffix == ".transcription")
    texts = {number: text for text, number in re.findall(r"<s>(.*)</s> \(.*-(\d+)\)", lines)}
    for path in paths:
        if path.suffix in (".wav", ".flac"):
            yield Recording("files", _read(path), texts.get(path.stem.rpartition("-")[2]))


def _cuts(files: list[Recording], chance: np.random.Generator) -> Iterator[Recording]:
    """Anywhere, so also inside a word. A longer file gives more."""
    for _, samples, _ in files:
        for _ in range(len(samples) // RATE):
            size = chance.integers(RATE * 3 // 4, len(samples))
            start = chance.integers(len(samples) - size)
            yield Recording("cut files", samples[start : start + size], None)


def _steady(name: str) -> Voice:
    voice = Voice.load(*voice_files(name), "cpu")
    voice.model.config.noise_scale = voice.model.config.noise_w_scale = 0
    return voice


def _said(voice: Voice, text: str) -> np.ndarray:
    _, audio = voice.speak(text, 1, str)
    assert audio
    return soxr.resample(audio.samples(), audio.sample_rate, RATE)


def _abroad() -> Iterator[Recording]:
    for language, texts in ABROAD.items():
        for text in texts:
            command = ["espeak-ng", "-v", language, "-s", "150", "--stdout", text]
            samples = _read(io.BytesIO(subprocess.check_output(command)))
            yield Recording("other languages", samples, text)


def _spoilt(samples: np.ndarray, at: int, chance: np.random.Generator) -> tuple[str, np.ndarray]:
    if at % 4 == 0:
        return "quiet", np.round(samples * 10 ** chance.uniform(-2.3, -1) * 2**15) / 2**15
    if at % 4 == 1:
        return "8 kHz", soxr.resample(soxr.resample(samples, RATE, 8000), 8000, RATE)
    level = samples.std() * 10 ** -(chance.uniform(5, 15) / 20)
    samples = np.pad(samples, chance.integers(0, RATE, 2))
    if at % 4 == 2:
        return "in noise", samples + chance.normal(0, level, len(samples))
    music = not_speech("band", len(samples) / RATE + 1, at)[: len(samples)]
    return "in music", samples + music * level / music.std()
