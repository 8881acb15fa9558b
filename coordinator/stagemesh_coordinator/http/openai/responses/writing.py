"""Builds a response from the pieces of an answer, with the events that tell of each step."""

from __future__ import annotations

import copy
import itertools
from typing import Any

from stagemesh_coordinator.http.openai.responses.store import Json, item_id
from stagemesh_coordinator.http.templates import HOLE
from stagemesh_coordinator.tasks.choices import Piece
from stagemesh_coordinator.tasks.errors import ApiError


class Writer:
    def __init__(self, head: Json) -> None:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        self.response: Json = head | unset | {"status": "in_progress", "output": []}
        self._events: list[Json] = []
        self._numbers = itertools.count()
        # The message or reasoning that is being written.
        self._open: Json | None = None
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        # The event of `add_text`, with holes for its number and its text, while that may be called.
        self.text_event: Json | None = None
        for kind in ("created", "in_progress"):
            self._tell(kind, response=self.response | {"output": []})

    def events(self) -> list[Json]:
        """Those since the last call."""
        events, self._events = self._events, []
        return events

    def add(self, piece: Piece) -> None:
        if piece.reasoning:
            self._write("reasoning", piece.reasoning)
        if piece.text:
            self._write("message", piece.text, piece.logprobs)
        elif not (piece.reasoning or piece.calls):
            self._logprobs += piece.logprobs  # of half a character, say
            self.text_event = None if self._logprobs else self.text_event
        for call in piece.calls:
            self._close()
            arguments, name = call["function"]["arguments"], call["function"]["name"]
            item = self._begin("fc", "function_call", call_id=call["id"], name=name, arguments="")
            self._tell("function_call_arguments.delta", **self._place(), delta=arguments)
            item["arguments"] = arguments
            done = {"name": name, "arguments": arguments}
            self._tell("function_call_arguments.done", **self._place(), **done)
            self._end("completed")

    def add_text(self, text: str) -> int:
        """Goes on with the open message. It gives the number of the event, and makes none."""
        self._texts.append(text)
        return next(self._numbers)

    def finish(self, is_cut: bool, usage: Json, cached_tokens: int, reasoning_tokens: int) -> None:
        if not self.response["output"]:
            self._write("message", "")
        self.response["status"] = status = "incomplete" if is_cut else "completed"
        self._close(status)
        if is_cut:
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        self.response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }
        self._tell(status, response=self.response)

    def failure(self, error: ApiError) -> list[Json]:
        """The first event has the error both flat and nested, since clients differ."""
        body = error.body()
        number = {"type": "error", "sequence_number": next(self._numbers)}
        self._events.append(body["error"] | body | number)
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        self.response |= {"status": "failed", "error": {"code": code, "message": error.message}}
        self._tell("failed", response=self.response)
        return self.events()

    def _write(self, kind: str, text: str, logprobs: list[Json] | None = None) -> None:
        if self._open is None or self._open["type"] != kind:
            self._close()
            if kind == "message":
                self._open = self._begin("msg", kind, role="assistant", content=[])
                part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            else:
                self._open = self._begin("rs", kind, summary=[], content=[])
                part = {"type": "reasoning_text", "text": ""}
            self._open["content"].append(part)
            self._tell("content_part.added", **self._place(0), part=copy.deepcopy(part))
        part, more = self._open["content"][0], {}
        if kind == "message":
            more["logprobs"] = self._logprobs + (logprobs or [])
            part["logprobs"] += more["logprobs"]
        self._logprobs = []
        self._texts.append(text)
        self._tell(f"{part['type']}.delta", **self._place(0), delta=text, **more)
        if kind == "message" and self.text_event is None:
            holes = {"sequence_number": HOLE, "delta": HOLE, "logprobs": []}
            self.text_event = self._events[-1] | holes

    def _close(self, status: str = "completed") -> None:
        self.text_event = None
        if self._open is not None:
            part = self._open["content"][0]
            part["text"], self._texts, self._open = "".join(self._texts), [], None
            done = {name: part[name] for name in ("text", "logprobs") if name in part}
            self._tell(f"{part['type']}.done", **self._place(0), **done)
            self._tell("content_part.done", **self._place(0), part=part)
            self._end(status)

    def _begin(self, prefix: str, kind: str, **values: Any) -> Json:
        output = self.response["output"]
        id = item_id(prefix, self.response["id"], len(output))
        item = {"id": id, "type": kind, "status": "in_progress", **values}
        self._tell("output_item.added", output_index=len(output), item=copy.deepcopy(item))
        output.append(item)
        return item

    def _end(self, status: str) -> None:
        output = self.response["output"]
        output[-1]["status"] = status
        self._tell("output_item.done", output_index=len(output) - 1, item=output[-1])

    def _place(self, part: int | None = None) -> Json:
        output = self.response["output"]
        place = {"item_id": output[-1]["id"], "output_index": len(output) - 1}
        return place if part is None else place | {"content_index": part}

    def _tell(self, kind: str, **values: Any) -> None:
        number = next(self._numbers)
        self._events.append({"type": f"response.{kind}", "sequence_number": number, **values})
