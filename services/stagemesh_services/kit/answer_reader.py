"""One answer's chunks of text, with its reasoning and calls taken out into their data."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from typing import Any

from grpc import StatusCode

from stagemesh import Chunk, MeshError
from stagemesh_services.kit.answer_parser import AnswerParser, Parsed
from stagemesh_services.kit.wishes import Wishes

# The key of data for the ids that are now known to be of the answer's own text.
TEXT_IDS = "text_ids"

Calls = list[tuple[str, Any]]
# Gives the rest of an answer from the ids to keep, the number written, and the calls so far.
Rewrite = Callable[[list[int], int, Calls], AsyncGenerator[Chunk, None]]


class AnswerReader:
    """`end_ids` are those with which the model itself ends an answer.

    A call that cannot be read fails the request, unless the answer was cut short and says so.
    With `broken_to`, it is text for those targets instead, and with `rewrite` it is written again.
    `calls` are those of the answer's earlier part.
    """

    def __init__(
        self,
        parser: AnswerParser,
        wishes: Wishes,
        end_ids: Collection[int],
        broken_to: list[str] | None = None,
        marks_ids: bool = False,
        rewrite: Rewrite | None = None,
        calls: Collection[tuple[str, Any]] = (),
    ) -> None:
        self._parser, self._wishes, self._end_ids = parser, wishes, end_ids
        self._broken_to, self._marks_ids = broken_to, marks_ids
        self._rewrite, self._calls = rewrite, list(calls)
        self._has_enough = False
        # Of tokens that may yet turn out to be markup.
        self._ids: list[int] = []
        self._logprobs: list[Any] = []

    async def read(self, chunks: AsyncGenerator[Chunk, None]) -> AsyncGenerator[Chunk, None]:
        written: list[int] = []
        settled = 0
        async with aclosing(chunks):
            async for chunk in chunks:
                parser, ids, last = self._parser, chunk.token_ids, bool(chunk.finish_reason)
                is_ended = chunk.finish_reason == "stop" and bool(ids) and ids[-1] in self._end_ids
                is_cut = last and not is_ended
                parsed = parser.cut(chunk.text) if is_cut else parser.push(chunk.text, last)
                self._fill(chunk, parsed)
                written += ids
                if not parsed.broken and (parser.is_settled or parsed.calls):
                    settled = len(written)
                if self._has_enough:
                    chunk.finish_reason, chunk.segment_end = "tool_calls", True
                    await chunks.aclose()
                elif chunk.finish_reason == "stop":
                    chunk.finish_reason = self._reason(parsed, is_cut)
                if parsed.broken and self._broken_to is not None:
                    yield Chunk(parsed.broken, to=self._broken_to)
                elif parsed.broken and chunk.finish_reason != "length" and not self._has_enough:
                    break
                yield chunk
            else:
                return
        if self._rewrite is None:
            cause = "the model wrote a tool call that is malformed or to an unknown tool"
            raise MeshError(StatusCode.INTERNAL, f"{cause}: {parsed.broken!r:.200}")
        chunk.finish_reason, chunk.segment_end = "", False
        chunk.data.pop("prompt_tokens", None)
        yield chunk
        async with aclosing(self._rewrite(written[:settled], len(written), self._calls)) as rest:
            async for chunk in rest:
                yield chunk

    def _fill(self, chunk: Chunk, parsed: Parsed) -> None:
        chunk.text = parsed.text
        if parsed.reasoning:
            chunk.data["reasoning"] = parsed.reasoning
        if calls := [call for call in parsed.calls if self._takes(call)]:
            chunk.data["tool_calls"] = calls
        self._ids += chunk.token_ids
        self._logprobs += chunk.data.pop("logprobs", ())
        if parsed.text or not (parsed.has_aside or self._parser.held):
            if self._logprobs:
                chunk.data["logprobs"] = self._logprobs
            if self._marks_ids:
                chunk.data[TEXT_IDS] = self._ids
        elif not parsed.has_aside:
            return
        self._ids, self._logprobs = [], []

    def _takes(self, call: dict[str, Any]) -> bool:
        written = call["name"], call["arguments"]
        self._has_enough |= self._wishes.may_loop and written in self._calls
        if self._has_enough:
            return False
        self._calls.append(written)
        self._has_enough = self._wishes.is_single
        return True

    def _reason(self, parsed: Parsed, is_cut: bool) -> str:
        """A stop string that ends a call or a structure early leaves it as partial as a limit."""
        wishes = self._wishes
        if is_cut:
            is_owed = (wishes.structure or wishes.is_required) and not self._calls
            if is_owed or (parsed.broken and self._broken_to is None):
                return "length"
        return "tool_calls" if self._calls else "stop"
