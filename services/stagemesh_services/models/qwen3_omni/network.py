"""Loads one of a checkpoint's three parts, and fits its language model to the torch engine."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from transformers import PreTrainedConfig, PreTrainedModel, Qwen3OmniMoeConfig
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from stagemesh.errors import invalid
from stagemesh_services.kit.checkpoint import check_checkpoint, load_model

SAMPLE_RATE = 24_000
# The end of the talker's vocabulary, of which it may say only the end code.
_CONTROL_CODES = 1024


def load_config(checkpoint: str | None, speaks: bool = False) -> Any:
    if not checkpoint:
        raise invalid("the stage needs a `model`: a Qwen3-Omni checkpoint's folder or Hub id")
    check_checkpoint(checkpoint)
    kind = PreTrainedConfig.get_config_dict(checkpoint)[0]["model_type"]
    if kind != Qwen3OmniMoeConfig.model_type:
        raise invalid(f"{checkpoint} is not a Qwen3-Omni checkpoint; its model_type is '{kind}'")
    config = Qwen3OmniMoeConfig.from_pretrained(checkpoint)
    if speaks and not config.enable_audio_output:
        raise invalid(f"{checkpoint} does not speak; serve it with the thinker stage alone")
    return config


def on_torch(args: dict[str, Any]) -> dict[str, Any]:
    if args.get("engine", "auto") not in ("auto", "torch"):
        raise invalid("Qwen3-Omni runs on `engine: torch` only")
    return args | {"engine": "torch"}


def load_thinker(checkpoint: str, dtype: torch.dtype) -> Decoder:
    thinker = load_model(checkpoint, dtype, _Thinker).thinker
    return Decoder(thinker, thinker.lm_head)


def load_talker(checkpoint: str, dtype: torch.dtype) -> Decoder:
    talker = load_model(checkpoint, dtype, _Talker).talker
    bias = torch.zeros_like(talker.codec_head.weight[:, 0])
    bias[-_CONTROL_CODES:] = -1e4  # finite, since the engine checks the logits
    bias[talker.config.codec_eos_token_id] = 0
    talker.codec_head.bias = torch.nn.Parameter(bias)
    return Decoder(talker, talker.codec_head)


def load_code2wav(checkpoint: str | None, dtype: torch.dtype) -> Any:
    load_config(checkpoint, speaks=True)
    assert checkpoint
    return load_model(checkpoint, dtype, _Code2Wav).code2wav.eval()


class Decoder(PreTrainedModel):
    """The layers and head of the thinker or talker, as a plain causal model."""

    base_model_prefix = "model"
    _supports_attention_backend = True

    def __init__(self, whole: Any, head: torch.nn.Module) -> None:
        super().__init__(_unchanged_by_init(whole.model.config))
        self.config = whole.model.config
        self.model, self.lm_head = whole.model, head
        # Not a submodule, or the engine would take over its encoders and predictor too.
        self.__dict__["whole"] = whole

    def get_input_embeddings(self) -> Any:
        return self.model.get_input_embeddings()

    def forward(self, input_ids: Any = None, logits_to_keep: Any = 0, **inputs: Any) -> Any:
        if input_ids is not None:  # The talker's layers take only embeddings.
            inputs["inputs_embeds"] = self.get_input_embeddings()(input_ids)
        hidden = self.model(**inputs).last_hidden_state
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        return CausalLMOutput(logits=self.lm_head(hidden[:, kept]))


def _unchanged_by_init(config: Any) -> Any:
    """A model's constructor would reset the implementations that the layers have chosen."""
    return type(config).from_dict(config.to_dict())


class _Part(modeling.Qwen3OmniMoePreTrainedModel):
    """The whole model's layout with one part in it, so that only that part's weights are read."""

    config_class = Qwen3OmniMoeConfig
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"^(thinker|talker|code2wav)\."]
    part: ClassVar[tuple[str, Any]]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        name, model_class = self.part
        setattr(self, name, model_class._from_config(getattr(config, f"{name}_config")))
        self.post_init()

    @classmethod
    def is_custom_code(cls) -> bool:
        return False  # or transformers would not merge the checkpoint's experts for it


class _Thinker(_Part):
    part = "thinker", modeling.Qwen3OmniMoeThinkerForConditionalGeneration


class _Talker(_Part):
    part = "talker", modeling.Qwen3OmniMoeTalkerForConditionalGeneration


class _Code2Wav(_Part):
    part = "code2wav", modeling.Qwen3OmniMoeCode2Wav
