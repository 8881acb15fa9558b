"""The language stage: a chat with the decoder inside a SmolVLM checkpoint."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any, ClassVar

from transformers import LlamaForCausalLM

from stagemesh import Chunk, Param, Request, invalid
from stagemesh_services.kit import ChatModel, LanguageModel
from stagemesh_services.models.smolvlm.config import decoder_config, open_checkpoint
from stagemesh_services.models.smolvlm.reference import REFERENCE


class _Decoder(LlamaForCausalLM):
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"vision_model\.", r"connector\."]


class Language:
    tensors = "torch"
    openai_tasks = ("chat",)
    reference = REFERENCE
    args = LanguageModel.args
    # The encoder runs the template.
    params = {n: p for n, p in ChatModel.params.items() if "template" not in n} | {
        "system": Param(str, None, "Refused: the encoder makes the prompt, from messages."),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        checkpoint = open_checkpoint(model, device, args)
        config, names = decoder_config(checkpoint.config), {r"^model\.text_model\.": "model."}
        self._chat = ChatModel(
            checkpoint,
            args,
            lambda: checkpoint.load(_Decoder, config=config, key_mapping=names),
            vllm_model=f"{__package__}.vllm_model:SmolVLMDecoder",
            answer_end="<end_of_utterance>",
        )
        self.watch, self.close = self._chat.watch, self._chat.close

    def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        if request.params["system"]:
            raise invalid(
                "the encoder makes the prompt, so send `system` as the first message", "system"
            )
        return self._chat.converse(request)
