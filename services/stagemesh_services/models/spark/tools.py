"""Tools as callers describe them, and calls as Spark writes them."""

from __future__ import annotations

import json
import math
import re
import uuid
from typing import Any

from stagemesh import invalid

Call = dict[str, Any]
# Of a chunk's 24, some go to the list of calls, the call and its arguments.
_MAX_LEVELS = 20
_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.DOTALL)
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


def schemas_of(tools: list[Any]) -> dict[str, dict[str, Any]]:
    """The schema of each argument of each tool."""
    schemas = {}
    for tool in tools:
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise invalid(
                'a tool is {"type": "function", "function": {"name": ..., "parameters": ...}}, '
                f"got {tool!r:.80}"
            )
        name, parameters = function["name"], function.get("parameters") or {}
        if not isinstance(parameters, dict) or not isinstance(
            parameters.get("properties", {}), dict
        ):
            raise invalid(f"the parameters of tool '{name}' must be the JSON Schema of an object")
        if name in schemas:
            raise invalid(f"two tools are named '{name}'")
        schemas[name] = parameters.get("properties", {})
    return schemas


def for_prompt(tools: list[Any]) -> list[Any] | None:
    """Maps arrive with their keys sorted. The model should read a tool's name first."""
    schemas_of(tools)  # for its errors
    functions = [{"name": tool["function"]["name"]} | tool["function"] for tool in tools]
    return [{"type": "function", "function": function} for function in functions] or None


def parse_call(body: str, schemas: dict[str, dict[str, Any]]) -> Call | None:
    """From what stands between the call's tags. None if that is no call to one of the tools."""
    at = body.find("<arg_key>") if "<arg_key>" in body else len(body)
    name, arguments = body[:at].strip(), {}
    if name not in schemas:
        return None
    while at < len(body):
        if not (match := _ARGUMENT.match(body, at)):
            return None
        key, at = match[1].strip(), match.end()
        arguments[key] = _value(match[2], _types(schemas[name].get(key)))
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "name": name, "arguments": arguments}


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type")
    types = {each for each in _listed(named) if isinstance(each, str)}
    if any(isinstance(each, str) for each in _listed(schema.get("enum"))):
        types.add("string")
    return types.union(*map(_types, _listed(schema.get("anyOf")) + _listed(schema.get("oneOf"))))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _value(text: str, types: set[str]) -> Any:
    """Strings are written bare and the rest as JSON, so only the schema tells "7" from 7."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if "string" in types and not types & _JSON_TYPES.get(type(value), set()):
        return text
    return value if _fits_a_chunk(value, _MAX_LEVELS) else text


def _fits_a_chunk(value: Any, levels: int) -> bool:
    if isinstance(value, list | dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return levels > 0 and all(_fits_a_chunk(item, levels - 1) for item in items)
    if isinstance(value, str):
        return not re.search("[\ud800-\udfff]", value)
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or -(2**63) <= value < 2**63


def for_template(calls: Any) -> list[Call]:
    """Takes calls as we send them or as OpenAI does. The template wants arguments as a map."""
    if not isinstance(calls, list):
        raise invalid(f"a message's tool_calls must be a list, got {calls!r:.80}")
    return [_for_template(call) for call in calls]


def _for_template(call: Any) -> Call:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise invalid(f"a tool call needs a name, got {call!r:.80}")
    arguments = given = function.get("arguments") or {}
    if isinstance(given, str):
        try:
            arguments = json.loads(given)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        raise invalid(f"the arguments of a call to '{name}' must be an object, got {given!r:.80}")
    function = {"name": name, "arguments": arguments}
    return {"id": call.get("id", ""), "type": "function", "function": function}
