"""Finished responses, kept for a while so that later ones can carry on from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stagemesh.limits import MIB
from stagemesh_coordinator.http.messages import MAX_PARTS
from stagemesh_coordinator.tasks.bulk import gently, size_of
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.json_limits import Count
from stagemesh_coordinator.tasks.json_text import parse_json, write_json
from stagemesh_coordinator.tasks.memory import Texts

Json = dict[str, Any]

_MAX_CONVERSATION_MIB = 64
# Only a conversation of very many small values gets there first.
_MAX_PARSED_MIB = 4 * _MAX_CONVERSATION_MIB


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, so that a reference to it needs no index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Store:
    """Each entry is two lines: a response, and the input that it added to the one before it.

    A few bytes can ask for many entries, so `outputs` and `history` are for a thread.
    """

    def __init__(self, memory: Texts, count: Callable[[int], object] = lambda _: None) -> None:
        """`count` is told of the memory that each entry takes once it has been read."""
        self._memory, self._count = memory, count
        self._room = _MAX_PARSED_MIB * MIB

    async def put(self, response: Json, items: list[Any]) -> None:
        both = (response, items)
        entry = await gently(lambda: "\n".join(map(write_json, both)), both)
        self._memory.put(response["id"], entry)

    def response(self, id: str) -> str:
        entry = self._entry(id, "response_id")
        return entry[: entry.index("\n")]

    def delete(self, id: str) -> None:
        self._entry(id, "response_id")
        self._memory.forget(id)

    def outputs(self, references: dict[str, str]) -> dict[str, Json]:
        """The output items that have these ids, each of which maps to the field that names it."""
        found: dict[str, Json] = {}
        room = _MAX_CONVERSATION_MIB * MIB
        for id, param in references.items():
            if id not in found:
                owner = "resp_" + id.partition("_")[2].partition("_")[0]
                entry = self._memory.get(owner) or '{"output": []}\n'
                if (room := room - len(entry)) < 0:
                    raise _too_long(param)
                response = self._parsed(entry[: entry.index("\n")], param)
                found |= {item["id"]: item for item in response["output"]}
            if id not in found:
                raise ApiError(f"the item {id!r:.80} is unknown or has expired", param, 404)
        return found

    def history(self, id: str | None) -> list[Any]:
        """All the items up to the end of that response."""
        items: list[Any] = []
        param, room = "previous_response_id", _MAX_CONVERSATION_MIB * MIB
        while id is not None:
            entry = self._entry(id, param)
            if (room := room - len(entry)) < 0 or len(items) > MAX_PARTS:
                raise _too_long(param)
            response, given = (self._parsed(line, param) for line in entry.split("\n"))
            items[:0] = [*given, *response["output"]]
            id = response[param]
        return items

    def _parsed(self, text: str, param: str) -> Any:
        value = parse_json(text, Count(values=text.count(",")))
        self._room -= (size := size_of(value))
        self._count(size + len(text))  # The second stands for the media that it decodes to.
        if self._room < 0:
            raise _too_long(param)
        return value

    def _entry(self, id: str, param: str) -> str:
        if (entry := self._memory.get(id)) is None:
            message = f"the response {id!r:.80} is unknown or has expired, or was not stored"
            code = "previous_response_not_found" if param == "previous_response_id" else None
            raise ApiError(message, param, 404, code)
        return entry


def _too_long(param: str) -> ApiError:
    most = f"{MAX_PARTS} items or {_MAX_CONVERSATION_MIB} MiB"
    return ApiError(f"'{param}' leads to a conversation of over {most}", param)
