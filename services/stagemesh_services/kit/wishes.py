"""What a request asks of its answers beyond sampling: tools, a structure, reasoning, choices."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from stagemesh import MeshError, Param, invalid
from stagemesh_services.kit.answer_parser import END_THINK, THINK, Reasoning
from stagemesh_services.kit.dialect import Dialect
from stagemesh_services.kit.lark import ANY, Lark, either, literal, regex
from stagemesh_services.kit.schema import for_grammar
from stagemesh_services.kit.template import render
from stagemesh_services.kit.tools import Tool, read_choice, read_tools

PARAMS = {
    "tools": Param(list, [], "Functions that the model may call, as OpenAI describes them."),
    "tool_choice": Param(object, None, "none, auto, required, or OpenAI's map. Default: auto."),
    "parallel_tool_calls": Param(bool, True, "Allows several calls in one answer."),
    "response_format": Param(dict, None, "OpenAI's json_object or json_schema."),
    "regex": Param(str, None, "A regular expression that the whole answer matches."),
    "choice": Param(list, None, "Strings, of which the answer is one."),
    "n": Param(int, 1, "How many answers to write.", minimum=1, maximum=16),
    "enable_thinking": Param(bool, None, "Reasons before it answers. Default: the template's."),
    "chat_template_kwargs": Param(dict, None, "Variables for the chat template."),
    "use_template": Param(bool, True, "False continues the text as it is."),
}
_SHAPES = (
    '{"type": "text"}, {"type": "json_object"} or '
    '{"type": "json_schema", "json_schema": {"schema": {...}}}'
)
# A model that is made to call may never choose to stop.
_MOST_CALLS = 8
# They would change how the template is run, or what we give it.
_RESERVED = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *inspect.signature(render).parameters,
    *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
    "conversations",
} - {"documents"}


class Wishes:
    """A request's parameters, checked. `check(grammar, param)` blocks, and so does making this."""

    def __init__(
        self, params: Mapping[str, Any], dialect: Dialect, check: Callable[[str, str], None]
    ) -> None:
        # A family may declare only some of them.
        self._params = params = {name: each.default for name, each in PARAMS.items()} | dict(params)
        self._dialect = dialect
        self.count, self.uses_template = params["n"], params["use_template"]
        self.template_args = _template_args(params)
        self.thinks = self.template_args.get("enable_thinking")

        self.tools = read_tools(params["tools"])
        choice = read_choice(params["tool_choice"], self.tools)
        self.is_required = choice.is_required
        self.is_single = choice.is_single or not params["parallel_tool_calls"]
        # The parameter that gives the answer's text a structure.
        self.structure = _structure_param(params)
        if choice.allowed and not self.uses_template:
            raise invalid("tools need the chat template, but use_template is false", "tools")
        self.allowed = {
            tool.name: replace(tool, is_enforced=tool.is_strict or choice.is_required)
            for tool in choice.allowed
        }
        # Left to itself, a model that knows its format writes what it would anywhere else.
        self.holds_calls = bool(self.allowed) and (
            not dialect.knows_tools
            or bool(self.structure)
            or len(self.allowed) < len(self.tools)
            or any(tool.is_enforced for tool in self.allowed.values())
        )
        if self.structure:
            lark = Lark(dialect.tags)
            check(lark.grammar(_structure(lark, self.structure, params)), self.structure)
        if self.holds_calls:
            self._check_calls(check)

    def grammar(self, reasoning: Reasoning) -> str:
        """For one answer, or "" if it is free."""
        if not (self.structure or self.holds_calls):
            return ""
        lark = Lark(self._dialect.tags)
        answers = [self._calls(lark)] if self.allowed else []
        if self.structure and not self.is_required:
            answers.append(_structure(lark, self.structure, self._params))
        elif not self.is_required:
            answers.append(ANY if self._dialect.format.closing else r"/\s*([^\s{](?s:.*))?/")
        thought = f"{lark.until(END_THINK)} /\\n{{1,2}}/?" if reasoning != "none" else ""
        if reasoning == "possible":
            thought = f"({lark.markup(THINK)} {thought})?"
        return lark.grammar(f"{thought} {either(answers)}")

    def only_calls(self, check: Callable[[str, str], None]) -> Wishes:
        """Those for the rest of an answer, from the place where the model began a call. Blocks."""
        held = copy.copy(self)
        held.is_required = held.holds_calls = True
        held._check_calls(check)
        return held

    def _calls(self, lark: Lark) -> str:
        format = self._dialect.format
        call = either(format.grammar(lark, tool) for tool in self.allowed.values())
        opening = lark.markup(format.opening)
        if not format.closing:
            first, again = f"({opening})?", ""
        elif self.is_required or self.structure:
            first, again = opening, opening
        else:
            first, again = lark.until(format.opening), opening
        if self.is_single:
            return f"{first} {call}"
        most = f"{{0,{_MOST_CALLS - 1}}}" if self.may_loop else "*"
        return f"{first} {call} ({lark.markup(format.between)} {again} {call}){most}"

    @property
    def may_loop(self) -> bool:
        """Whether the model writes calls that it would not write by its own training."""
        return self.is_required or not self._dialect.knows_tools

    def _check_calls(self, check: Callable[[str, str], None]) -> None:
        loose = self.allowed
        # Such a model needs the help of every schema, and such a client wants it.
        if self.structure or self.may_loop:
            self.allowed = {name: replace(tool, is_enforced=True) for name, tool in loose.items()}
        try:
            return check(self.grammar("none"), "tools")
        except MeshError:
            for tool in list(self.allowed.values()):
                if fault := self._fault(tool, check):
                    if loose[tool.name].is_enforced:
                        raise fault from None
                    self.allowed[tool.name] = loose[tool.name]
        return check(self.grammar("none"), "tools")

    def _fault(self, tool: Tool, check: Callable[[str, str], None]) -> MeshError | None:
        lark = Lark(self._dialect.tags)
        try:
            check(lark.grammar(self._dialect.format.grammar(lark, tool)), "tools")
        except MeshError as error:
            return invalid(f"tool '{tool.name:.80}': {error.message}", "tools")
        return None


