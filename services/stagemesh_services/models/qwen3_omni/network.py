"""Loads one of a checkpoint's three parts."""

from __future__ import annotations

from typing import Any, ClassVar

from transformers import Qwen3OmniMoeConfig
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from stagemesh import invalid
from stagemesh_services.kit import Checkpoint, LanguageModel

MODEL_TYPE = Qwen3OmniMoeConfig.model_type
SAMPLE_RATE = 24_000
_REHEARSAL_TOKENS = 512
_PARTS = {
    "thinker": modeling.Qwen3OmniMoeThinkerForConditionalGeneration,
    "talker": modeling.Qwen3OmniMoeTalkerForConditionalGeneration,
    "code2wav": modeling.Qwen3OmniMoeCode2Wav,
}


def load_part(checkpoint: Checkpoint, name: str) -> Any:
    """On the checkpoint's device. Only that part's weights are read."""
    if name != "thinker" and not checkpoint.config.enable_audio_output:
        raise invalid(f"{checkpoint.name} does not speak; serve it with `qwen3-omni-text`")

    class Part(modeling.Qwen3OmniMoePreTrainedModel):
        """The whole model's layout, with one part in it."""

        config_class = Qwen3OmniMoeConfig
        _keys_to_ignore_on_load_unexpected: ClassVar = [r"^(thinker|talker|code2wav)\."]

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            setattr(self, name, _PARTS[name]._from_config(getattr(config, f"{name}_config")))
            self.post_init()

        @classmethod
        def is_custom_code(cls) -> bool:
            return False  # or transformers would not merge the checkpoint's experts for it

    return getattr(checkpoint.load(Part), name).to(checkpoint.device).eval().requires_grad_(False)


def rehearses(device: str, args: dict[str, Any], model: LanguageModel) -> bool:
    """Whether the stage answers a made-up request as it loads. A user's plugin must not see one."""
    return device != "cpu" and not args["plugin"] and model.context_length > _REHEARSAL_TOKENS
