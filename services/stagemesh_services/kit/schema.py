"""Clients' JSON Schemas: what they say of a value, and the form in which a grammar takes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
# Keywords whose value is a map of schemas, and those whose value is one schema or a list of them.
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_BRANCHES = ("anyOf", "oneOf", "allOf")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", *_BRANCHES)
# A grammar knows these. Any other format only says what a string is for.
_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6"}
_FORMATS |= {"uuid", "uri"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# zod's e-mail address, and the same without the look-ahead that a grammar lacks.
_DOMAIN = r"[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)" + _DOMAIN
_EMAIL = r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*" + _DOMAIN
# A chunk carries integers of 64 bits.
_LARGEST = 9 * 10**18


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema, and all that it refers to or is a choice of."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(each := waiting.pop(0), dict) or id(each) in seen:
            continue
        seen.add(id(each))
        yield each
        waiting.append(_referred(each.get("$ref"), root))
        waiting += [branch for key in _BRANCHES for branch in _listed(each.get(key))]


def types_of(schema: Any, root: Schema) -> set[str]:
    """The types that it names, or that its listed values have."""
    types: set[str] = set()
    for each in branches(schema, root):
        types |= {name for name in _listed(each.get("type")) if isinstance(name, str)}
        for value in values_of(each):
            types |= JSON_TYPES.get(type(value), set())
    return types


def values_of(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def properties_of(root: Schema) -> dict[str, Any]:
    maps = (each.get("properties") for each in branches(root, root))
    return {name: each for named in maps if isinstance(named, dict) for name, each in named.items()}


def for_grammar(schema: Schema, for_chunk: bool = False) -> Schema:
    """One that allows no value which `schema` forbids. `for_chunk` bounds its integers.

    Objects get no keys beyond those listed, since a weak model would invent them without end.
    """
    is_combined = any(map(_combines, _all(schema)))

    def tidied(node: Schema) -> Schema:
        node.pop("$schema", None)
        if node == {"not": {}}:  # zod's "undefined", as one choice for an optional key
            return {"enum": []}
        _tidy_string(node)
        if isinstance(options := node.get("anyOf"), list) and "number" in types_of(node, {}):
            node["anyOf"] = [each for each in options if not _is_spelled_decimal(each)]
        if node.get("propertyNames") == {"type": "string"}:
            del node["propertyNames"]
        _list_named_keys(node, schema)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if not is_combined and _lists_its_keys(node):
            node.setdefault("additionalProperties", False)
        if for_chunk and node.get("type") == "integer" and "multipleOf" not in node:
            node = {"minimum": -_LARGEST, "maximum": _LARGEST} | node
        return node

    return _changed(schema, tidied)


def moved(schema: Any, to: str) -> Any:
    """The schema with its references as they must be once its root is at the pointer `to`."""

    def change(node: Schema) -> Schema:
        node.pop("$id", None)
        if isinstance(pointer := node.get("$ref"), str) and pointer[:2] in ("#", "#/"):
            node["$ref"] = to + pointer[1:]
        return node

    return _changed(schema, change)


def alone(part: Any, root: Schema) -> Any:
    """A part of `root` that can stand without it."""
    if not any("$ref" in node for node in _all(part)):
        return part
    return moved(part, "#/$defs/root") | {"$defs": {"root": moved(root, "#/$defs/root")}}


def _tidy_string(node: Schema) -> None:
    if node.get("pattern") == _ZOD_EMAIL:
        node["pattern"] = _EMAIL
    if isinstance(format := node.get("format"), str) and format not in _FORMATS:
        del node["format"]
        if version := re.fullmatch("uuid([1-8])", format):  # pydantic's
            node.setdefault("pattern", _UUID % version[1])


def _list_named_keys(node: Schema, root: Schema) -> None:
    """A map whose keys are an enum's becomes an object that lists them."""
    parts = list(branches(node.get("propertyNames"), root))
    plain = {"$ref", "enum", "type", "title", "description"}
    enums = [values_of(each) for each in parts if "enum" in each]
    if len(enums) != 1 or node.keys() & _MAPS[:2] or any(each.keys() - plain for each in parts):
        return
    keys = (key for key in enums[0] if isinstance(key, str))
    node["properties"] = dict.fromkeys(keys, node.get("additionalProperties", True))
    node["additionalProperties"] = False
    del node["propertyNames"]


def _is_spelled_decimal(node: Any) -> bool:
    """pydantic's Decimal is a number, or a string whose pattern looks ahead."""
    return isinstance(node, dict) and str(node.get("pattern")).startswith("^(?!^[-+.]*$)")


def _combines(node: Schema) -> bool:
    """Whether several schemas may each list some keys of one object."""
    sources = node.keys() & {"properties", "required", "$ref", *_BRANCHES}
    return len(_listed(node.get("allOf"))) > 1 or (
        len(sources) > 1 and sources != {"properties", "required"}
    )


def _lists_its_keys(node: Schema) -> bool:
    listed = node.get("properties")
    if not (listed and isinstance(listed, dict)):
        return False
    has_all = all(isinstance(key, str) and key in listed for key in _listed(node.get("required")))
    return has_all and not node.keys() & {"patternProperties", "minProperties"}


def _changed(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy, with `change` applied to each schema in it, and not to names or values."""
    if isinstance(schema, list):
        return [_changed(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _NESTED:
            node[key] = _changed(value, change)
        elif key in _MAPS and isinstance(value, dict):
            node[key] = {name: _changed(each, change) for name, each in value.items()}
    return change(node)


def _all(schema: Any) -> list[Schema]:
    found: list[Schema] = []

    def note(node: Schema) -> Schema:
        found.append(node)
        return node

    _changed(schema, note)
    return found


def _referred(pointer: Any, root: Schema) -> Any:
    if not (isinstance(pointer, str) and pointer[:2] in ("#", "#/")):
        return None
    node: Any = root
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(node, list):
            node = {str(at): each for at, each in enumerate(node)}
        if not isinstance(node, dict):
            return None
        node = node.get(step.replace("~1", "/").replace("~0", "~"))
    return node


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
