"""A call's arguments: the schema that they are held to, and their values from a model's text."""

from __future__ import annotations

import json
import math
import re
import sys
from collections import OrderedDict
from typing import Any

import stagemesh_services.kit.schema as schemas
from stagemesh_services.kit.tools import Tool

# Of a chunk's 24, some go to a choice, its list of calls, the call and its arguments.
_MAX_LEVELS = 20
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "allOf"}


def arguments_schema(tool: Tool) -> schemas.Schema:
    if not tool.is_enforced:
        return {"type": "object"}
    schema = schemas.for_grammar(tool.schema, for_chunk=True) | {"type": "object"}
    takes_none = schema.keys() <= {"type", "properties", "required", "title", "description"}
    if takes_none and not (schema.get("properties") or schema.get("required")):
        schema["additionalProperties"] = False
    return schema


def json_calls(body: str) -> list[tuple[str, dict[str, Any]]]:
    calls = []
    while body := body.lstrip("; \t\r\n"):
        call, end = _JSON.raw_decode(body)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise ValueError
        # Any other key may be an argument in the wrong place.
        if call.keys() - {"type", "id", "name", "arguments", "parameters"}:
            raise ValueError
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict) or not _fits_a_chunk(arguments, _MAX_LEVELS + 1):
            raise ValueError
        calls.append((call["name"], arguments))
        body = body[end:]
    return calls


def is_bare(schema: Any, root: schemas.Schema) -> bool:
    """Whether a grammar has the value written as it is. A string with limits is quoted."""
    parts = [schemas.for_grammar(part) for part in schemas.branches(schema, root)]
    listed = [bool(schemas.values_of(part)) for part in parts if "string" in _own_types(part)]
    is_limited = any(part.keys() & _STRING_LIMITS for part in parts) or len(set(listed)) > 1
    return schemas.types_of(schema, root) - {"null"} == {"string"} and not is_limited


def _own_types(part: schemas.Schema) -> set[str]:
    return schemas.types_of({key: part[key] for key in part.keys() & {"type", "enum", "const"}}, {})


def tagged_value(text: str, schema: Any, tool: Tool) -> Any:
    """Strings are written bare and the rest as JSON, so only the schema tells "7" from 7."""
    types = schemas.types_of(schema, tool.schema)
    if "boolean" in types and "string" not in types and text in ("True", "False"):
        return text == "True"
    is_json = tool.is_enforced and not is_bare(schema, tool.schema)
    try:
        value = (_JSON if is_json else _EXACT_JSON).decode(text)
    except (ValueError, RecursionError):
        return text
    kinds = schemas.JSON_TYPES[dict if isinstance(value, dict) else type(value)] - {"string"}
    if "string" in types and not is_json and not types & kinds:
        return text
    if is_json and not _fits_a_chunk(value, _MAX_LEVELS):
        raise ValueError
    return value if _fits_a_chunk(value, _MAX_LEVELS) else text


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 21 and -(2**63) <= int(digits) < 2**63 else _float(digits)


def _float(digits: str) -> float:
    """The nearest that a chunk carries, since a grammar allows numbers of any size."""
    return max(-sys.float_info.max, min(float(digits), sys.float_info.max))


# Models write line breaks inside strings.
_JSON = json.JSONDecoder(
    object_pairs_hook=OrderedDict, parse_int=_integer, parse_float=_float, strict=False
)
_EXACT_JSON = json.JSONDecoder(object_pairs_hook=OrderedDict)


def _fits_a_chunk(value: Any, levels: int) -> bool:
    if isinstance(value, list | dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return levels > 0 and all(_fits_a_chunk(item, levels - 1) for item in items)
    if isinstance(value, str):
        return not re.search("[\ud800-\udfff]", value)
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or -(2**63) <= value < 2**63
