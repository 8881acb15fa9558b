"""Writes a tiny Qwen3-Omni with random weights, in the layout of the released checkpoint.

    python examples/tiny_qwen3_omni.py /tmp/tiny-omni
    stagemesh run /tmp/tiny-omni --text hello --param talker.max_tokens=50 --out out

What it writes and says is noise. `--full-size` writes the sizes of Qwen3-Omni-30B-A3B instead, and
no weights, for `load_format: dummy`.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer, Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration

MEDIA_TOKENS = {
    "audio_bos_token": "<|audio_start|>",
    "audio_token": "<|audio_pad|>",
    "audio_eos_token": "<|audio_end|>",
    "vision_bos_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_eos_token": "<|vision_end|>",
}
# As Thinking and Captioner have it: with no `do_sample`.
THINKING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "max_new_tokens": 32768}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_checkpoint(folder: Path, full_size: bool = False, speaks: bool = True) -> Path:
    def size(tiny: Any, full: Any) -> Any:
        return full if full_size else tiny

    tokenizer = make_tokenizer(size(320, 152_064))
    tokenizer.save_pretrained(folder)
    config = _config(size, tokenizer)
    config.enable_audio_output = speaks
    if full_size:
        config.save_pretrained(folder)
    else:
        _random_model(config).save_pretrained(folder)
    files = {
        "chat_template.json": {"chat_template": TEMPLATE},
        "generation_config.json": {"talker_max_new_tokens": 4096} if speaks else THINKING,
        "preprocessor_config.json": {
            "processor_class": "Qwen3OmniMoeProcessor",
            "feature_extractor_type": "WhisperFeatureExtractor",
            "feature_size": config.thinker_config.audio_config.num_mel_bins,
            "return_attention_mask": True,
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 16,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "min_pixels": 3136,
            "max_pixels": size(32_768, 12_845_056),
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    return folder


def make_tokenizer(size: int) -> Any:
    """Bytes, the three roles, the special tokens, and made-up words up to `size`."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *MEDIA_TOKENS.values()]
    special += ["<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
    roles = ["system", "user", "assistant"]
    tokens = [*sorted(ByteLevel.alphabet()), *roles, *special]
    tokens += [f"Ġw{number}" for number in range(size - len(tokens))]
    tokenizer = Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[],
        eos_token="<|im_end|>",
        extra_special_tokens=MEDIA_TOKENS,
    )
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(roles)
    return tokenizer


def _config(size: Any, tokenizer: Any) -> Any:
    token = tokenizer.convert_tokens_to_ids
    groups, codebook, width = size(4, 16), size(64, 2048), size(48, 2048)
    media = {
        "audio_token_id": token("<|audio_pad|>"),
        "audio_start_token_id": token("<|audio_start|>"),
        "image_token_id": token("<|image_pad|>"),
        "video_token_id": token("<|video_pad|>"),
        "vision_start_token_id": token("<|vision_start|>"),
        "position_id_per_seconds": 13,
    }
    small = {"hidden_size": size(32, 1024), "num_attention_heads": size(4, 16)}
    rope = {"rope_type": "default", "rope_theta": 1e6}
    moe = {
        "head_dim": size(16, 128),
        "num_experts": size(4, 128),
        "norm_topk_prob": True,
        "max_position_embeddings": size(2048, 65_536),
        "rope_parameters": rope | {"mrope_section": size([4, 2, 2], [24, 20, 20])},
    }
    thinker = {
        "text_config": {
            **moe,
            "vocab_size": len(tokenizer),
            "hidden_size": width,
            "num_hidden_layers": size(3, 48),
            "num_attention_heads": size(4, 32),
            "num_key_value_heads": size(2, 4),
            "moe_intermediate_size": size(16, 768),
            "num_experts_per_tok": size(2, 8),
        },
        "audio_config": {
            "d_model": size(32, 1280),
            "encoder_layers": size(1, 32),
            "encoder_attention_heads": size(4, 20),
            "encoder_ffn_dim": size(32, 5120),
            "num_mel_bins": size(20, 128),
            "downsample_hidden_size": size(8, 480),
            "output_dim": width,
        },
        "vision_config": {
            "depth": size(2, 27),
            "hidden_size": size(32, 1152),
            "intermediate_size": size(32, 4304),
            "num_heads": size(4, 16),
            "num_position_embeddings": size(16, 2304),
            "deepstack_visual_indexes": size([0, 1], [8, 16, 24]),
            "out_hidden_size": width,
        },
    }
    talker = {
        "text_config": {
            **moe,
            **small,
            "vocab_size": codebook + 1024,
            "intermediate_size": size(64, 2048),
            "num_hidden_layers": size(2, 20),
            "num_key_value_heads": 2,
            "moe_intermediate_size": size(16, 384),
            "shared_expert_intermediate_size": size(16, 768),
            "num_experts_per_tok": size(2, 6),
        },
        "code_predictor_config": {
            **small,
            "vocab_size": codebook,
            "intermediate_size": size(32, 3072),
            "num_hidden_layers": size(2, 5),
            "num_key_value_heads": size(2, 8),
            "head_dim": size(16, 128),
            "num_code_groups": groups,
            "rope_parameters": rope,
        },
        "num_code_groups": groups,
        "thinker_hidden_size": width,
        "accept_hidden_layer": size(2, 24),
        "spatial_merge_size": 2,
        "speaker_id": {"chelsie": codebook + 253, "ethan": codebook + 254, "aiden": codebook + 255},
        "codec_pad_id": codebook + 100,
        "codec_bos_id": codebook + 101,
        "codec_eos_token_id": codebook + 102,
        "codec_nothink_id": codebook + 107,
        "codec_think_bos_id": codebook + 108,
        "codec_think_eos_id": codebook + 109,
    }
    return Qwen3OmniMoeConfig(
        architectures=["Qwen3OmniMoeForConditionalGeneration"],
        thinker_config=thinker | media,
        talker_config=talker | media,
        code2wav_config={
            **small,
            "codebook_size": codebook,
            "num_quantizers": groups,
            "intermediate_size": size(32, 3072),
            "num_hidden_layers": size(2, 8),
            "num_key_value_heads": size(4, 16),
            "decoder_dim": size(32, 1536),
        },
        im_start_token_id=token("<|im_start|>"),
        im_end_token_id=token("<|im_end|>"),
        tts_pad_token_id=token("<tts_pad>"),
        tts_bos_token_id=token("<tts_text_bos>"),
        tts_eos_token_id=token("<tts_text_eod>"),
        **{f"{role}_token_id": token(role) for role in ("system", "user", "assistant")},
    )


@torch.no_grad()
def _random_model(config: Any) -> Any:
    """transformers' own initial values give silence, and leave the talker's experts unset."""
    torch.manual_seed(0)
    model = Qwen3OmniMoeForConditionalGeneration(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            fan_in = weight.shape[-1] if "experts" in name else weight[0].numel()
            weight.normal_(std=(0.7 if "code2wav" in name else 1) * fan_in**-0.5)
        elif name.endswith("norm.weight"):
            weight.uniform_(0.5, 1.5)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--full-size", action="store_true")
    parser.add_argument("--text-only", action="store_true", help="as Thinking: with no talker")
    arguments = parser.parse_args()
    write_checkpoint(arguments.folder, arguments.full_size, not arguments.text_only)
