"""A request read as a conversation: turn by turn, each with all that was said before it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from stagemesh.chunk import Chunk, Message, MovedMessages, parts_of
from stagemesh.errors import invalid
from stagemesh.limits import KIB, MAX_TOKEN_CHARACTERS, MAX_TURN_MEDIA_BYTES, MIB
from stagemesh.media import Audio, Medium, kind_of
from stagemesh.request import Request

# The chunks that are kept of a turn, beyond one for each token of the context.
_SPARE_CHUNKS = 1024


@dataclass
class Answer:
    """What a stage said in one turn."""

    message: Message = field(default_factory=lambda: {"role": "assistant", "content": ""})
    # None once an interruption has cut the message down to what was heard.
    token_ids: list[int] | None = field(default_factory=list)


@dataclass
class Turn:
    """Something to answer: either `messages`, or a `raw` prompt."""

    number: int
    # The whole conversation, from the system message to the question.
    messages: list[Message]
    # Token ids, and tables of embeddings, in the order sent.
    raw: list[Any]
    # Those that brought data that the stage takes. In an `early` conversation, all of them.
    chunks: list[Chunk]
    # By turn, since the client last replaced the history. This turn's is the last.
    answers: dict[int, Answer]

    def said(self, chunk: Chunk) -> Chunk:
        """Adds a chunk's text, reasoning and tool calls to the answer, and returns the chunk."""
        answer = self.answers[self.number]
        message = answer.message
        message["content"] += chunk.text
        if reasoning := chunk.data.get("reasoning"):
            message["reasoning_content"] = f"{message.get('reasoning_content', '')}{reasoning}"
        if calls := chunk.data.get("tool_calls"):
            message.setdefault("tool_calls", []).extend(calls)
        if answer.token_ids is not None:
            answer.token_ids += chunk.token_ids
        return chunk


@dataclass
class _History:
    messages: list[Message] = field(default_factory=list)
    answers: dict[int, Answer] = field(default_factory=dict)
    # Of a turn that is being read. An interruption drops the rest of it, but not these.
    coming: list[Message] = field(default_factory=list)
    coming_turn: int = 0


@dataclass
class _Input:
    texts: list[str] = field(default_factory=list)
    media: list[Medium] = field(default_factory=list)
    raw: list[Any] = field(default_factory=list)
    number: int = 0
    characters: int = 0
    tokens: int = 0
    media_bytes: int = 0
    asks: bool = False


