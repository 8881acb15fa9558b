"""A language model that holds a conversation: the kit's pieces, put together as most want them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, ClassVar

import torch

from stagemesh import Chunk, Conversation, Param, Request, Turn, invalid
from stagemesh.chunk import Message
from stagemesh.conversation import Answer
from stagemesh_services.kit.checkpoint import Checkpoint
from stagemesh_services.kit.language_model import LanguageModel
from stagemesh_services.kit.prompt import Prompt
from stagemesh_services.kit.template import render, tokenize
from stagemesh_services.kit.text import text_chunks

_MAX_DATA_NAMES = 1024

Parser = Callable[[Chunk], None]
# What a raw prompt is appended to: by turn, its ids and rows, and its answer.
Earlier = dict[int, tuple[list[Any], Answer]]


class ChatModel:
    """A `LanguageModel`, made of `args`, `load` and `options`, that answers turns in text.

    Where another stage makes the prompts, as embeds, `answer_end` is the template's token after
    each answer. That stage may send `data["earlier"]`, a list of `[turn, embeds]`, which replaces
    the earlier turns' prompts: an interruption can lose one of them between the two stages.
    """

    params: ClassVar[dict[str, Param]] = {
        "system": Param(str, None, "The system message, unless the messages have one."),
        **LanguageModel.params,
        "stop": Param(list, [], "Strings that end the answer and are left out of it."),
    }

    def __init__(
        self,
        checkpoint: Checkpoint,
        args: dict[str, Any],
        load: Callable[[], Any] | None = None,
        *,
        answer_end: str | None = None,
        **options: Any,
    ) -> None:
        _, self._tokenizer = checkpoint.config, checkpoint.tokenizer  # the config for its errors
        self._end_id = self._tokenizer.convert_tokens_to_ids(answer_end) if answer_end else None
        self._takes_data = bool(args["plugin"] or answer_end)
        tokenize(self._tokenizer, "")  # The first call is slow.
        self.model = LanguageModel(checkpoint, args, load, **options)
        self.watch, self.close = self.model.watch, self.model.close

    def turns(self, request: Request, *takes: str) -> Conversation:
        """The request's turns, which may have what `takes` names, as in a `Conversation`."""
        return Conversation(
            request,
            self.model.context_length,
            system=request.params["system"],
            takes=takes,
            early=self.model.is_fed,
            inputs=_noting_data(request) if self._takes_data else None,
        )

    async def converse(
        self,
        request: Request,
        *,
        adapt: Callable[[Message], Message] = dict,
        parser: Callable[[], Parser] | None = None,
        **template_args: Any,
    ) -> AsyncGenerator[Chunk, None]:
        """Answers every turn. `adapt` fits a message to the template; `parser` makes one each."""
        earlier: Earlier = {} if self.model.is_fed else request.kept(self, dict)
        context, tokenizer = self.model.context_length, self._tokenizer
        is_plain = not tokenizer.chat_template
        async for turn in self.turns(request, "token_ids", "embeds"):
            if turn.raw:
                pieces = await asyncio.to_thread(_checked, turn.raw)
                if self._end_id is not None:
                    await self._replace_earlier(earlier, turn, request)
            else:
                kept = (earlier[number][0] for number in earlier.keys() & turn.answers.keys())
                if any(not isinstance(piece, int) for pieces in kept for piece in pieces):
                    raise invalid("text cannot follow embeds; send embeds, token_ids or messages")
                earlier.clear()
                messages = list(map(adapt, turn.messages))
                pieces = await asyncio.to_thread(
                    render, tokenizer, messages, context, **template_args
                )
            before = list(earlier.values())
            earlier[turn.number] = pieces, turn.answers[turn.number]
            if turn.raw:
                prompt = await asyncio.to_thread(self._join, before, pieces)
            else:
                prompt = Prompt(pieces)
            # The answer carries on from the prompt's text, unless a template has opened a message.
            carries_on = pieces and isinstance(pieces[-1], int) and (turn.raw or is_plain)
            last = pieces[-1:] if carries_on else []
            answer = self.answer(request, turn, prompt, parser and parser(), last)
            async with aclosing(answer):
                async for chunk in answer:
                    yield chunk

    async def answer(
        self,
        request: Request,
        turn: Turn,
        prompt: Prompt,
        parser: Parser | None = None,
        before: Sequence[int] = (),
    ) -> AsyncGenerator[Chunk, None]:
        """One turn's answer as text, which joins the history."""
        data = _data(request) | prompt.data
        inputs = _whole_turn(turn, request) if self.model.is_fed else None
        ids = self.model.generate(request, replace(prompt, data=data), inputs)
        stop = request.params["stop"]
        chunks = text_chunks(self._tokenizer, ids, stop=stop, parser=parser, before=before)
        async with aclosing(chunks):
            async for chunk in chunks:
                if chunk.segment_end:  # A stop string ends it before the model does.
                    chunk.data["prompt_tokens"] = len(prompt.ids)
                yield turn.said(chunk)

    async def _replace_earlier(self, earlier: Earlier, turn: Turn, request: Request) -> None:
        if (given := _data(request).pop("earlier", None)) is not None:
            if type(given) is not list or not all(map(_is_numbered, given)):
                raise invalid("data['earlier'] must be a list of [turn, embeds]")
            tables = await asyncio.to_thread(_checked, [rows for _, rows in given])
            earlier.clear()
            for (number, _), rows in zip(given, tables, strict=True):
                lost = Answer({"content": request.heard.get(number, "")}, None)
                earlier[number] = [rows], turn.answers.get(number, lost)

    def _join(self, before: list[tuple[list[Any], Answer]], pieces: list[Any]) -> Prompt:
        whole = []
        for asked, answer in before:
            ids, text = answer.token_ids, answer.message["content"]
            # A stop string is among the ids, but is no part of the answer.
            if ids is None or (self._end_id is not None and len(self._text_of(ids)) > len(text)):
                ids = tokenize(self._tokenizer, text, self.model.context_length)
            whole += [*asked, *ids]
            if self._end_id not in (None, *ids[-1:]) and not isinstance(pieces[0], int):
                whole.append(self._end_id)
        return Prompt.of([*whole, *pieces])

    def _text_of(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return self._tokenizer.decode(ids, **options)


def _data(request: Request) -> dict[str, Any]:
    """That of all the request's chunks so far, for plugins."""
    return request.kept(_data, dict)


async def _noting_data(request: Request) -> AsyncIterator[Chunk]:
    data = _data(request)
    async for chunk in request.inputs:
        data |= chunk.data
        if len(data) > _MAX_DATA_NAMES:
            raise invalid(f"a request's data has over {_MAX_DATA_NAMES} names")
        yield chunk


async def _whole_turn(turn: Turn, request: Request) -> AsyncIterator[Chunk]:
    for chunk in turn.chunks[:-1]:  # Some may be of turns that only set the context.
        yield replace(chunk, segment_end=False)
    yield turn.chunks[-1]
    async for chunk in request.inputs:
        yield chunk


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
