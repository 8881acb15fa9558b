"""One of Piper's voices: its files, its speakers, and the sound of a piece of text."""

from __future__ import annotations

import json
import logging
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import av
import numpy as np
import onnxruntime
from piper import PiperConfig, PiperVoice, SynthesisConfig

from stagemesh import Audio
from stagemesh_services.kit import forced_cut, hub_files

log = logging.getLogger(__name__)

DEFAULT_VOICE = "en_US-ljspeech-medium"
VOICES_REPO = "rhasspy/piper-voices"
# Memory grows with the square of this, and digits or a foreign script make many per character.
MAX_PHONEMES = 500

_VOICE_NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<name>\w+)-(?P<quality>\w+)")

# From what is written to what is said.
Read = Callable[[str], str]


@dataclass(frozen=True)
class Voice:
    name: str
    model: PiperVoice
    # Such as en_US.
    locale: str
    # None is the model's default speaker, or its only one.
    speaker: int | None = None

    @classmethod
    def load(cls, weights: Path, config: Path, device: str) -> Voice:
        settings = json.loads(config.read_bytes())
        model = PiperVoice(
            config=PiperConfig.from_dict(settings), session=_session(weights, device)
        )
        # espeak's name says less: it is "en" for some American voices too.
        locale = settings.get("language", {}).get("code") or model.config.espeak_voice
        return cls(weights.stem, model, locale)

    def speakers(self) -> list[Voice]:
        """A voice for each speaker of a model that has several."""
        config = self.model.config
        ids = config.speaker_id_map if config.num_speakers > 1 else {}
        return [replace(self, name=f"{self.name}/{name}", speaker=ids[name]) for name in ids]

    def speak(self, text: str, speed: float, read: Read) -> tuple[str, Audio | None]:
        """Speaks as much of `text` as fits one run of the model, and says how much that was."""
        phrases = self._phonemes(read(text))
        while sum(map(len, phrases)) > MAX_PHONEMES and len(text) > 1:
            text = text[: forced_cut(text[: len(text) * 2 // 3])]
            phrases = self._phonemes(read(text))
        if not phrases:
            return text, None
        model, config = self.model, SynthesisConfig(speaker_id=self.speaker)
        sounds = [model.phoneme_ids_to_audio(model.phonemes_to_ids(p), config) for p in phrases]
        samples = np.concatenate([np.ravel(np.asarray(sound)) for sound in sounds])
        rate = model.config.sample_rate
        if speed != 1:
            samples = _at_speed(samples, rate, speed)
        peak = max(float(np.abs(samples).max()), 0.01)
        return text, Audio.from_samples(samples * (0.95 / peak), rate)

    def _phonemes(self, words: str) -> list[list[str]]:
        return [phrase for phrase in self.model.phonemize(words) if phrase] if words else []


def voice_files(model: str, revision: str | None = None) -> list[Path]:
    """The weights and the config of a local .onnx file, or of a voice on the Hub."""
    if model.endswith(".onnx"):
        weights, config = Path(model).expanduser(), Path(f"{model}.json").expanduser()
        for path in (weights, config):
            if not path.is_file():
                raise FileNotFoundError(f"the Piper voice needs {path}, which does not exist")
        return [weights, config]
    model = DEFAULT_VOICE if model == VOICES_REPO else model
    if not (parts := _VOICE_NAME.fullmatch(model)):
        raise ValueError(
            f"'{model}' is neither an .onnx file nor the name of a voice in {VOICES_REPO}, "
            f"such as {DEFAULT_VOICE}"
        )
    file = "{language}/{locale}/{name}/{quality}/".format_map(parts) + f"{model}.onnx"
    return hub_files(VOICES_REPO, file, f"{file}.json", revision=revision)


def _at_speed(samples: Any, rate: int, speed: float) -> Any:
    """The same sound at the same pitch, in `1 / speed` of the time.

    The model's own scale rounds each phoneme up to a whole frame, so it cannot get near 4 times.
    """
    # One filter is good from half to twice the speed.
    tempos = [speed] if 0.5 <= speed <= 2 else [math.sqrt(speed)] * 2
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_abuffer(sample_rate=rate, format="flt", layout="mono"),
        *(graph.add("atempo", f"{tempo:.6f}") for tempo in tempos),
        graph.add("abuffersink"),
    ).configure()
    # The filter drops its last window, so that one is silence.
    frame = av.AudioFrame.from_ndarray(np.pad(samples, (0, rate // 2))[None], "flt", "mono")
    frame.sample_rate = rate
    graph.push(frame)
    graph.push(None)
    parts: list[Any] = []
    with suppress(av.EOFError):
        while True:
            parts.append(graph.pull().to_ndarray()[0])
    return np.concatenate(parts)[: math.ceil(len(samples) / speed)]


def _session(weights: Path, device: str) -> onnxruntime.InferenceSession:
    # By default onnxruntime takes every core and spins on it, which starves the other stages.
    options = onnxruntime.SessionOptions()
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device != "cpu" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        # Every sentence has a new shape, so searching for the best convolution never pays.
        providers.insert(0, ("CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"}))
    session = onnxruntime.InferenceSession(str(weights), options, providers=providers)
    if device != "cpu" and "CUDAExecutionProvider" not in session.get_providers():
        why = "could not start CUDA" if providers[1:] else "is built for CPUs only"
        log.warning("%s runs on the CPU, not on its GPU: onnxruntime %s", weights.name, why)
    return session
