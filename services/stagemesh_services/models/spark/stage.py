"""The `spark` stage: `chat` with Spark's model, its reasoning and its tool calls."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from transformers import AutoConfig

from stagemesh import Chunk, Param, Request
from stagemesh.errors import invalid
from stagemesh_services.kit.checkpoint import load_model
from stagemesh_services.kit.conversation import Message
from stagemesh_services.models.chat import Chat
from stagemesh_services.models.spark.config import SparkConfig
from stagemesh_services.models.spark.parser import AnswerParser
from stagemesh_services.models.spark.reference import REFERENCE
from stagemesh_services.models.spark.tools import for_prompt, for_template, schemas_of
from stagemesh_services.models.spark.torch_model import Spark2_5ForCausalLM


class Spark(Chat):
    params: ClassVar[dict[str, Param]] = Chat.params | {
        "enable_thinking": Param(bool, True, "Reasons before it answers."),
        "tools": Param(list, [], "Functions that the model may call, as OpenAI describes them."),
    }
    reference = REFERENCE
    # The tags around reasoning and calls may be special tokens.
    skip_special_tokens = False
    vllm_models: ClassVar[dict[str, str]] = {
        "Spark2_5ForCausalLM": "stagemesh_services.models.spark.vllm_model:Spark2_5ForCausalLM"
    }

    def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        wrapped: Any = _WithTemplateCalls(request)
        return super().__call__(wrapped)

    def torch_model(self, checkpoint: str, dtype: torch.dtype) -> Any:
        _check_is_spark(checkpoint)
        return load_model(checkpoint, dtype, Spark2_5ForCausalLM)

    def vllm_args(self, checkpoint: str) -> dict[str, Any]:
        _check_is_spark(checkpoint)
        return {"hf_overrides": {"architectures": list(self.vllm_models)}}

    def template_args(self, params: dict[str, Any]) -> dict[str, Any]:
        return {"tools": for_prompt(params["tools"]), "enable_thinking": params["enable_thinking"]}

    async def parse_answer(
        self, chunks: AsyncGenerator[Chunk, None], params: dict[str, Any]
    ) -> AsyncGenerator[Chunk, None]:
        # A base model has no template to open the reasoning.
        thinking = params["enable_thinking"] and bool(self._tokenizer.chat_template)
        parser = AnswerParser(thinking, schemas_of(params["tools"]))
        called = False
        async for chunk in chunks:
            parsed = parser.push(chunk.text, last=bool(chunk.finish_reason))
            chunk.text, chunk.data = parsed.text, chunk.data | parsed.data
            called = called or bool(parsed.tool_calls)
            if called and chunk.finish_reason == "stop":
                chunk.finish_reason = "tool_calls"
            yield chunk

    def history_message(self, answer: list[Chunk]) -> Message:
        calls = [call for chunk in answer for call in chunk.data.get("tool_calls", ())]
        return super().history_message(answer) | {
            "reasoning_content": "".join(chunk.data.get("reasoning", "") for chunk in answer),
            "tool_calls": for_template(calls),
        }


def _check_is_spark(checkpoint: str) -> None:
    kind = AutoConfig.from_pretrained(checkpoint, trust_remote_code=False).model_type
    if kind != SparkConfig.model_type:
        raise invalid(f"{checkpoint} has the model type '{kind}', not '{SparkConfig.model_type}'")


class _WithTemplateCalls:
    """A request whose messages hold their tool calls as the chat template wants them."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.inputs = (
            replace(chunk, messages=list(map(_converted, chunk.messages)))
            async for chunk in request.inputs
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


def _converted(message: Message) -> Message:
    calls = message.get("tool_calls")
    return message if calls is None else message | {"tool_calls": for_template(calls)}
