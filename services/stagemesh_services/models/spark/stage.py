"""The `spark` stage: `chat` with Spark's model, its reasoning and its tool calls."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from stagemesh import Chunk, Param, Request
from stagemesh_services.kit import ChatModel, Checkpoint, LanguageModel
from stagemesh_services.models.spark.config import SparkConfig
from stagemesh_services.models.spark.parser import AnswerParser
from stagemesh_services.models.spark.reference import REFERENCE
from stagemesh_services.models.spark.tools import for_prompt, for_template, schemas_of
from stagemesh_services.models.spark.torch_model import Spark2_5ForCausalLM


class Spark:
    tensors = "torch"
    openai_tasks = ("chat",)
    message_parts = ("text",)
    reference = REFERENCE
    args = LanguageModel.args
    params = ChatModel.params | {
        "enable_thinking": Param(bool, True, "Reasons before it answers."),
        "tools": Param(list, [], "Functions that the model may call, as OpenAI describes them."),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        checkpoint = Checkpoint(model, device, args, model_type=SparkConfig.model_type)
        # A base model has no template to open the reasoning.
        self._can_think = bool(checkpoint.tokenizer.chat_template)
        load = partial(checkpoint.load, Spark2_5ForCausalLM)
        on_vllm = f"{__package__}.vllm_model:Spark2_5ForCausalLM"
        self._chat = ChatModel(checkpoint, args, load, vllm_model=on_vllm)
        self.watch, self.close = self._chat.watch, self._chat.close

    def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        tools, thinking = request.params["tools"], request.params["enable_thinking"]
        return self._chat.converse(
            request,
            adapt=_with_template_calls,
            parser=partial(_parser, thinking and self._can_think, schemas_of(tools)),
            tools=for_prompt(tools),
            enable_thinking=thinking,
        )


def _parser(thinking: bool, schemas: dict[str, Any]) -> Callable[[Chunk], None]:
    parser, calls = AnswerParser(thinking, schemas), []

    def parse(chunk: Chunk) -> None:
        parsed = parser.push(chunk.text, last=bool(chunk.finish_reason))
        chunk.text, chunk.data = parsed.text, chunk.data | parsed.data
        calls.extend(parsed.tool_calls)
        if calls and chunk.finish_reason == "stop":
            chunk.finish_reason = "tool_calls"

    return parse


def _with_template_calls(message: dict[str, Any]) -> dict[str, Any]:
    calls = message.get("tool_calls")
    return message if calls is None else message | {"tool_calls": for_template(calls)}
