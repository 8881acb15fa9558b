"""Reads the chunks of a stage that writes text as one or more choices."""

from __future__ import annotations

import json
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from stagemesh.chunk import Chunk
from stagemesh.v1.mesh_pb2 import StageSummary, Summary
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.options import Params
from stagemesh_coordinator.tasks.roles import TaskRole

Json = dict[str, Any]


@dataclass
class Piece:
    """What one chunk adds to a choice, in OpenAI's shapes."""

    index: int
    text: str
    reasoning: str
    calls: list[Json]
    logprobs: list[Json]


@dataclass
class Choice:
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    reason: str = "stop"

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def finish_reason(self) -> str:
        return "tool_calls" if self.calls and self.reason == "stop" else self.reason


class Choices:
    def __init__(self, params: Params, keeps_text: bool = False) -> None:
        """Without `keeps_text`, a choice has only its calls and its reason."""
        self._keeps_text = keeps_text
        # Unless they were asked for, these keys of `data` are a stage's own business.
        self.are_several = any(each.get("n", 1) != 1 for each in params.values())
        self.have_logprobs = any(each.get("logprobs") for each in params.values())
        self._choices: defaultdict[int, Choice] = defaultdict(Choice, {0: Choice()})
        self._other_tokens = 0
        self._prompt_tokens = 0
        self.reasoning_tokens = 0

    def __getitem__(self, index: int) -> Choice:
        return self._choices[index]

    def items(self) -> list[tuple[int, Choice]]:
        return sorted(self._choices.items())

    def add(self, chunk: Chunk) -> Piece:
        try:
            return self._add(chunk)
        except (AttributeError, KeyError, TypeError, ValueError):
            why = "tool_calls must be a list of {id, name, arguments}, and choice and logprobs"
            raise ApiError(f"stage '{chunk.source}': {why} as `chat` gives", status=500) from None

    def add_text(self, text: str) -> None:
        """As `add` does for a chunk that has nothing else."""
        if self._keeps_text:
            self._choices[0].texts.append(text)

    def usage(self, summary: Summary, role: TaskRole) -> Json:
        stage = counting_stage(summary, role)
        # The engine read the prompt for each choice, but it counts once.
        read = self._prompt_tokens or stage.input_tokens
        written = stage.output_tokens + self._other_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def cached_tokens(self, summary: Summary, role: TaskRole) -> int:
        """The prompt's tokens less those that were computed, for whichever choice."""
        stage = counting_stage(summary, role)
        computed = stage.input_tokens - stage.cached_tokens
        read = self._prompt_tokens or stage.input_tokens
        return max(0, min(stage.cached_tokens, read - computed))

    def _add(self, chunk: Chunk) -> Piece:
        data, index, text = chunk.data, 0, chunk.text
        tokens, reason = len(chunk.token_ids), chunk.finish_reason
        if self.are_several:
            self._prompt_tokens = int(data.get("prompt_tokens", self._prompt_tokens))
            if other := data.get("choice"):
                data, index, text = other, int(other["index"]), str(other.get("text", ""))
                tokens, reason = len(other.get("token_ids", ())), other.get("finish_reason")
                self._other_tokens += tokens
        reasoning = given if isinstance(given := data.get("reasoning"), str) else ""
        calls = list(map(_call, data.get("tool_calls", ())))
        entries = data.get("logprobs", ()) if self.have_logprobs else ()
        logprobs = [
            _logprob(each) | {"top_logprobs": list(map(_logprob, each.get("top_logprobs", ())))}
            for each in entries
        ]
        self.reasoning_tokens += tokens if reasoning else 0
        choice = self._choices[index]
        if self._keeps_text:
            choice.texts.append(text)
            choice.reasoning += [reasoning] if reasoning else []
            choice.logprobs += logprobs
        choice.calls += calls
        choice.reason = reason or choice.reason
        return Piece(index, text, reasoning, calls, logprobs)


def counting_stage(summary: Summary, role: TaskRole) -> StageSummary:
    """That of the stage nearest to the answer that counts tokens."""
    counted = {s.stage: s for s in summary.stages if s.input_tokens or s.output_tokens}
    return next((counted[name] for name in role.params if name in counted), StageSummary())


def _call(call: Json) -> Json:
    arguments = json.dumps(call.get("arguments", {}), ensure_ascii=False)
    return {
        "id": str(call.get("id") or f"call_{uuid.uuid4().hex[:24]}"),
        "type": "function",
        "function": {"name": str(call["name"]), "arguments": arguments},
    }


def _logprob(entry: Json) -> Json:
    token, logprob = str(entry["token"]), float(entry["logprob"])
    return {"token": token, "logprob": logprob, "bytes": list(entry.get("bytes", token.encode()))}