class Conversation:
    """`async for turn in Conversation(request, context_length)` gives each turn to answer.

    Messages are answered if the last is from the user or a tool, or is an empty one from the
    assistant with `"pending": True`, whose place the answer takes.

    The history lives with the request, so a stage that an interruption starts again has it still.
    Besides text and messages, a turn may have what `takes` names: "image", "audio", "video",
    "token_ids", "embeds", or "data.NAME" for a key of data that asks something. With `early`, a
    turn is given at its first chunk that holds a prompt, and the stage reads the rest of it.
    `inputs` takes the place of the request's, for a stage that checks or changes them first.
    """

    def __init__(
        self,
        request: Request,
        context_length: int,
        *,
        system: str | None = None,
        takes: Collection[str] = (),
        early: bool = False,
        inputs: AsyncIterator[Chunk] | None = None,
    ) -> None:
        self._inputs, self._heard = inputs or request.inputs, request.heard
        self._history = request.kept(Conversation, _History)
        self._context_length = context_length
        self._system = system
        self._takes = takes
        self._early = early

    async def __aiter__(self) -> AsyncIterator[Turn]:
        given, chunks, is_begun = _Input(), [], False
        async for chunk in self._inputs:
            if isinstance(chunk.messages, MovedMessages):
                chunk = replace(chunk, turn=chunk.messages.turn)
            if self._early and chunk.turn in self._history.answers:
                continue  # The stage did not read its turn to the end.
            if isinstance(chunk.messages, MovedMessages):
                self._add(_Input(), chunk)  # As if they had been read before the interruption.
                continue
            self._add(given, chunk)
            is_begun = True
            asks = any(f"data.{name}" in self._takes for name in chunk.data)
            given.asks |= asks
            if self._early or asks:
                chunks.append(chunk)
                if len(chunks) > (most := self._context_length + _SPARE_CHUNKS):
                    raise invalid(f"over {most} chunks of data came before the prompt")
            if chunk.segment_end or (self._early and (given.tokens or given.characters)):
                if turn := self._close(given, chunks):
                    yield turn
                    chunks = []
                given, is_begun = _Input(), False
        if is_begun and (turn := self._close(given, chunks)):
            yield turn

    def _add(self, given: _Input, chunk: Chunk) -> None:
        """Refuses a turn that is far too long at once, without collecting the rest of it."""
        given.number = chunk.turn
        if chunk.messages:
            history = self._history
            if history.coming_turn != chunk.turn:
                history.coming, history.coming_turn = [], chunk.turn
            history.coming += chunk.messages
        given.characters += len(chunk.text) + _characters(chunk.messages)
        media = [each for each in (chunk.image, chunk.video, chunk.audio) if each is not None]
        given.media += media
        for part in (*media, *(part for each in chunk.messages for part in parts_of(each))):
            if isinstance(part, str):
                continue
            self._require(kind_of(part))
            if isinstance(part, Audio):
                given.media_bytes += len(part.file or part.pcm) + KIB // 4
            else:
                given.media_bytes += len(part.data) + KIB
        if chunk.embeds is not None:  # Any text or ids beside them describe the same prompt.
            self._require("embeds")
            given.raw.append(chunk.embeds)
            given.tokens += len(chunk.embeds) if chunk.embeds.shape else 1
        elif chunk.text:
            given.texts.append(chunk.text)
        elif not given.texts:  # After text, they are another model's tokens that have none.
            given.raw += chunk.token_ids
            given.tokens += len(chunk.token_ids)

        context = self._context_length
        # Bare ids may yet turn out to be another model's reasoning, before its text.
        if chunk.embeds is not None or given.tokens > context * MAX_TOKEN_CHARACTERS:
            self._check_tokens(given.tokens)
        if given.characters > context * MAX_TOKEN_CHARACTERS:
            size = f"{given.characters} characters"
            raise invalid(f"the prompt has {size}, but the context holds {context} tokens")
        if given.media_bytes > MAX_TURN_MEDIA_BYTES:
            raise invalid(f"a turn takes at most {MAX_TURN_MEDIA_BYTES // MIB} MiB of media")

    def _check_tokens(self, tokens: int) -> None:
        if tokens > (context := self._context_length):
            raise invalid(f"the prompt has {tokens} tokens, but the context holds {context}")

    def _require(self, kind: str) -> None:
        if kind not in self._takes:
            taken = ", ".join(["text", "messages", *self._takes])
            raise invalid(f"this stage takes {taken}; got {kind}")

    def _close(self, given: _Input, chunks: list[Chunk]) -> Turn | None:
        history, heard = self._history, self._heard
        for number in heard.keys() & history.answers.keys():
            answer = history.answers[number]
            answer.message.clear()
            answer.message.update(role="assistant", content=heard[number])
            answer.token_ids = None
        coming, history.coming = history.coming, []
        has_embeds = any(type(each) is not int for each in given.raw)
        if has_embeds or (given.raw and not given.texts):
            kind = "embeds" if has_embeds else "token_ids"
            self._require(kind)
            self._check_tokens(given.tokens)
            if coming or given.texts or given.media:
                raise invalid(f"a turn takes either {kind} or text and messages, not both")
            history.answers[given.number] = Answer()
            return Turn(given.number, [], given.raw, chunks, history.answers)

        is_asked_for = bool(coming) and _is_pending(coming[-1])
        if coming:
            history.messages, history.answers = coming, {}
        if is_asked_for:
            coming.pop()
        messages, media = history.messages, _recordings(given.media)
        last_role = coming[-1]["role"] if coming else None
        if given.texts or ((media or given.asks) and last_role != "user"):
            messages.append(_with(media, {"role": "user", "content": "".join(given.texts)}))
        elif last_role in ("user", "tool"):
            messages[-1] = _with(media, messages[-1])
        elif not is_asked_for:
            return None
        asked = list(messages)
        if self._system and not any(each["role"] == "system" for each in asked):
            asked.insert(0, {"role": "system", "content": self._system})
        if not asked:
            raise invalid("there is no message before the pending one", "messages")
        history.answers[given.number] = answer = Answer()
        messages.append(answer.message)
        return Turn(given.number, asked, [], chunks, history.answers)


def _is_pending(message: Message) -> bool:
    """Whether it stands for the answer that is yet to be written."""
    is_marked = message["role"] == "assistant" and message.get("pending") is True
    return is_marked and not parts_of(message)


def _with(media: list[Medium], message: Message) -> Message:
    """Media that come as chunks go before the message's own parts."""
    return message | {"parts": [*media, *parts_of(message)]} if media else message


def _recordings(media: Iterable[Medium]) -> list[Medium]:
    """Pieces of PCM in a row are one recording."""

    def pcm_format(part: Medium) -> Audio | None:
        return replace(part, pcm=b"") if isinstance(part, Audio) and not part.file else None

    joined: list[Medium] = []
    for silence, run in groupby(media, pcm_format):
        parts: list[Any] = list(run)
        joined += [replace(silence, pcm=b"".join(p.pcm for p in parts))] if silence else parts
    return joined


def _characters(value: Any) -> int:
    """Of everything that a template might write out, and one for each item."""
    if isinstance(value, dict):
        return sum(len(name) + _characters(item) for name, item in value.items())
    if isinstance(value, list):
        return sum(1 + _characters(item) for item in value)
    return len(value) if isinstance(value, str | bytes) else 1
