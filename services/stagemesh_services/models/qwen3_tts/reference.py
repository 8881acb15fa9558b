"""Qwen3-TTS's reference for `stagemesh verify`: its authors' package, in another process."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stagemesh import Audio, Chunk, invalid
from stagemesh_services.kit import Checkpoint, tokenize
from stagemesh_services.models.qwen3_tts import settings
from stagemesh_services.models.qwen3_tts.network import codec_of
from stagemesh_services.models.qwen3_tts.recording import read_recording
from stagemesh_services.models.qwen3_tts.script import spoken_length
from stagemesh_services.verify import Case, Reference

PYTHON = "STAGEMESH_QWEN_TTS_PYTHON"
_HOW = (
    "the package qwen-tts needs an environment of its own: `python -m venv qwen-tts && "
    f"qwen-tts/bin/pip install qwen-tts`, then set {PYTHON}=qwen-tts/bin/python"
)

# A checkpoint, a text, and the talker's params.
Utterance = tuple[Checkpoint, str, dict[str, Any]]


class Speech(NamedTuple):
    codes: np.ndarray
    sound: Audio
    has_ended: bool


def speak(python: str, utterances: Sequence[Utterance]) -> list[Speech]:
    """Greedily."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cases = [_case(folder / f"{at}.npy", *each) for at, each in enumerate(utterances)]
        (folder / "cases.json").write_text(json.dumps(cases))
        command = [python, "-I", str(Path(__file__).with_name("authors.py")), name]
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        try:
            subprocess.run(command, env=offline, check=True, capture_output=True)
        except OSError as error:
            raise invalid(f"cannot run {python}: {error.strerror}; {_HOW}") from None
        except subprocess.CalledProcessError as error:
            last = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise invalid(f"the reference failed in {python}: {last}") from None
        results = [dict(np.load(folder / f"{at}.npz")) for at in range(len(cases))]
    return [
        Speech(e["codes"], Audio.from_samples(e["samples"], int(e["rate"])), bool(e["has_ended"]))
        for e in results
    ]


def _case(spare: Path, checkpoint: Checkpoint, text: str, params: dict[str, Any]) -> list[Any]:
    config = checkpoint.json("config.json")
    options = {
        "text": text.lstrip(),
        "language": settings.language_of(config, params.get("language", "auto")),
        "non_streaming_mode": not settings.is_streaming(config, params.get("layout", "auto"), True),
        "max_new_tokens": params["max_tokens"],
        "repetition_penalty": params.get("repetition_penalty"),
    }
    if config["tts_model_type"] == settings.CLONED:
        np.save(spare, read_recording(params["ref_audio"]))
        words = params.get("ref_text", "").strip()
        options |= {"ref_audio": str(spare), "ref_text": words, "x_vector_only_mode": not words}
    else:
        options["instruct"] = params.get("instructions", "").strip()
    if config["tts_model_type"] == settings.PRESET:
        options["speaker"] = params.get("voice") or next(iter(config["talker_config"]["spk_id"]))
    codec = codec_of(checkpoint)
    codec.with_weights()
    codec.json("preprocessor_config.json")
    dtype = str(checkpoint.dtype).removeprefix("torch.")
    return [[str(checkpoint.with_weights()), checkpoint.device, dtype], options]


def _run(case: Case, stage: str) -> dict[str, list[Chunk]]:
    talker = stage if case.is_fed_by(stage) else case.sources[stage][0]
    if talker not in case.sources or not case.is_fed_by(talker):
        return {}
    is_own = case.code(talker).__module__ == f"{__package__}.talker"
    if not is_own or not (stage == talker or case.is_fed_by(stage, talker)):
        return {}
    params = case.params[talker]
    if not case.is_greedy(talker) or params["ignore_eos"] or params["max_tokens"] < 2:
        return {}
    if not (python := os.environ.get(PYTHON)):
        raise invalid(f"there is nothing to compare with; {_HOW}")
    checkpoint, text = case.checkpoint(talker), "".join(chunk.text for chunk in case.inputs)
    ((codes, sound, has_ended),) = speak(python, [(checkpoint, text, params)])
    if not has_ended:
        tokens = len(tokenize(checkpoint.tokenizer, text.lstrip()))
        text = text[: spoken_length(text, tokens, len(codes))]
    reason = "stop" if has_ended else "length"
    return {
        stage: [Chunk(text, audio=sound, finish_reason=reason)],
        talker: [Chunk(text, data={"codes": codes}, finish_reason=reason)],
    }


REFERENCE = Reference("the authors' qwen-tts package", _run, args={"dtype": "float32"})
