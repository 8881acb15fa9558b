"""The ways in which models write tool calls: how to read each, and how to hold a model to it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import stagemesh_services.kit.schema as schemas
from stagemesh import invalid
from stagemesh_services.kit.arguments import arguments_schema, is_bare, json_calls, tagged_value
from stagemesh_services.kit.lark import Lark, either, literal
from stagemesh_services.kit.tools import Tool

Written = tuple[str, dict[str, Any]]
Tools = Mapping[str, Tool]

_OBJECT_LIMITS = {"anyOf", "oneOf", "allOf", "not", "if", "minProperties", "maxProperties"}
_OBJECT_LIMITS |= {"dependentRequired", "dependentSchemas", "dependencies", "propertyNames"}


class CallFormat(Protocol):
    """A call stands between `opening` and `closing`. With no `closing`, it ends with the answer."""

    opening: str
    closing: str
    # What stands between two calls, and all the tags that a tokenizer may have a token for.
    between: str
    tags: tuple[str, ...]

    @property
    def quoted(self) -> str:
        """A pattern for the values inside which `closing` is only text."""

    def read(self, body: str, tools: Tools) -> list[Written]:
        """From what follows the opening. Raises ValueError unless all of it is calls."""

    def grammar(self, lark: Lark, tool: Tool) -> str:
        """For all that follows the opening."""


class Hermes:
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`, which Qwen writes too."""

    opening, closing, between = "<tool_call>", "</tool_call>", "\n"
    tags: tuple[str, ...] = (opening, closing)
    quoted = r'"(?:[^"\\]|\\.)*+"?'

    def read(self, body: str, tools: Tools) -> list[Written]:
        return json_calls(body)

    def grammar(self, lark: Lark, tool: Tool) -> str:
        head = literal(f'\n{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": ')
        return f"{head} {lark.json(arguments_schema(tool))} " + lark.markup("}\n</tool_call>")


class Llama:
    """`{"name": "f", "parameters": {...}}`, as the whole answer or after `<|python_tag|>`."""

    opening, closing, between = "<|python_tag|>", "", "; "
    tags: tuple[str, ...] = (opening,)
    quoted = ""

    def read(self, body: str, tools: Tools) -> list[Written]:
        return json_calls(body)

    def grammar(self, lark: Lark, tool: Tool) -> str:
        # As JSON from its first brace, which may as well begin an answer with a schema.
        arguments = schemas.moved(arguments_schema(tool), "#/properties/parameters")
        fields = {"name": {"const": tool.name}, "parameters": arguments}
        closed = {"type": "object", "required": list(fields), "additionalProperties": False}
        return lark.json(closed | {"properties": fields})


def begins_bare_call(text: str) -> bool | None:
    """Whether an answer that starts so is a call with no opening. None if it is too soon to say."""
    text = re.sub(r'^(\{"name":")[^"]{0,256}', r"\1", "".join(text.split()))
    heads = ('{"name":"","parameters"', '{"name":"","arguments"', '{"type":"function"')
    if text.startswith(heads):
        return True
    return None if any(head.startswith(text) for head in heads) else False