def _template_args(params: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(params["chat_template_kwargs"] or {})
    if taken := sorted(given.keys() & _RESERVED):
        raise invalid(f"chat_template_kwargs cannot set '{taken[0]}'", "chat_template_kwargs")
    if given.get("enable_thinking") is None:
        given.pop("enable_thinking", None)
    elif not isinstance(given["enable_thinking"], bool):
        raise invalid("enable_thinking must be true or false", "chat_template_kwargs")
    # The parameter may be a family's or a pipeline's default.
    thinks = params["enable_thinking"]
    return given if thinks is None else {"enable_thinking": thinks} | given


def _structure_param(params: Mapping[str, Any]) -> str:
    given = [name for name in ("response_format", "regex", "choice") if params[name] is not None]
    if "response_format" in given and params["response_format"].get("type") == "text":
        given.remove("response_format")
    if len(given) > 1:
        raise invalid(f"{given[0]} and {given[1]} cannot both shape the answer", given[1])
    return given[0] if given else ""


def _structure(lark: Lark, name: str, params: Mapping[str, Any]) -> str:
    given = params[name]
    if name == "regex":
        if (len(given) - len(given.rstrip("\\"))) % 2:
            raise invalid("the regex ends in a lone backslash", name)
        return regex(given)
    if name == "choice":
        if not given or not all(isinstance(each, str) for each in given):
            raise invalid(
                f"choice must be a list of strings, and not empty; got {given!r:.80}", name
            )
        return lark.lexeme(either(map(literal, given)))
    match given:
        case {"type": "json_object"} if given.get("schema") is None:
            return lark.json({"type": "object"})
        case (
            {"type": "json_schema", "json_schema": {"schema": dict(schema)}}
            | {"type": "json_object" | "json_schema", "schema": dict(schema)}  # llama.cpp's
        ):
            try:
                json.dumps(schema)
            except TypeError:
                raise invalid("the schema holds a value that JSON does not have", name) from None
            return lark.json(for_grammar(schema))
    raise invalid(f"'{name}' must be {_SHAPES}; got {given!r:.80}", name)
