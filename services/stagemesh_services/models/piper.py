"""Text to speech with a Piper voice. The piper-tts package is GPL-3.0."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnxruntime
from piper import PiperConfig, PiperVoice, SynthesisConfig

from stagemesh import Audio, Batcher, Chunk, Param, Request
from stagemesh_services.kit import Splitter, forced_cut, hub_files

DEFAULT_VOICE = "en_US-ljspeech-medium"
VOICES_REPO = "rhasspy/piper-voices"
# Memory grows with the square of this, and digits or a foreign script make many per character.
MAX_PHONEMES = 500

_VOICE_NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<name>\w+)-(?P<quality>\w+)")
_REWRITES = (
    (re.compile(r"```\w*"), " "),  # a code fence and its language
    (re.compile(r"!?\[([^\]]*)\]\([^)]*\)"), r"\1"),  # a link or an image
    (re.compile(r"</?[a-z]+ ?/?>|[-=]+>|={2,}|^\s*[-+>]\s", re.MULTILINE), " "),
    (re.compile(r"(?<=\d)( ?)\*\1(?=\d)"), " \u00d7 "),  # read as "times"
    (re.compile(r"[*_#`~|\\^<>\[\]{}\u2022\u2190-\u21ff\ufe0f]"), " "),
)


class Piper:
    """Speaks each chunk of text as it arrives, one chunk of PCM for each sentence."""

    openai_tasks = ("speak",)
    args: ClassVar[dict[str, Param]] = {
        "revision": Param(str, None, f"A branch, tag or commit of {VOICES_REPO}."),
    }
    params: ClassVar[dict[str, Param]] = {
        "speed": Param(float, 1.0, "How fast to speak; 1 is normal.", minimum=0.25, maximum=4),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        weights, config = voice_files(model or DEFAULT_VOICE, args["revision"])
        self._voice = PiperVoice(
            config=PiperConfig.from_dict(json.loads(config.read_bytes())),
            session=_session(weights, device),
        )
        # A request queues one sentence at a time, so requests take turns.
        self._batcher: Batcher[tuple[str, float], tuple[str, Audio | None]] = Batcher(
            lambda items: [self._speak(*item) for item in items], max_batch_size=1
        )

    async def warmup(self) -> None:
        await self._batcher(("Ready.", 1.0))

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        unsent = ""  # Text that makes no sound goes out with the next that does.
        async for chunk in request.inputs:
            for piece in _pieces(chunk.text):
                while piece:
                    spoken, audio = await self._batcher((piece, request.params["speed"]))
                    unsent, piece = unsent + spoken, piece[len(spoken) :]
                    if audio is not None:
                        yield Chunk(text=unsent, audio=audio)
                        unsent = ""
            if chunk.segment_end:
                yield Chunk(text=unsent, segment_end=True)
                unsent = ""
        if unsent:
            yield Chunk(text=unsent, segment_end=True)

    def _speak(self, text: str, speed: float) -> tuple[str, Audio | None]:
        """Speaks as much of `text` as fits one run of the model, and says how much that was."""
        while sum(map(len, phrases := self._phonemes(text))) > MAX_PHONEMES and len(text) > 1:
            text = text[: forced_cut(text[: len(text) * 2 // 3])]
        if not phrases:
            return text, None
        voice = self._voice
        config = SynthesisConfig(length_scale=voice.config.length_scale / speed)
        sounds = [voice.phoneme_ids_to_audio(voice.phonemes_to_ids(p), config) for p in phrases]
        samples = np.concatenate([np.ravel(np.asarray(sound)) for sound in sounds])
        peak = max(float(np.abs(samples).max()), 0.01)
        return text, Audio.from_samples(samples * (0.95 / peak), voice.config.sample_rate)

    def _phonemes(self, text: str) -> list[list[str]]:
        words = speakable(text)
        return [phrase for phrase in self._voice.phonemize(words) if phrase] if words else []


def speakable(text: str) -> str:
    """`text` without the markup and emoji that would be read out by name; "" if that is all."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = "".join(
        " " if unicodedata.category(each) in ("So", "Sk", "Cc", "Cs") and each != "\u00b0" else each
        for each in text
    )
    return " ".join(text.split()) if any(map(str.isalnum, text)) else ""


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


def _pieces(text: str) -> Iterator[str]:
    splitter = Splitter()
    yield from splitter.feed(text)
    yield splitter.flush()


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
    return onnxruntime.InferenceSession(str(weights), options, providers=providers)
