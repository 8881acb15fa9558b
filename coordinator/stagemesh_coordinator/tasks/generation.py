"""The fields that steer a language model, from each server's words to those of the stages."""

from __future__ import annotations

from typing import Any

from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.options import Params, declarer, stage_params
from stagemesh_coordinator.tasks.roles import TaskRole

Json = dict[str, Any]

_OPENAI = {
    "frequency_penalty": 0,
    "function_call": "none",
    "functions": [],
    "logit_bias": {},
    "logprobs": False,
    "max_tokens": None,
    "moderation": None,
    "n": 1,
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "seed": None,
    "stop": [],
    "temperature": 1,
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1,
    "web_search_options": None,
}
# Those of vLLM, SGLang, llama.cpp and ours that a program would miss.
_OTHERS: Json = {
    "add_generation_prompt": True,
    "allowed_token_ids": None,
    "bad_words": [],
    "best_of": 1,
    "chat_template": None,
    "choice": [],
    "continue_final_message": False,
    "documents": [],
    "ebnf": None,
    "echo": False,
    "grammar": "",
    "guided_grammar": None,
    "ignore_eos": False,
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "language": None,
    "length_penalty": 1,
    "lora_path": None,
    "min_p": 0,
    "min_tokens": 0,
    "mirostat": 0,
    "prompt_embeds": None,
    "prompt_logprobs": None,
    "regex": None,
    "repetition_penalty": 1,
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "skip_special_tokens": True,
    "stop_token_ids": [],
    "structural_tag": None,
    "top_a": 0,
    "top_k": 0,
    "truncate_prompt_tokens": None,
    "typical_p": 1,
    "use_beam_search": False,
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SYNONYMS = {
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "guided_regex": "regex",
    "guided_choice": "choice",
}


def generation_params(
    fields: BodyFields, role: TaskRole, names: dict[str, str], neutral: Json | None = None
) -> Params:
    """Takes all the remaining fields. `names` learns what the client called a renamed one."""
    rest = fields.rest
    for given, name in _SYNONYMS.items():
        if given in rest and not declarer(role, given):
            rest[name], names[name] = rest.pop(given), given
    _read_constraint(fields, role, names)
    _read_tools(fields, role)
    _read_reasoning(fields, role)
    # Other servers' ways to say that there is none.
    if rest.get("max_tokens") == -1:
        del rest["max_tokens"]
    if rest.get("top_k") == -1:
        rest["top_k"] = 0
    if (stop := rest.get("stop")) == "" or isinstance(stop, list):
        rest["stop"] = [each for each in stop if each not in ("", None)]
    return stage_params(fields, role, _OPENAI | _OTHERS | (neutral or {}))


def _read_constraint(fields: BodyFields, role: TaskRole, names: dict[str, str]) -> None:
    def put(name: str, value: Any, given: str) -> None:
        if fields.rest.get(name, _OPENAI["response_format"]) != _OPENAI["response_format"]:
            raise ApiError(f"give either '{given}' or '{names.get(name, name)}', not both", given)
        fields.rest[name], names[name] = value, given

    def of_schema(schema: Json) -> Json:
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}

    if isinstance(format := fields.rest.get("response_format"), dict):
        fields.rest["response_format"] = _without_nulls(format, "json_schema")
    for given in ("guided_json", "json_schema"):
        if given in fields.rest and not declarer(role, given):
            put("response_format", of_schema(fields.take(given, dict)), given)
    if declarer(role, "structured_outputs"):
        return
    wanted = fields.child("structured_outputs", {})
    if "json" in wanted.rest:
        put("response_format", of_schema(wanted.take("json", dict)), wanted.path("json"))
    if wanted.take("json_object", bool, False):
        put("response_format", {"type": "json_object"}, wanted.path("json_object"))
    for name, value in wanted.rest.items():
        if name in ("regex", "choice"):
            put(name, value, wanted.path(name))
        elif value:
            raise unsupported(wanted.path(name), "use json, json_object, regex or choice")


def _read_tools(fields: BodyFields, role: TaskRole) -> None:
    rest = fields.rest
    if isinstance(tools := rest.get("tools"), list):
        rest["tools"] = [_without_nulls(each, "function") for each in tools]
    if rest.get("tool_choice") == "none" and not declarer(role, "tool_choice"):
        del rest["tool_choice"]
        rest.pop("tools", None)
    if not rest.get("tools") and not declarer(role, "parallel_tool_calls"):
        rest.pop("parallel_tool_calls", None)


def _read_reasoning(fields: BodyFields, role: TaskRole) -> None:
    """A model that cannot reason answers the same whatever the effort."""
    rest = fields.rest
    if declarer(role, "chat_template_kwargs"):
        for_template = rest["chat_template_kwargs"] = fields.child("chat_template_kwargs", {}).rest
        if not for_template:
            del rest["chat_template_kwargs"]
    else:
        rest |= (for_template := fields.child("chat_template_kwargs", {}).rest)
    effort = rest.get("reasoning_effort", "none")
    if effort not in _EFFORTS and not declarer(role, "reasoning_effort"):
        raise unsupported("reasoning_effort", f"got {effort!r:.80}; use {', '.join(_EFFORTS)}")
    if "reasoning_effort" in rest and "enable_thinking" not in for_template:
        thinks = effort not in ("none", "minimal")
        if declarer(role, "enable_thinking"):
            rest.setdefault("enable_thinking", thinks)


def _without_nulls(value: Any, inner: str = "") -> Any:
    """Only here and in `inner`. Inside a schema, a null means something."""
    if not isinstance(value, dict):
        return value
    kept = {name: item for name, item in value.items() if item is not None}
    return kept | {inner: _without_nulls(kept[inner])} if inner in kept else kept
