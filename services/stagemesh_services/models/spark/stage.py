"""The `spark` stage: `chat` with Spark's model, its reasoning and its tool calls."""

from __future__ import annotations

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from stagemesh import Chunk, Param, Request
from stagemesh_services.kit import ChatModel, Checkpoint, LanguageModel
from stagemesh_services.models.spark.config import SparkConfig
from stagemesh_services.models.spark.reference import REFERENCE
from stagemesh_services.models.spark.torch_model import Spark2_5ForCausalLM


class Spark:
    tensors = "torch"
    openai_tasks: tuple[str, ...] = ("chat", "complete")
    message_parts = ("text",)
    reference = REFERENCE
    args = LanguageModel.args
    params = ChatModel.params | {
        "enable_thinking": Param(bool, True, "Reasons before it answers."),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        checkpoint = Checkpoint(model, device, args, model_type=SparkConfig.model_type)
        load = partial(checkpoint.load, Spark2_5ForCausalLM)
        on_vllm = f"{__package__}.vllm_model:Spark2_5ForCausalLM"
        self._chat = ChatModel(
            checkpoint, args, load, vllm_model=on_vllm, call_format="spark", verbatim=True
        )
        self.openai_tasks = self._chat.openai_tasks
        self.watch, self.close = self._chat.watch, self._chat.close

    def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        return self._chat.converse(request)
