"""Tools as callers describe and choose them, and earlier calls as templates want them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from stagemesh import invalid, unknown_name
from stagemesh.chunk import Message
from stagemesh_services.kit.schema import Schema

_MAX_TOOLS = 512
_CHOICES = (
    '"none", "auto", "required", {"type": "function", "function": {"name": ...}} or '
    '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}'
)


@dataclass(frozen=True)
class Tool:
    name: str
    # As the client wrote it, which is how the model reads it.
    described: dict[str, Any]
    schema: Schema
    is_strict: bool
    # Whether a grammar holds its arguments to the schema.
    is_enforced: bool = False


@dataclass(frozen=True)
class ToolChoice:
    allowed: list[Tool]
    is_required: bool = False
    is_single: bool = False


def read_tools(given: list[Any]) -> list[Tool]:
    if len(given) > _MAX_TOOLS:
        raise invalid(f"a request takes at most {_MAX_TOOLS} tools, got {len(given)}", "tools")
    tools: dict[str, Tool] = {}
    for each in given:
        if not (name := _name_of(each)):
            shape = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise invalid(f"a tool is {shape}, got {each!r:.80}", "tools")
        if name != name.strip() or not name.isprintable() or {"<", ">"} & set(name):
            raise invalid(f"a model cannot write the tool's name {name!r:.80}", "tools")
        if name in tools:
            raise invalid(f"two tools are named '{name:.80}'", "tools")
        schema = each["function"].get("parameters") or {}
        if not _is_of_an_object(schema):
            cause = f"the parameters of tool '{name:.80}' must be the JSON Schema of an object"
            raise invalid(cause, "tools")
        described = each if "type" in each else {"type": "function"} | each
        tools[name] = Tool(name, described, schema, each["function"].get("strict") is True)
    return list(tools.values())


def read_choice(given: Any, tools: list[Tool]) -> ToolChoice:
    if given in (None, "auto"):
        return ToolChoice(tools)
    if given == "none":
        return ToolChoice([])
    if given == "required":
        choice = ToolChoice(tools, is_required=True)
    elif _name_of(given):
        choice = ToolChoice(_named([given], tools), is_required=True, is_single=True)
    elif isinstance(given, dict) and given.get("type") == "allowed_tools":
        match given.get("allowed_tools"):
            case {"mode": "auto" | "required" as mode, "tools": list(named)}:
                choice = ToolChoice(_named(named, tools), is_required=mode == "required")
            case _:
                raise _bad_choice(given)
    else:
        raise _bad_choice(given)
    if choice.is_required and not choice.allowed:
        raise invalid("tool_choice requires a call, but there are no tools to call", "tool_choice")
    return choice


def with_template_calls(message: Message) -> Message:
    """Takes calls as we send them or as OpenAI does. Templates want arguments as a map."""
    calls = message.get("tool_calls")
    if calls is None or calls == []:  # Some templates look only for the key.
        return {name: value for name, value in message.items() if name != "tool_calls"}
    if not isinstance(calls, list):
        raise invalid(f"a message's tool_calls must be a list, got {calls!r:.80}", "messages")
    return message | {"tool_calls": list(map(_template_call, calls))}


def _template_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise invalid(f"a tool call needs a name, got {call!r:.80}", "messages")
    given = function.get("arguments") or {}
    try:
        arguments = json.loads(given.strip() or "{}") if isinstance(given, str) else given
        # Half of a surrogate pair becomes U+FFFD. Go writes a map that was never made as null.
        text = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
        arguments = json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        cause = f"the arguments of a call to '{name:.80}' must be an object, got {given!r:.80}"
        raise invalid(cause, "messages")
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id", ""), "type": "function", "function": function}


def _name_of(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}} if tool.get("type", "function") == "function":
            return name
    return ""


def _is_of_an_object(schema: Any) -> bool:
    if not isinstance(schema, dict) or not isinstance(schema.get("properties", {}), dict):
        return False
    if schema.get("type") in ("string", "number", "integer", "boolean", "array", "null"):
        return False
    try:
        json.dumps(schema)
    except TypeError:
        return False
    return True


def _named(named: list[Any], tools: list[Tool]) -> list[Tool]:
    known, names = {tool.name for tool in tools}, set()
    for each in named:
        if not (name := _name_of(each)):
            raise _bad_choice(each)
        if name not in known:
            raise invalid(unknown_name("tool", name, sorted(known)), "tool_choice")
        names.add(name)
    return [tool for tool in tools if tool.name in names]


def _bad_choice(given: Any) -> Exception:
    return invalid(f"tool_choice must be {_CHOICES}; got {given!r:.80}", "tool_choice")
