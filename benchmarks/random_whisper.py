"""Whisper checkpoints with random weights, and spoken questions to give them."""

from __future__ import annotations

import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
    WhisperTokenizer,
)
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from stagemesh_services.kit.checkpoint import random_model

RATE = 16_000
RECORDING = Path(__file__).parents[1] / "examples/question.wav"
TURBO = {"width": 1280, "heads": 20, "layers": (32, 4), "words": 50257, "times": 1501}
TINY = {"width": 128, "heads": 2, "layers": (1, 2), "words": 900, "times": 10}
_TURBO_ALIGNMENT = [[2, 4], [2, 11], [3, 3], [3, 6], [3, 11], [3, 14]]
_TASKS = ("translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps")
_STATES_A_TOKEN = 12


def questions(count: int, chance: np.random.Generator) -> list[np.ndarray]:
    """A recording and its start again, 4.8 to 5.2 s in all, at differing lengths and levels."""
    with wave.open(str(RECORDING)) as file:
        once = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    twice = np.concatenate([once, once])
    lengths = chance.integers(int(4.8 * RATE), int(5.2 * RATE), count)
    return [twice[:length] * np.float32(chance.uniform(0.5, 1)) for length in lengths]


def make(size: dict[str, Any], dtype: torch.dtype, device: str) -> tuple[Any, Any]:
    """A model and its processor. The tokens are laid out as in whisper-large-v3."""
    words = sorted(ByteLevel.alphabet())
    words += [f"Ġw{number}" for number in range(size["words"] - len(words))]
    special = [f"<|{name}|>" for name in ("endoftext", "startoftranscript", *LANGUAGES, *_TASKS)]
    times = [f"<|{at / 50:.2f}|>" for at in range(size["times"])]
    ids = {token: at for at, token in enumerate([*words, *special, *times])}
    tokenizer = WhisperTokenizer(vocab=ids, merges=[])
    tokenizer.add_tokens(special, special_tokens=True)
    end = ids["<|endoftext|>"]
    tokens = {
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end),
        "decoder_start_token_id": end + 1,
    }
    shape = {
        f"{part}_{name}": value
        for part, layers in zip(("encoder", "decoder"), size["layers"], strict=True)
        for name, value in (
            ("layers", layers),
            ("attention_heads", size["heads"]),
            ("ffn_dim", 4 * size["width"]),
        )
    }
    config = WhisperConfig(
        vocab_size=len(ids),
        num_mel_bins=128,
        d_model=size["width"],
        begin_suppress_tokens=None,
        **shape,
        **tokens,
    )
    model = random_model(config, dtype, device, WhisperForConditionalGeneration)
    model.generation_config = GenerationConfig(
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[f"<|{code}|>"] for code in LANGUAGES},
        task_to_id={task: ids[f"<|{task}|>"] for task in _TASKS[:2]},
        no_timestamps_token_id=ids["<|notimestamps|>"],
        prev_sot_token_id=ids["<|startofprev|>"],
        alignment_heads=_TURBO_ALIGNMENT if size is TURBO else [[0, 1], [1, 0]],
        suppress_tokens=[ids["["], *range(end + 1, len(ids))],
        begin_suppress_tokens=[ids["Ġ"], end],
        max_length=config.max_target_positions,
        **tokens,
    )
    return model.requires_grad_(False), WhisperProcessor(WhisperFeatureExtractor(128), tokenizer)


def script(model: Any, count: int) -> list[int]:
    """Makes the model write the `count` tokens that are returned, as a trained one would.

    The stage hears a window again if its text is unsure, repeats itself, or leaves some of the
    sound without words, as random text does. So each position is made to call for one token, and
    the alignment heads to move along the sound. No shape changes, and so no cost.
    """
    rules, width = model.generation_config, model.config.d_model
    encoder, decoder = model.model.encoder, model.model.decoder
    words = np.random.default_rng(0).permutation(range(256, rules.eos_token_id))[:count].tolist()
    task = [rules.lang_to_id["<|en|>"], rules.task_to_id["transcribe"]]
    wanted = [*task, rules.no_timestamps_token_id, *words, rules.eos_token_id]
    decoder.embed_tokens.weight *= 36 / width**0.5
    calls = torch.layer_norm(decoder.embed_tokens.weight[wanted].float(), [width])
    decoder.embed_positions.weight[: len(wanted)] = 10 * calls
    places = torch.layer_norm(encoder.embed_positions.weight[: count + 1].float(), [width])
    spans = places.repeat_interleave(_STATES_A_TOKEN, 0)
    encoder.embed_positions.weight[: len(spans)] = 10 * spans
    unmix = torch.linalg.pinv(calls[3:].cpu()).T.to(calls.device)
    for layer, head in rules.alignment_heads:
        attention, own = decoder.layers[layer].encoder_attn, slice(64 * head, 64 * (head + 1))
        attention.q_proj.weight[own] = 3 * attention.k_proj.weight[own].float() @ places.T @ unmix
    return words