@dataclass
class Tagged:
    """Each argument between tags of its own: a string as it is, and any other value as JSON."""

    # What stands before and after the tool's name, a key, a value, and all the arguments.
    name: tuple[str, str]
    key: tuple[str, str]
    value: tuple[str, str]
    end: str
    between: str
    tags: tuple[str, ...]
    opening: str = "<tool_call>"
    closing: str = "</tool_call>"

    @property
    def quoted(self) -> str:
        start, end = (self.value[0] or self.key[0]), self.value[1].strip()
        return rf"{re.escape(start)}.*?(?:{re.escape(end)}|\Z)"

    def read(self, body: str, tools: Tools) -> list[Written]:
        head = re.match(_around(self.name, "[^<>]*"), body)
        if not head or (name := head[1].strip()) not in tools:
            raise ValueError
        tool, at, arguments = tools[name], head.end(), {}
        properties = schemas.properties_of(tool.schema)
        argument = re.compile(_around(self.key, "[^<>]*") + _around(self.value, ".*?"), re.DOTALL)
        while found := argument.match(body, at):
            key, text, at = found[1].strip(), found[2], found.end()
            if self.value[1].startswith("\n"):
                text = text.removeprefix("\n").removesuffix("\n")
            arguments[key] = tagged_value(text, properties.get(key), tool)
        if body[at:].strip() != self.end.strip():
            raise ValueError
        return [(name, arguments)]

    def grammar(self, lark: Lark, tool: Tool) -> str:
        if tool.is_enforced:
            arguments = self._listed_arguments(lark, tool)
        else:
            key = f"{lark.markup(self.key[0])} /[^<>]+/ {lark.markup(self.key[1] + self.value[0])}"
            arguments = f"({key} {self._any_value(lark)})*"
        name = f"{lark.markup(self.name[0])} {literal(tool.name)} {lark.markup(self.name[1])}"
        return f"{name} {arguments} {lark.markup(self.end + self.closing)}"

    def _listed_arguments(self, lark: Lark, tool: Tool) -> str:
        root = arguments_schema(tool)
        lark.json(root)  # unused, but compiled, so that a faulty schema is refused
        parts, properties = list(schemas.branches(root, root)), schemas.properties_of(root)
        required = [key for part in parts for key in part.get("required") or ()]
        limits = [key for part in parts for key in part if key in _OBJECT_LIMITS]
        if limits or any(not isinstance(key, str) or {"<", ">"} & set(key) for key in properties):
            cause = f"'{limits[0]}' at its top" if limits else "an angle bracket in a key"
            raise invalid(f"the schema of tool '{tool.name}' cannot be enforced: {cause}", "tools")
        written = []
        for key, schema in (dict.fromkeys(map(str, required), True) | properties).items():
            head = f"{lark.markup(self.key[0])} {literal(key)}"
            value = self._value_grammar(lark, schema, root)
            text = f"({head} {lark.markup(self.key[1] + self.value[0])} {value})"
            written.append((key, text if key in required else text + "?"))
        order = {key: at for at, key in enumerate(properties)}
        written.sort(key=lambda each: order.get(each[0], len(order)))
        return " ".join(text for _, text in written)

    def _value_grammar(self, lark: Lark, schema: Any, root: schemas.Schema) -> str:
        end = lark.markup(self.value[1])
        if not is_bare(schema, root):
            return f"{lark.json(schemas.alone(schema, root))} {end}"
        parts = list(schemas.branches(schema, root))
        if not (values := [value for part in parts for value in schemas.values_of(part)]):
            return self._any_value(lark)
        values += [None] * any(part.get("type") == "null" for part in parts)
        return f"{either(literal('null' if each is None else each) for each in values)} {end}"

    def _any_value(self, lark: Lark) -> str:
        tag = self.value[1].strip()
        return f"{lark.until(tag)} {lark.markup(self.value[1].partition(tag)[2])}"


# Spark's, which GLM writes too, and Qwen3-Coder's.
SPARK = Tagged(
    name=("", ""),
    key=("<arg_key>", "</arg_key>"),
    value=("<arg_value>", "</arg_value>"),
    end="",
    between="",
    tags=(*Hermes.tags, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
QWEN_XML = Tagged(
    name=("\n<function=", ">\n"),
    key=("<parameter=", ">\n"),
    value=("", "\n</parameter>\n"),
    end="</function>\n",
    between="\n",
    tags=(*Hermes.tags, "</parameter>", "</function>"),
)
FORMATS: dict[str, CallFormat] = {
    "hermes": Hermes(),
    "llama": Llama(),
    "spark": SPARK,
    "qwen_xml": QWEN_XML,
}


def format_in(text: str) -> CallFormat | None:
    """The format that a template's source, or a call as it renders one, shows."""
    if "<tool_call>" in text:
        name = "spark" if "<arg_key>" in text else "qwen_xml" if "<parameter=" in text else "hermes"
        return FORMATS[name]
    is_llama = re.search(r'\{"name": [^{}]{1,40}, "parameters":|<\|python_tag\|>', text)
    return FORMATS["llama"] if is_llama and "<function=" not in text else None


def _around(tags: tuple[str, str], inside: str) -> str:
    before, after = (re.escape(tag.strip()) for tag in tags)
    return (rf"\s*{before}" if before else "") + f"({inside}){after}"
