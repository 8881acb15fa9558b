"""The language stage: `chat` on the decoder inside a SmolVLM checkpoint."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from transformers import LlamaForCausalLM

from stagemesh import Param
from stagemesh.errors import invalid
from stagemesh_services.kit.checkpoint import load_model
from stagemesh_services.models.chat import Chat
from stagemesh_services.models.smolvlm.config import decoder_config, load_config
from stagemesh_services.models.smolvlm.reference import REFERENCE


class _Decoder(LlamaForCausalLM):
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"vision_model\.", r"connector\."]


class Language(Chat):
    params: ClassVar[dict[str, Param]] = Chat.params | {
        "system": Param(str, None, "Refused: the encoder makes the prompt, from messages."),
    }
    reference = REFERENCE
    answer_end = "<end_of_utterance>"
    vllm_models: ClassVar[dict[str, str]] = {
        "SmolVLMDecoder": "stagemesh_services.models.smolvlm.vllm_model:SmolVLMDecoder"
    }

    def torch_model(self, checkpoint: str, dtype: torch.dtype) -> Any:
        config = decoder_config(load_config(checkpoint))
        names = {r"^model\.text_model\.": "model."}
        return load_model(checkpoint, dtype, _Decoder, config=config, key_mapping=names)

    def template_args(self, params: dict[str, Any]) -> dict[str, Any]:
        if params["system"]:
            raise invalid("the encoder makes the prompt, so send `system` as the first message")
        return {}

    def vllm_args(self, checkpoint: str) -> dict[str, Any]:
        load_config(checkpoint)  # for its errors
        return {"hf_overrides": {"architectures": list(self.vllm_models)}}
