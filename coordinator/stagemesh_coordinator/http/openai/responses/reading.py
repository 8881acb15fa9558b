"""Reads a response's input as messages, and its settings as those of a chat."""

from __future__ import annotations

from typing import Any

from stagemesh_coordinator.http.messages import MAX_PARTS, check_count, read_content
from stagemesh_coordinator.http.openai.responses.store import Json, Store
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.message import Message

_ITEMS = ("message", "function_call", "function_call_output", "reasoning")
# What the chat's words are called here.
NAMES = {
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "include",
}


def may_have_references(fields: BodyFields) -> bool:
    given = fields.rest.get("input")
    return isinstance(given, list) and any(
        isinstance(each, dict) and "id" in each for each in given[:MAX_PARTS]
    )


def read_items(fields: BodyFields, store: Store) -> list[Any]:
    """The input, with the stored item in the place of each reference."""
    given = fields.take("input", (str, list), [])
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    check_count(given, "input")
    references = {}
    for at, each in enumerate(given):
        item = BodyFields(each, f"input[{at}]")
        if item.rest.get("type") == "item_reference" or item.rest.keys() == {"id"}:
            references[at] = item.take("id", str)
    if len(set(references.values())) < len(references):
        raise ApiError("'input' refers to the same item twice", "input")
    found = store.outputs({id: f"input[{at}].id" for at, id in references.items()})
    return [found[references[at]] if at in references else each for at, each in enumerate(given)]


def as_messages(instructions: str | None, earlier: list[Any], items: list[Any]) -> list[Message]:
    check_count(earlier + items, "input")
    messages = [Message("system", [instructions], {})] if instructions else []
    calls: set[str] = set()
    for each in earlier:
        _add(messages, BodyFields(each, "previous_response_id"), calls)
    for at, each in enumerate(items):
        _add(messages, BodyFields(each, f"input[{at}]"), calls)
    if not messages:
        raise ApiError("'input' is required", "input", code="missing_required_parameter")
    return messages


def _add(messages: list[Message], item: BodyFields, calls: set[str]) -> None:
    def answer(is_open: bool) -> Message:
        """An answer's reasoning, text and calls are items of their own, and one message."""
        if not (messages and messages[-1].role == "assistant" and is_open):
            messages.append(Message("assistant", [], {}))
        return messages[-1]

    kind = item.choice("type", _ITEMS, "message")
    if kind == "function_call":
        calls.add(id := item.take("call_id", str))
        function = {"name": item.take("name", str), "arguments": item.take("arguments", str, "{}")}
        call = {"id": id, "type": "function", "function": function}
        answer(True).extra.setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        if (id := item.take("call_id", str)) not in calls:
            path = item.path("call_id")
            raise ApiError(f"'{path}' names no earlier function_call: {id!r:.80}", path)
        messages.append(Message("tool", read_content(item, "output", "tool"), {"tool_call_id": id}))
    elif kind == "reasoning":
        if text := "".join(part.take("text", str) for part in item.children("content", [])):
            answer(False).extra["reasoning_content"] = text
    elif (role := item.choice("role", ("system", "developer", "user", "assistant"))) == "assistant":
        answer(bool(messages and messages[-1].extra)).parts += read_content(item, "content", role)
    else:
        parts = read_content(item, "content", role)
        messages.append(Message("user" if role == "user" else "system", parts, {}))


def take_settings(fields: BodyFields) -> Json:
    """Leaves a chat's fields in place of these, and returns what a response repeats of them."""
    rest = fields.rest
    if fields.take("background", bool, False):
        raise unsupported("background", "a response runs while its call is open; use stream")
    fields.choice("truncation", ("disabled",), "disabled")
    for name in ("conversation", "prompt", "context_management", "image"):
        if rest.pop(name, None):
            raise unsupported(name, "send the items as input, or use previous_response_id")
    if fields.take("n", int, 1) != 1:
        raise unsupported("n", "a response has one answer")
    tools = [read_function(each) for each in fields.children("tools", [])]
    choice = fields.take("tool_choice", (str, dict), None)
    format = fields.child("text", {}).child("format", {"type": "text"})
    settings = {
        "metadata": fields.take("metadata", dict, {}),
        "store": fields.take("store", bool, True),
        "tools": [{"type": "function", "parameters": None, "strict": None} | t for t in tools],
        "tool_choice": choice or "auto",
        "text": {"format": dict(format.rest)},
        "reasoning": {"effort": fields.child("reasoning", {}).take("effort", str, None)},
        "parallel_tool_calls": fields.take("parallel_tool_calls", bool, None),
        "max_output_tokens": fields.take("max_output_tokens", int, None),
        "temperature": fields.take("temperature", float, None),
        "top_p": fields.take("top_p", float, None),
        "top_logprobs": fields.take("top_logprobs", int, None),
    }
    wants_logprobs = "message.output_text.logprobs" in fields.take("include", list, [])
    as_chat = {
        "tools": [{"type": "function", "function": each} for each in tools] or None,
        "tool_choice": read_tool_choice(choice),
        "response_format": _response_format(format),
        "reasoning_effort": settings["reasoning"]["effort"],
        "max_tokens": settings["max_output_tokens"],
        "logprobs": True if wants_logprobs or settings["top_logprobs"] else None,
    }
    for name in ("parallel_tool_calls", "temperature", "top_p", "top_logprobs"):
        as_chat[name] = settings[name]
    rest |= {name: value for name, value in as_chat.items() if value is not None}
    return settings | {"parallel_tool_calls": settings["parallel_tool_calls"] is not False}


def read_function(tool: BodyFields) -> Json:
    tool.choice("type", ("function",))
    if "name" not in tool.rest and "function" in tool.rest:  # as in a chat
        tool = tool.child("function")
    kinds = {"description": str, "parameters": dict, "strict": bool}
    name = {"name": tool.take("name", str)}
    return name | {key: tool.take(key, kinds[key]) for key in list(tool.rest) if key in kinds}


def read_tool_choice(given: Any) -> Any:
    def named(tool: BodyFields) -> Json:
        return {"type": "function", "function": {"name": read_function(tool)["name"]}}

    if not isinstance(given, dict):
        return given
    choice = BodyFields(given, "tool_choice")
    if given.get("type") != "allowed_tools":
        return named(choice)
    tools = list(map(named, choice.children("tools")))
    allowed = {"mode": choice.take("mode", str, "auto"), "tools": tools}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _response_format(format: BodyFields) -> Json | None:
    kind = format.choice("type", ("text", "json_object", "json_schema"))
    if kind == "json_schema":
        return {"type": kind, kind: format.rest}
    return None if kind == "text" else {"type": kind}
