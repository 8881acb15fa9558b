"""Writes a tiny Qwen3-TTS with random weights, by its authors' code, so run it where that is.

    qwen-tts/bin/python examples/tiny_qwen3_tts.py /tmp/tiny-tts --kind base
    stagemesh run /tmp/tiny-tts --text Hello --param-file talker.ref_audio=examples/question.wav

What it says is noise. `--full-size` writes the sizes of the 1.7B instead, and no weights, for
`load_format: dummy`. That needs only transformers.
"""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

KINDS = ("custom_voice", "voice_design", "base")
# Each is one token, with a space before it.
_TEXT = """the sky is blue because air scatters short waves more than long ones and so light from
all over it reaches us while at dusk that path grows until only red remains to be seen"""
WORDS = _TEXT.split()
_SPECIAL = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<tts_pad>",
    "<tts_text_bos>",
    "<tts_text_eod>",
)


def write_configs(
    folder: Path, kind: str, full_size: bool = False, model_size: str = "1b7"
) -> Path:
    """A checkpoint without its weights."""

    def size(tiny: Any, full: Any) -> Any:
        return full if full_size else tiny

    (folder / "speech_tokenizer").mkdir(parents=True, exist_ok=True)
    first = _write_tokenizer(folder)
    marks = ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos")
    width = size(48, 2048) if model_size == "1b7" else size(32, 1024)
    config = {
        "model_type": "qwen3_tts",
        "architectures": ["Qwen3TTSForConditionalGeneration"],
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_size": model_size,
        "tts_model_type": kind,
        **{f"{name}_token_id": first + 1 + at for at, name in enumerate(marks)},
        "talker_config": _talker(size, kind, width, size(first + len(_SPECIAL), 151_936)),
        "speaker_encoder_config": {"enc_dim": width, "sample_rate": 24_000}
        | size({"enc_channels": [16, 16, 16, 16, 48], "enc_se_channels": 8}, {}),
    }
    sampling = {"temperature": 0.9, "top_k": 50, "top_p": 1.0}
    files = {
        "config.json": config,
        "generation_config.json": {"do_sample": True, "repetition_penalty": 1.05, **sampling}
        | {f"subtalker_{name}": value for name, value in sampling.items()},
        "preprocessor_config.json": {"processor_class": "Qwen3TTSProcessor"},
        "speech_tokenizer/config.json": _codec(size),
        "speech_tokenizer/preprocessor_config.json": {
            "feature_extractor_type": "EncodecFeatureExtractor",
            "feature_size": 1,
            "sampling_rate": 24_000,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    return folder


def write_checkpoint(folder: Path, kind: str, model_size: str = "1b7") -> Path:
    from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model
    from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration

    write_configs(folder, kind, model_size=model_size)
    torch.manual_seed(0)
    for place, config_class, model_class in (
        (folder / "speech_tokenizer", Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model),
        (folder, Qwen3TTSConfig, Qwen3TTSForConditionalGeneration),
    ):
        model = model_class(config_class.from_pretrained(place))
        _randomise(model)
        # The configs stay as released. The package cannot read all that it would write in them.
        with tempfile.TemporaryDirectory() as saved, patch.object(config_class, "save_pretrained"):
            model.save_pretrained(saved)
            shutil.move(Path(saved, "model.safetensors"), place / "model.safetensors")
    return folder


@torch.no_grad()
def _randomise(model: Any) -> None:
    """New codebooks are all zeros, and new scales and biases hide the layers that they are in."""
    for name, values in model.state_dict().items():
        if name.endswith(("embed_sum", "embedding_sum", "embedding.weight")):
            values.normal_(std=0.3)
        elif values.dim() > 1:
            gain = 0.5 if name.startswith("decoder.decoder") else 1.5
            values.normal_(std=gain * values[0].numel() ** -0.5)
        elif name.endswith(("bias", "alpha", "beta")):
            values.normal_(std=0.02)
        elif not name.endswith("initialized"):
            values.uniform_(0.5, 1.5)
    if encoder := getattr(model, "speaker_encoder", None):
        # Or all speakers' vectors would point nearly the same way.
        encoder.fc.bias -= encoder(2 * torch.randn(1, 200, 128) - 6)[0]


def _write_tokenizer(folder: Path) -> int:
    """As released, with no tokenizer.json. The result is the first special token's id."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?\p{L}+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    learner.train_from_iterator(
        ["assistant", "user", " iPhone", "天空", *(f" {w}" for w in WORDS)], trainer
    )
    learner.model.save(str(folder))
    first = learner.get_vocab_size()
    added = {first + at: {"content": each, "special": True} for at, each in enumerate(_SPECIAL)}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    return first


def _talker(size: Any, kind: str, width: int, text_size: int) -> dict[str, Any]:
    codes = size(64, 2048)
    shared = {
        "num_attention_heads": size(4, 16),
        "num_key_value_heads": size(2, 8),
        "head_dim": size(16, 128),
        "num_code_groups": size(4, 16),
        "rope_theta": 1_000_000,
    }
    marks = ("pad", "bos", "eos_token", "think", "nothink", "think_bos", "think_eos")
    speakers = {"serena": False, "ryan": False, "eric": "sichuan_dialect"}
    speakers = speakers if kind == "custom_voice" else {}
    languages = ("english", "chinese", "german", "sichuan_dialect")
    return shared | {
        "vocab_size": codes + 1024,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": size(3, 28),
        "max_position_embeddings": size(4096, 32_768),
        "text_vocab_size": text_size,
        "text_hidden_size": size(40, 2048),
        "rope_scaling": {
            "rope_type": "default",
            "interleaved": True,
            "mrope_section": size([4, 2, 2], [24, 20, 20]),
        },
        **{f"codec_{name}_id": codes + 100 + at for at, name in enumerate(marks)},
        "codec_language_id": {name: codes + 2 + at for at, name in enumerate(languages)},
        "spk_id": {name: codes + 1000 + at for at, name in enumerate(speakers)},
        "spk_is_dialect": speakers,
        "code_predictor_config": shared
        | {
            "vocab_size": codes,
            "hidden_size": size(32, 1024),
            "intermediate_size": size(64, 3072),
            "num_hidden_layers": size(2, 5),
        },
    }


def _codec(size: Any) -> dict[str, Any]:
    small_encoder = {
        "hidden_size": 16,
        "num_filters": 2,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "intermediate_size": 32,
        "upsample_groups": 16,
        "sliding_window": 10,
        "codebook_size": 64,
        "codebook_dim": 8,
        "vector_quantization_hidden_dimension": 8,
        "num_quantizers": 6,
    }
    return {
        "model_type": "qwen3_tts_tokenizer_12hz",
        "encoder_valid_num_quantizers": size(4, 16),
        "input_sample_rate": 24_000,
        "output_sample_rate": 24_000,
        "encoder_config": size(small_encoder, {}),
        "decoder_config": {
            "codebook_size": size(64, 2048),
            "codebook_dim": size(16, 512),
            "num_quantizers": size(4, 16),
            "latent_dim": size(32, 1024),
            "hidden_size": size(16, 512),
            "intermediate_size": size(32, 1024),
            "num_hidden_layers": size(2, 8),
            "num_attention_heads": size(2, 16),
            "num_key_value_heads": size(2, 16),
            "head_dim": size(16, 64),
            "sliding_window": size(12, 72),
            "rope_theta": 10_000,
            "decoder_dim": size(64, 1536),
            "upsample_rates": [8, 5, 4, 3],
            "upsampling_ratios": [2, 2],
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kind", choices=KINDS, default=KINDS[0])
    parser.add_argument("--full-size", action="store_true")
    args = parser.parse_args()
    if args.full_size:
        write_configs(args.folder, args.kind, full_size=True)
    else:
        write_checkpoint(args.folder, args.kind)
