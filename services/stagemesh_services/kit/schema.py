"""Clients' JSON Schemas: what they say of a value, and the form in which a grammar takes them."""

from __future__ import annotations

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
# They say what a string is for, and allow any.
_FREE_FORMATS = ("password", "binary", "path", "file-path", "directory-path", "textarea")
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
        if node.get("format") in _FREE_FORMATS:
            del node["format"]
        if node.get("propertyNames") == {"type": "string"}:
            del node["propertyNames"]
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
