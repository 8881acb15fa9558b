"""Turns of token ids or embeds, each of which carries on from the prompts and answers before."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from typing import Any

import torch

from stagemesh import Request, Turn, invalid
from stagemesh.conversation import Answer
from stagemesh_services.kit.prompt import Prompt
from stagemesh_services.kit.template import tokenize


@dataclass
class Earlier:
    """What a request's next raw prompt is appended to. `end_id` closes each answer."""

    tokenizer: Any
    context_length: int
    end_id: int | None
    # By turn, its ids and rows, and its answer.
    turns: dict[int, tuple[list[Any], Answer]] = field(default_factory=dict)

    def start_again(self, turn: Turn) -> None:
        """For a turn of text, whose prompt has the whole conversation."""
        kept = (self.turns[number][0] for number in self.turns.keys() & turn.answers.keys())
        if any(not isinstance(piece, int) for pieces in kept for piece in pieces):
            raise invalid("text cannot follow embeds; send embeds, token_ids or messages")
        self.turns.clear()

    def note(self, turn: Turn, pieces: list[Any]) -> None:
        self.turns[turn.number] = pieces, turn.answers[turn.number]

    async def prompt(self, request: Request, turn: Turn, replaced: Any) -> Prompt:
        """`replaced` is None, or the list of `[turn, embeds]` that stands for the earlier ones."""
        pieces = await asyncio.to_thread(_checked, turn.raw)
        if replaced is not None:
            if type(replaced) is not list or not all(map(_is_numbered, replaced)):
                raise invalid("data['earlier'] must be a list of [turn, embeds]")
            tables = await asyncio.to_thread(_checked, [rows for _, rows in replaced])
            self.turns.clear()
            for (number, _), rows in zip(replaced, tables, strict=True):
                lost = Answer({"content": request.heard.get(number, "")}, None)
                self.turns[number] = [rows], turn.answers.get(number, lost)
        before = list(self.turns.values())
        self.note(turn, pieces)
        return await asyncio.to_thread(self._join, before, pieces)

    def _join(self, before: list[tuple[list[Any], Answer]], pieces: list[Any]) -> Prompt:
        whole = []
        for asked, answer in before:
            ids, text = answer.token_ids, answer.message["content"]
            # A stop string is among the ids, but is no part of the answer.
            is_text = self.end_id is not None and "tool_calls" not in answer.message
            if ids is None or (is_text and len(self._text_of(ids)) > len(text)):
                ids = tokenize(self.tokenizer, text, self.context_length)
            whole += [*asked, *ids]
            if self.end_id not in (None, *ids[-1:]) and not isinstance(pieces[0], int):
                whole.append(self.end_id)
        return Prompt.of([*whole, *pieces])

    def _text_of(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return self.tokenizer.decode(ids, **options)


def _is_numbered(item: Any) -> bool:
    return (
        type(item) is list and len(item) == 2 and type(item[0]) is int and torch.is_tensor(item[1])
    )


def _checked(raw: list[Any]) -> list[Any]:
    return [piece if isinstance(piece, int) else _checked_embeds(piece) for piece in raw]


def _checked_embeds(embeds: torch.Tensor) -> torch.Tensor:
    if embeds.dim() != 2 or not embeds.numel() or not embeds.is_floating_point():
        raise invalid(
            "embeds must be floats of shape [tokens, width], "
            f"got {embeds.dtype} of shape {list(embeds.shape)}"
        )
    # A copy, since the original may hold on to a transport's shared memory.
    embeds = embeds.to(torch.float32, copy=True)
    if not embeds.isfinite().all():
        raise invalid("embeds must be finite")
    return embeds
