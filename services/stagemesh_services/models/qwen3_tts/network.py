"""A checkpoint's networks, put together from those of transformers under the authors' names."""

from __future__ import annotations

import sys
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import MimiConfig, MimiModel, PreTrainedModel, Qwen3Config, Qwen3Model
from transformers.activations import ACT2FN
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from stagemesh import invalid
from stagemesh_services.kit import Checkpoint

MODEL_TYPE, CODEC = "qwen3_tts", "speech_tokenizer"
_CODEC_TYPE = "qwen3_tts_tokenizer_12hz"
_LAYER_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "attention_bias", "rms_norm_eps"),
    *("max_position_embeddings", "num_code_groups"),
)
# The released configs state only the first and the rate.
_SPEAKER = {
    "enc_dim": 1024,
    "mel_dim": 128,
    "enc_channels": [512, 512, 512, 512, 1536],
    "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1],
    "enc_attention_channels": 128,
    "enc_res2net_scale": 8,
    "enc_se_channels": 128,
}


def checkpoint_of(
    model: str | None, device: str, args: dict[str, Any], auto_dtype: str | None = None
) -> Checkpoint:
    """Never in float16, in which the released code predictor overflows and gives noise."""
    checkpoint = Checkpoint(model, device, args, model_type=MODEL_TYPE, auto_dtype=auto_dtype)
    if args["dtype"] == "float16":
        raise invalid("Qwen3-TTS overflows in float16; use bfloat16 or float32")
    if checkpoint.dtype == torch.float16:
        checkpoint.dtype = torch.float32
    return checkpoint


def codec_of(checkpoint: Checkpoint) -> Checkpoint:
    codec = checkpoint.part(CODEC)
    if (kind := codec.json("config.json").get("model_type")) != _CODEC_TYPE:
        raise invalid(f"{codec.name} has the model type '{kind}', not '{_CODEC_TYPE}'")
    return codec


def load_part(checkpoint: Checkpoint, name: str, config: Any, build: Any) -> Any:
    """What `build(config)` makes, on the device, with the weights under that name."""

    class Part(PreTrainedModel):
        config_class = type(config)
        _supports_sdpa = True
        _keys_to_ignore_on_load_unexpected: ClassVar = [rf"^(?!{name}\.)"]

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            setattr(self, name, build(config))
            self.post_init()

    part = getattr(checkpoint.load(Part, config=config), name)
    return part.to(checkpoint.device).eval().requires_grad_(False)


def load_talker(checkpoint: Checkpoint) -> Any:
    given = checkpoint.json("config.json")["talker_config"]
    return load_part(checkpoint, "talker", _layers(given), lambda own: _Talker(own, given))


def load_speaker_encoder(checkpoint: Checkpoint) -> Any:
    given = _SPEAKER | checkpoint.json("config.json").get("speaker_encoder_config", {})
    sizes = SimpleNamespace(**given)
    return load_part(
        checkpoint, "speaker_encoder", Qwen3Config(), lambda _: ECAPA_TimeDelayNet(sizes)
    )


def load_codec_encoder(codec: Checkpoint) -> Any:
    def build(config: Any) -> Any:
        model = MimiModel(config)
        model.upsample = model.decoder_transformer = model.decoder = None
        return model

    given = codec.json("config.json")["encoder_config"]
    # In the authors' version of transformers, Mimi has no window, whatever its config says.
    config = MimiConfig.from_dict(given | {"sliding_window": sys.maxsize >> 32, "use_cache": False})
    return load_part(codec, "encoder", config, build)


def _layers(given: dict[str, Any]) -> Any:
    """The talker has three rotary axes, but all three only count, so one does the same."""
    scaling = given.get("rope_scaling") or {}
    if given.get("use_sliding_window") or scaling.get("rope_type", "default") != "default":
        raise invalid("a Qwen3-TTS with a sliding window or scaled positions is not supported")
    return Qwen3Config(
        **{key: given[key] for key in _LAYER_KEYS if key in given},
        head_dim=given.get("head_dim") or given["hidden_size"] // given["num_attention_heads"],
        rope_parameters={"rope_type": "default", "rope_theta": given["rope_theta"]},
    )


class _Layers(Qwen3Model):
    def __init__(self, config: Any, codec_embedding: nn.Module) -> None:
        super().__init__(config)
        del self.embed_tokens
        self.codec_embedding = codec_embedding

    def get_input_embeddings(self) -> nn.Module:
        return self.codec_embedding


class _Talker(nn.Module):
    def __init__(self, config: Any, given: dict[str, Any]) -> None:
        super().__init__()
        width, text_width = config.hidden_size, given["text_hidden_size"]
        self.model = _Layers(config, nn.Embedding(config.vocab_size, width))
        self.model.text_embedding = nn.Embedding(given["text_vocab_size"], text_width)
        self.text_projection = nn.Sequential(
            OrderedDict(
                linear_fc1=nn.Linear(text_width, text_width),
                activation=ACT2FN[config.hidden_act],
                linear_fc2=nn.Linear(text_width, width),
            )
        )
        self.codec_head = nn.Linear(width, config.vocab_size, bias=False)
        self.code_predictor = _Predictor(_layers(given["code_predictor_config"]), width)


class _Predictor(nn.Module):
    def __init__(self, config: Any, talker_width: int) -> None:
        super().__init__()
        width, size, rest = config.hidden_size, config.vocab_size, range(1, config.num_code_groups)
        self.model = _Layers(config, nn.ModuleList(nn.Embedding(size, talker_width) for _ in rest))
        self.lm_head = nn.ModuleList(nn.Linear(width, size, bias=False) for _ in rest)
        self.small_to_mtp_projection = (
            nn.Identity() if width == talker_width else nn.Linear(talker_width, width)
        )
