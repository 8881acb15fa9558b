"""The `chat` stage: a causal language model with its tokenizer, chat template and sampling."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from stagemesh import Chunk, Request
from stagemesh_services.kit import ChatModel, Checkpoint, LanguageModel
from stagemesh_services.models.chat.reference import REFERENCE


class Chat:
    tensors = "torch"
    openai_tasks: tuple[str, ...] = ("chat", "complete")
    message_parts = ("text",)
    reference = REFERENCE
    args, params = LanguageModel.args, ChatModel.params

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        self._chat = ChatModel(Checkpoint(model, device, args), args)
        self.openai_tasks = self._chat.openai_tasks
        self.watch, self.close = self._chat.watch, self._chat.close

    def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        return self._chat.converse(request)
