"""Speaks greedily with the authors' package, in its own environment, which lacks stagemesh.

    python -I authors.py FOLDER

It reads FOLDER/cases.json, and writes the codes and the sound of each case to FOLDER/N.npz.
"""

from __future__ import annotations

import gc
import json
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

_METHODS = {
    "custom_voice": "generate_custom_voice",
    "voice_design": "generate_voice_design",
    "base": "generate_voice_clone",
}


def load(folder: str, device: str, dtype: str) -> Any:
    from qwen_tts import Qwen3TTSModel
    from transformers import AutoProcessor

    placed = {} if device == "cpu" else {"device_map": device}
    model = Qwen3TTSModel.from_pretrained(folder, dtype=getattr(torch, dtype), **placed)
    # From a folder, though not from the Hub, the package splits text into words as Mistral does.
    model.processor = AutoProcessor.from_pretrained(folder, fix_mistral_regex=False)
    return model


def speak(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    inner, results = model.model, []
    decoder = inner.speech_tokenizer.model.decoder

    def keeping(owner: Any) -> Any:
        def generate(**given: Any) -> Any:
            results.append(type(owner).generate(owner, **given))
            return results[-1]

        return patch.object(owner, "generate", generate)

    if "ref_audio" in options:
        options["ref_audio"] = np.load(options["ref_audio"]), 24_000
    # In one piece: every 300 frames the package would forget all but the last 25.
    with keeping(inner), keeping(inner.talker), patch.object(decoder, "chunked_decode", decoder):
        method = getattr(model, _METHODS[inner.tts_model_type])
        (samples,), rate = method(**options, do_sample=False, subtalker_dosample=False)
    steps, ((codes,), _) = results
    return {
        "codes": codes.cpu().numpy(),
        # It finds the end of a recording's sound by a share, which can fall a sample short.
        "samples": samples[-len(codes) * decoder.total_upsample :],
        "rate": rate,
        "has_ended": int(steps.sequences[0, -1]) == inner.talker.config.codec_eos_token_id,
    }


def main(folder: Path) -> None:
    gc.set_threshold(100_000)  # Or a third of the imports' time would go to the collector.
    torch.backends.cudnn.allow_tf32 = False
    models: dict[tuple[str, ...], Any] = {}
    for number, (place, options) in enumerate(json.loads((folder / "cases.json").read_bytes())):
        if (key := tuple(place)) not in models:
            models[key] = load(*key)
        np.savez(folder / f"{number}.npz", **speak(models[key], options))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
