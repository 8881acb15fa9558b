"""What a checkpoint lets a caller choose, and what the choices mean to its talker."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from stagemesh import Param, invalid, unknown_name
from stagemesh_services.kit import LanguageModel

PRESET, DESIGNED, CLONED = "custom_voice", "voice_design", "base"
# Where a checkpoint's generation_config.json is silent, the authors' package uses these.
SAMPLING = {"temperature": 0.9, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.05}
_LANGUAGE_CODES = {
    **{"zh": "chinese", "en": "english", "ja": "japanese", "ko": "korean", "de": "german"},
    **{"fr": "french", "ru": "russian", "pt": "portuguese", "es": "spanish", "it": "italian"},
}

PARAMS = LanguageModel.code_params | {
    "max_tokens": Param(int, 32_768, "The most steps, of 80 ms of speech each.", minimum=1),
    "ignore_eos": Param(bool, False, "Carries on past the end of the speech."),
    "language": Param(str, "auto", "The text's language, by its English name or its code."),
    "layout": Param(
        str,
        "auto",
        "`whole` reads all the text before it speaks, and `streaming` reads as it speaks.",
        choices=("auto", "whole", "streaming"),
    ),
    "voice": Param(str, None, "One of the checkpoint's speakers."),
    "instructions": Param(str, "", "How to speak, or a description of the voice."),
    "ref_audio": Param(bytes, None, "A sound file of the voice to clone."),
    "ref_text": Param(str, "", "What is said in `ref_audio`."),
}


def params_of(config: dict[str, Any], generation: dict[str, Any]) -> dict[str, Param]:
    """Only those that the checkpoint obeys, so that any other is refused."""
    kind, params = config.get("tts_model_type"), dict(PARAMS)
    own = {
        PRESET: ["voice"] if config.get("tts_model_size") == "0b6" else ["voice", "instructions"],
        DESIGNED: ["instructions"],
        CLONED: ["ref_audio", "ref_text"],
    }
    if kind not in own:
        raise invalid(unknown_name("tts_model_type", str(kind), own))
    for name in {"voice", "instructions", "ref_audio", "ref_text"}.difference(own[kind]):
        del params[name]
    for name, usual in SAMPLING.items():
        params[name] = replace(params[name], default=generation.get(name, usual))
    if not generation.get("do_sample", True):
        params["temperature"] = replace(params["temperature"], default=0.0)
    if kind == PRESET:
        names = tuple(config["talker_config"]["spk_id"])
        params["voice"] = replace(params["voice"], default=names[0], choices=names)
    return params


def language_of(config: dict[str, Any], given: str) -> str:
    known = [name for name in config["talker_config"]["codec_language_id"] if "dialect" not in name]
    name = given.strip().lower() or "auto"
    name = _LANGUAGE_CODES.get(name.replace("_", "-").partition("-")[0], name)
    if name not in ("auto", *known):
        raise invalid(unknown_name("language", given[:80], ["auto", *known]), "language")
    return name


def is_streaming(config: dict[str, Any], layout: str, is_from_client: bool) -> bool:
    """By default as in the authors' package, unless another stage is still writing the text."""
    if layout != "auto":
        return layout == "streaming"
    return config["tts_model_type"] == CLONED or not is_from_client
