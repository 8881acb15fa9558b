"""Tiny Qwen3-TTS checkpoints that its authors' code saved, and what their code says with them."""

import subprocess

import numpy as np
import pytest

from paths import ROOT
from stagemesh_services.kit import Checkpoint
from stagemesh_services.models.qwen3_tts import reference

PYTHON = ROOT / ".venv/qwen-tts/bin/python"
QUESTION = (ROOT / "examples/question.wav").read_bytes()
WEATHER = (ROOT / "examples/clients/weather.wav").read_bytes()
# The tiny tokenizer has tokens for "iPhone" and for the two characters together.
TEXT = "The sky is blue, my iPhone says: 天空。It's  late."
GREEDY = {"temperature": 0, "max_tokens": 24}

needs_authors = pytest.mark.skipif(
    not PYTHON.exists(), reason="needs .venv/qwen-tts, which `make test` makes"
)


def write_checkpoints(folder, **kinds):
    """Each in the folder of its name. `kinds` has the arguments of `write_checkpoint`."""
    calls = [f"write_checkpoint(Path({str(folder / n)!r}), *{k!r})" for n, k in kinds.items()]
    imports = "from examples.tiny_qwen3_tts import Path, write_checkpoint"
    code = "; ".join(["import gc", "gc.disable()", imports, *calls])
    subprocess.run([PYTHON, "-c", code], cwd=ROOT, check=True, capture_output=True)
    return {name: folder / name for name in kinds}


def by_the_authors(utterances):
    """For each folder, text and params: the codes and the sound."""
    exact = {"dtype": "float32"}
    cases = [(Checkpoint(str(f), args=exact), text, GREEDY | p) for f, text, p in utterances]
    return reference.speak(str(PYTHON), cases)


def codes_of(chunks):
    return np.concatenate([chunk.data["codes"] for chunk in chunks if "codes" in chunk.data])


def samples_of(chunks):
    return np.concatenate([chunk.audio.samples() for chunk in chunks if chunk.audio])


def assert_same_sound(got, wanted):
    """Chunks of other sizes round differently. Another voice differs by hundreds of steps."""
    assert got.shape == wanted.shape and wanted.std() > 0.005
    assert np.abs(got - wanted).max() <= 2 / 32768
