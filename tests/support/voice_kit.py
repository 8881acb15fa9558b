"""Shared by the tests of the voice pipeline's parts."""

import asyncio
import difflib
import io
import json
import re

import soundfile
import soxr

from stage_calls import Call
from stagemesh_services.models.piper import DEFAULT_VOICE, voice_files

RATE = 16000


def call(stage, chunks, **params):
    """Calls a stage or a transform in this process, as a worker does."""
    return Call(stage, *chunks, None, params=params)


async def collect(outputs):
    return [chunk async for chunk in outputs]


def run(stage, chunks, **params):
    async def whole():
        return await collect(call(stage, chunks, **params))

    return asyncio.run(whole())


def encode(samples, format="WAV", subtype=None, rate=RATE, **options):
    """A file's bytes, at `rate`, from samples at RATE."""
    file = io.BytesIO()
    samples = soxr.resample(samples, RATE, rate) if rate != RATE else samples
    soundfile.write(file, samples, rate, format=format, subtype=subtype, **options)
    return file.getvalue()


def words(text):
    return re.findall(r"\w+", text.lower())


def likeness(text, expected):
    return difflib.SequenceMatcher(None, words(text), words(expected), autojunk=False).ratio()


def steady_voice(folder):
    """The path of the default voice with its randomness off, so that tests repeat."""
    weights, config = voice_files(DEFAULT_VOICE)
    settings = json.loads(config.read_bytes())
    settings["inference"].update(noise_scale=0, noise_w=0)
    (folder / "voice.onnx.json").write_text(json.dumps(settings))
    (folder / "voice.onnx").symlink_to(weights)
    return str(folder / "voice.onnx")
