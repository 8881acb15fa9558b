"""A language model that holds a conversation: the kit's pieces, put together as most want them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from stagemesh import Chunk, Conversation, Param, Request, Turn, invalid
from stagemesh.chunk import CLIENT, Message
from stagemesh.telemetry.meter import current_meter
from stagemesh_services.kit.answer_parser import END_THINK, THINK, AnswerParser, Reasoning
from stagemesh_services.kit.answer_reader import TEXT_IDS, AnswerReader, Calls
from stagemesh_services.kit.checkpoint import Checkpoint
from stagemesh_services.kit.choices import merged
from stagemesh_services.kit.dialect import Dialect, described
from stagemesh_services.kit.language_model import LanguageModel
from stagemesh_services.kit.lark import without
from stagemesh_services.kit.prompt import Prompt
from stagemesh_services.kit.raw_prompts import Earlier
from stagemesh_services.kit.reshape import tools_as_text, with_system
from stagemesh_services.kit.template import plain_ids, render, tokenize
from stagemesh_services.kit.text import StopStrings, text_chunks
from stagemesh_services.kit.tools import with_template_calls
from stagemesh_services.kit.wishes import PARAMS, Wishes

_MAX_DATA_NAMES = 1024

Parser = Callable[[Chunk], None]


class ChatModel:
    """A `LanguageModel`, made of `args`, `load` and `options`, that answers turns in text.

    Where another stage makes the prompts, as embeds, `answer_end` is the template's token after
    each answer. That stage may send `data["earlier"]`, a list of `[turn, embeds]`, which replaces
    the earlier turns' prompts: an interruption can lose one of them between the two stages.

    `call_format` names the format of tool calls, which is otherwise told from the template. With
    `verbatim`, the text keeps special tokens and all white space, and the client gets a call that
    cannot be read as text.
    """

    params: ClassVar[dict[str, Param]] = {
        "system": Param(str, None, "The system message, unless the messages have one."),
        **LanguageModel.params,
        "stop": Param(list, [], "Strings that end the answer and are left out of it."),
        **PARAMS,
    }

    def __init__(
        self,
        checkpoint: Checkpoint,
        args: dict[str, Any],
        load: Callable[[], Any] | None = None,
        *,
        answer_end: str | None = None,
        call_format: str | None = None,
        verbatim: bool = False,
        **options: Any,
    ) -> None:
        _, self._tokenizer = checkpoint.config, checkpoint.tokenizer  # the config for its errors
        self._end_id = self._tokenizer.convert_tokens_to_ids(answer_end) if answer_end else None
        self._takes_data = bool(args["plugin"] or answer_end)
        self._dialect, self._verbatim = Dialect(self._tokenizer, call_format), verbatim
        self._added_ids = frozenset(self._tokenizer.added_tokens_decoder)
        tokenize(self._tokenizer, "")  # The first call is slow.
        self.model = LanguageModel(checkpoint, args, load, **options)
        self.watch, self.close = self.model.watch, self.model.close
        # For a stage that is `converse` and nothing else.
        self.openai_tasks = ("chat", "complete", *["embed"] * bool(args["hidden_states"]))

    @staticmethod
    def is_plain(params: Mapping[str, Any], *but: str) -> bool:
        """Whether `params` ask for one free answer to the template's usual prompt."""
        asked = (name for name in params.keys() & PARAMS.keys() if name not in but)
        return all(params[name] == PARAMS[name].default for name in asked)

    def turns(self, request: Request, *takes: str) -> Conversation:
        """The request's turns, which may have what `takes` names, as in a `Conversation`."""
        # Before a prompt can be refused for its length.
        current_meter().context_tokens = self.model.context_length
        return Conversation(
            request,
            self.model.context_length,
            system=request.params["system"] if request.params.get("use_template", True) else None,
            takes=takes,
            early=self.model.is_fed,
            inputs=self._inputs(request),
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
        make = partial(Earlier, self._tokenizer, self.model.context_length, self._end_id)
        earlier = make() if self.model.is_fed else request.kept(self, make)
        async for turn in self.turns(request, "token_ids", "embeds"):
            wishes = await self._wishes(request)
            if turn.raw:
                replaced = None if self._end_id is None else _data(request).pop("earlier", None)
                prompt = await earlier.prompt(request, turn, replaced)
                if self._end_id is not None and wishes.allowed:
                    prompt = await asyncio.to_thread(self._with_tools, prompt, wishes)
            else:
                earlier.start_again(turn)
                ids = await self.pieces(request, turn, adapt=adapt, **template_args)
                earlier.note(turn, ids)
                prompt = Prompt(ids)
            # The answer carries on from the prompt's text, unless a template has opened a message.
            is_opened = not turn.raw and self._dialect.has_template and wishes.uses_template
            last = [] if is_opened else [token for token in prompt.ids[-1:] if token >= 0]
            async with aclosing(self._answers(request, turn, prompt, parser, last)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def pieces(
        self,
        request: Request,
        turn: Turn,
        marks: Mapping[int, type] | None = None,
        adapt: Callable[[Message], Message] = dict,
        **template_args: Any,
    ) -> list[Any]:
        """What `render` makes of a turn's messages, with the request's tools and variables."""
        wishes = await self._wishes(request)
        return await asyncio.to_thread(
            self._render, turn.messages, wishes, marks, adapt, template_args
        )

    async def answer(
        self,
        request: Request,
        turn: Turn,
        prompt: Prompt,
        parser: Parser | None = None,
        before: Sequence[int] = (),
        *,
        text_ids: bool = False,
        token_seconds: float = 0.0,
    ) -> AsyncGenerator[Chunk, None]:
        """One turn's answer as text, which joins the history.

        With `text_ids`, that key of data has the ids that are now known to be neither reasoning
        nor a call. If each is good for `token_seconds` of sound in a later stage, the answer is
        less urgent by as much as it is ahead.
        """
        if parser and (await self._wishes(request)).count > 1:
            raise invalid("this model writes one answer at a time", "n")
        make = (lambda: parser) if parser else None
        urgency = current_meter().urgency
        async with aclosing(self._answers(request, turn, prompt, make, before, text_ids)) as chunks:
            try:
                async for chunk in chunks:
                    urgency.supplied += token_seconds * len(chunk.data.get(TEXT_IDS, ()))
                    yield chunk
            finally:
                urgency.supplied = 0.0

    async def _inputs(self, request: Request) -> AsyncIterator[Chunk]:
        await self._wishes(request)  # for its errors, before any input is read
        async for chunk in request.inputs:
            if self._takes_data:
                _data(request).update(chunk.data)
                if len(_data(request)) > _MAX_DATA_NAMES:
                    raise invalid(f"a request's data has over {_MAX_DATA_NAMES} names")
            yield chunk

    async def _wishes(self, request: Request) -> Wishes:
        kept: list[Wishes] = request.kept((self, Wishes), list)
        if not kept:
            params = request.params
            StopStrings(params["stop"])  # for its errors
            if self.model.is_fed and params.get("n", 1) > 1:
                raise invalid("a plugin that is fed its input takes one answer at a time", "n")
            make = partial(Wishes, params, self._dialect, self.model.check_grammar)
            is_slow = any(map(params.get, ("tools", "response_format", "regex", "choice")))
            kept.append(await asyncio.to_thread(make) if is_slow else make())
        return kept[0]

    def _render(
        self,
        messages: list[Message],
        wishes: Wishes,
        marks: Mapping[int, type] | None = None,
        adapt: Callable[[Message], Message] = dict,
        own_args: Mapping[str, Any] = {},
    ) -> list[Any]:
        tokenizer, context, dialect = self._tokenizer, self.model.context_length, self._dialect
        messages = list(map(with_template_calls, messages))
        args = {**wishes.template_args, **own_args}
        if not wishes.uses_template:
            if any("parts" in each for each in messages) and marks:
                raise invalid("pictures, sounds and clips need the chat template", "use_template")
            return plain_ids(tokenizer, messages, context)
        if wishes.allowed and "tools" not in args:
            if dialect.knows_tools:
                args["tools"] = [tool.described for tool in wishes.tools]
            else:
                messages = with_system(tools_as_text(messages), described(wishes.allowed.values()))
        pieces = render(tokenizer, list(map(adapt, messages)), context, None, marks, **args)
        if wishes.thinks is False and dialect.reasoning_after(pieces) == "open":
            pieces += dialect.end_of_reasoning()  # The template has no switch of its own.
        return pieces

    def _with_tools(self, prompt: Prompt, wishes: Wishes) -> Prompt:
        """Puts into another stage's prompt what the tools add to the start of a conversation."""
        question = [{"role": "user", "content": "?"}]
        bare = render(self._tokenizer, question, self.model.context_length)
        whole = self._render(question, wishes)
        extra = len(whole) - len(bare)
        at = next(at for at in range(len(bare) + 1) if whole[at + extra :] == bare[at:])
        return replace(prompt, ids=[*prompt.ids[:at], *whole[at : at + extra], *prompt.ids[at:]])

    async def _answers(
        self,
        request: Request,
        turn: Turn,
        prompt: Prompt,
        parser: Callable[[], Parser] | None,
        before: Sequence[int],
        text_ids: bool = False,
    ) -> AsyncGenerator[Chunk, None]:
        wishes, dialect = await self._wishes(request), self._dialect
        reasoning = self._reasoning(turn, prompt, wishes)
        grammar = self._grammar(turn, wishes, reasoning)
        prompt = replace(prompt, data=_data(request) | prompt.data)
        inputs = _whole_turn(turn, request) if self.model.is_fed else None
        format = dialect.format if wishes.allowed or self._verbatim else None
        format = None if wishes.structure and not wishes.allowed else format
        format = format if wishes.uses_template else None
        tags = (format.tags if format else ()) + (THINK, END_THINK) * (reasoning != "none")
        shown = self._added_ids if self._verbatim else {dialect.tags.get(t, -1) for t in tags}
        broken_to = list(request.targets & {CLIENT}) if self._verbatim else None

        options = {"stop": request.params["stop"], "before": before, "shown": shown}
        reader = partial(AnswerReader, end_ids=self.model.stop_ids, marks_ids=text_ids)

        async def rewrite(
            index: int, kept: list[int], spent: int, calls: Calls
        ) -> AsyncGenerator[Chunk, None]:
            """A grammar from the start would change free text, and calls that are only unusual."""
            held = await asyncio.to_thread(wishes.only_calls, self.model.check_grammar)
            longer = replace(prompt, ids=[*prompt.ids, *kept])
            how: dict[str, Any] = {"grammar": held.grammar("none"), "index": index, "spent": spent}
            ids = self.model.generate(request, longer, **how)
            read = reader(AnswerParser("none", format, held.allowed), held, calls=calls).read
            async with aclosing(read(text_chunks(self._tokenizer, ids, **options))) as chunks:
                async for chunk in chunks:
                    yield chunk

        def choice(index: int) -> AsyncGenerator[Chunk, None]:
            ids = self.model.generate(request, prompt, inputs, grammar=grammar, index=index)
            chunks = text_chunks(self._tokenizer, ids, parser=parser and parser(), **options)
            if parser or not (format or wishes.structure or text_ids or reasoning != "none"):
                return chunks
            is_shaped = bool(wishes.structure)
            how = {"calls_first": is_shaped, "verbatim": self._verbatim and not is_shaped}
            split = AnswerParser(reasoning, format, wishes.allowed, **how)
            again = None if inputs else partial(rewrite, index)
            return reader(split, wishes, broken_to=broken_to, rewrite=again).read(chunks)

        answers = list(map(choice, range(wishes.count)))
        async with aclosing(merged(answers) if answers[1:] else answers[0]) as chunks:
            async for chunk in chunks:
                if chunk.segment_end:  # A stop string ends it before the model does.
                    chunk.data["prompt_tokens"] = len(prompt.ids)
                yield turn.said(chunk)

    def _reasoning(self, turn: Turn, prompt: Prompt, wishes: Wishes) -> Reasoning:
        if not (wishes.uses_template and self._dialect.reasons):
            return "none"
        if turn.raw:  # Only the client knows how its prompt ends.
            return "open" if wishes.thinks and self._end_id is None else "none"
        return self._dialect.reasoning_after(prompt.ids)

    def _grammar(self, turn: Turn, wishes: Wishes, reasoning: Reasoning) -> str:
        grammar, format = wishes.grammar(reasoning), self._dialect.format
        # A model that sees calls in the history may write another, though it is shown no tools.
        is_tempted = wishes.tools and any(each.get("tool_calls") for each in turn.messages)
        if not grammar and is_tempted and not wishes.allowed and reasoning == "none":
            return without(format.opening)
        return grammar


def _data(request: Request) -> dict[str, Any]:
    """That of all the request's chunks so far, for plugins."""
    return request.kept(_data, dict)


async def _whole_turn(turn: Turn, request: Request) -> AsyncIterator[Chunk]:
    for chunk in turn.chunks[:-1]:  # Some may be of turns that only set the context.
        yield replace(chunk, segment_end=False)
    yield turn.chunks[-1]
    async for chunk in request.inputs:
        yield chunk
