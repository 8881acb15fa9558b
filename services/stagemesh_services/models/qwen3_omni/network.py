"""Loads one of a checkpoint's three parts."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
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
_TOWERS = {
    "audio_tower": (modeling.Qwen3OmniMoeAudioEncoder, "audio_config"),
    "visual": (modeling.Qwen3OmniMoeVisionEncoder, "vision_config"),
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


def load_encoders(checkpoint: Checkpoint, is_dummy: bool) -> tuple[Any, torch.Tensor]:
    """What the thinker's stage keeps when vLLM has its layers: the towers, and the embeddings.

    Not through `from_pretrained`, which would need the library of a quantized checkpoint's format.
    """
    config, table = checkpoint.config.thinker_config, "model.embed_tokens.weight"
    with torch.device(checkpoint.device):
        towers = torch.nn.ModuleDict(
            {
                name: kind._from_config(getattr(config, key), dtype=checkpoint.dtype)
                for name, (kind, key) in _TOWERS.items()
            }
        )
    towers.eval().requires_grad_(False)
    if is_dummy:
        shape = config.text_config.vocab_size, config.text_config.hidden_size
        return towers, torch.randn(shape, dtype=checkpoint.dtype) * shape[1] ** -0.5
    found = checkpoint.tensors(*(f"thinker.{name}." for name in (*_TOWERS, "model.embed_tokens")))
    weights = {name.removeprefix("thinker."): each for name, each in found.items()}
    if odd := sorted(weights.keys() ^ {table, *towers.state_dict()}):
        how = "has" if odd[0] in weights else "lacks"
        raise invalid(
            f"{checkpoint.name} {how} thinker.{odd[0]}; "
            "its encoders and embeddings must be whole, and not quantized"
        )
    embeddings = weights.pop(table).cpu()
    towers.load_state_dict(weights)
    return towers, embeddings


def rehearses(device: str, args: dict[str, Any], model: LanguageModel) -> bool:
    """Whether the stage answers a made-up request as it loads. A user's plugin must not see one."""
    return device != "cpu" and not args["plugin"] and model.context_length > _REHEARSAL_TOKENS
