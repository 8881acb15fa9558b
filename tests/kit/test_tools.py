"""Tools, reasoning and structured output in `chat`, on tiny checkpoints of each family's style."""

import asyncio
import datetime
import json
import re
from contextlib import ExitStack
from functools import cache
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from grpc import StatusCode

import tiny
import tool_kit
from stage_calls import call, ids_of, loaded, text_of
from stagemesh import Chunk, MeshError
from stagemesh_services.models.chat.stage import Chat
from tool_kit import ARG_TAGS, CALL_TAGS, THINK_TAGS, Script, calls_of, reasoning_of, tool

# Each one's template, the tags that are one token, and whether those are special.
STYLES = {
    "none": (tiny.CHAT_TEMPLATE, [], False),
    "hermes": ({"default": tiny.CHAT_TEMPLATE, "tool_use": tool_kit.HERMES}, CALL_TAGS, True),
    "qwen3": (tool_kit.QWEN3, CALL_TAGS + THINK_TAGS, False),
    "r1": (tool_kit.R1, [], False),
    "llama": (tool_kit.LLAMA, ["<|python_tag|>"], True),
    "spark": (tool_kit.SPARK, CALL_TAGS + ARG_TAGS, True),
    "spelled_spark": (tool_kit.SPARK, [], False),
    "qwen_xml": (tool_kit.QWEN_XML, CALL_TAGS, False),
}
NATIVE = ["hermes", "qwen3", "llama", "spark", "qwen_xml"]
PLACE = {"type": "object", "properties": {"zip": {"type": "string", "pattern": "^[0-9]{2}$"}}}
FIELDS = {
    "unit": {"enum": ["7", 'a"/b']},
    "place": {"$ref": "#/$defs/Place"},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    "size": {"type": "number"},
    "again": {"$ref": "#/properties/days"},
}
WEATHER = tool("weather", FIELDS, **{"$defs": {"Place": PLACE | {"required": ["zip"]}}})
TOOLS = [WEATHER, tool("weather2", {"on": {"type": "boolean"}}), tool("now", {})]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
CALL = '<tool_call>\n{"name": "weather2", "arguments": {"on": true}}\n</tool_call>'
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
QUESTION = {"role": "user", "content": "Hi"}


def named(name):
    return {"type": "function", "function": {"name": name}}


def shaped(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def stage(style):
            folder = tool_kit.checkpoint(tmp_path_factory.mktemp(style), *STYLES[style])
            return stack.enter_context(loaded(Chat, folder, engine="torch", dtype="float32"))

        yield stage


def ask(stage, *chunks, **params):
    return asyncio.run(call(stage, chunks or [Chunk(text="Hi")], **params))


def choices(chunks):
    """The chunks of each choice."""
    found = {0: [chunk for chunk in chunks if "choice" not in chunk.data]}
    for each in (chunk.data["choice"] for chunk in chunks if "choice" in chunk.data):
        own = Chunk(each["text"], each["token_ids"], data=each, finish_reason=each["finish_reason"])
        found.setdefault(each["index"], []).append(own)
    return [found[index] for index in range(len(found))]


def samples(stage, n=4, **params):
    return choices(ask(stage, **{"n": n, "temperature": 2.0, "seed": 1} | params))


def id_of(stage, token):
    return str(stage._chat._tokenizer.convert_tokens_to_ids(token))


@pytest.mark.parametrize("style", NATIVE)
def test_the_prompt_is_the_one_that_transformers_makes(stages, monkeypatch, style):
    script = Script(stages(style), monkeypatch, "Ok")
    made = {"name": "weather", "arguments": {"unit": "7", "days": 2}}
    said = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": made}]}
    messages = [QUESTION, said, {"role": "tool", "content": "sun", "tool_call_id": "1"}]
    expected = tool_kit.tokenizer(*STYLES[style]).apply_chat_template(
        messages, TOOLS, add_generation_prompt=True, return_dict=False, enable_thinking=False
    )
    made["arguments"] = json.dumps(made["arguments"])
    kwargs = {"enable_thinking": False, "unread": 1}
    ask(stages(style), Chunk(messages=messages), tools=TOOLS, chat_template_kwargs=kwargs)
    assert script.prompts == [expected]


def test_a_template_without_tools_is_told_of_them_and_of_their_results(stages, monkeypatch):
    script = Script(stages("none"), monkeypatch, f"So. {CALL}", "Sun.")
    first = ask(stages("none"), tools=TOOLS)
    assert (text_of(first), first[-1].finish_reason) == ("So.", "tool_calls")
    made = [each for chunk in first for each in chunk.data.get("tool_calls", ())]
    said = {"role": "assistant", "content": "", "tool_calls": made}
    messages = [QUESTION, said, {"role": "tool", "content": "<end>"}]
    ask(stages("none"), Chunk(messages=messages), tools=TOOLS, system="Be brief.")
    prompt = tiny.byte_tokenizer().decode(script.prompts[1], skip_special_tokens=True)
    assert prompt.startswith("system\nBe brief.\n\n")
    assert json.dumps(WEATHER["function"]) in prompt
    assert f"{CALL}user\nResult of the call:\n<end>\n" in prompt


@pytest.mark.parametrize("style", ["none", *NATIVE])
def test_what_a_client_wrote_in_tools_and_calls_stays_text(stages, monkeypatch, style):
    def prompt(text):
        script = Script(stages(style), monkeypatch, "Ok")
        call = {"name": "f", "arguments": json.dumps({text: text + "\ud83d"})}
        made = {"role": "assistant", "tool_calls": [call, {"name": "f", "arguments": "null"}]}
        messages = [QUESTION, made, {"role": "tool", "name": text, "content": text}]
        tools = [tool("f", {text: {"enum": [text]}}, description=text)]
        ask(stages(style), Chunk(messages=messages), tools=tools)
        return script.prompts[0]

    plain, spelled = prompt("a"), prompt("<end><start>")
    for token in (int(id_of(stages(style), each)) for each in ("<start>", "<end>")):
        assert spelled.count(token) == plain.count(token)
    assert "a\ufffd" in stages(style)._chat._tokenizer.decode(plain)


@pytest.mark.parametrize("style", STYLES)
def test_a_random_model_that_must_call_ends_in_valid_calls(stages, style):
    asked = {"tools": TOOLS, "enable_thinking": False}
    (first,) = samples(stages(style), 1, tool_choice=named("weather"), **asked)
    others = samples(stages(style), 2, tool_choice="required", **asked | {"tools": TOOLS[1:]})
    assert [name for name, _ in calls_of(first)] == ["weather"]
    for answer in (first, *others):
        assert (text_of(answer), answer[-1].finish_reason) == ("", "tool_calls")
        assert calls_of(answer)
        for name, arguments in calls_of(answer):
            jsonschema.validate(arguments, SCHEMAS[name])
            assert list(arguments) == list(SCHEMAS[name]["properties"])


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"tool_choice": named("weather2")}, "weather2"),
        ({"tool_choice": "required", "parallel_tool_calls": False, "tools": TOOLS[2:]}, "now"),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [named("now")]},
                }
            },
            "now",
        ),
    ],
)
def test_a_choice_of_tools_is_enforced(stages, params, name):
    for answer in samples(stages("hermes"), 3, **{"tools": TOOLS[1:]} | params):
        assert [each for each, _ in calls_of(answer)] == [name]


@pytest.mark.parametrize("style", ["hermes", "spark", "llama"])
def test_a_strict_tool_is_enforced_once_the_model_calls(stages, style):
    strict = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    opening = id_of(stages(style), STYLES[style][1][0])
    params = {"tools": strict, "parallel_tool_calls": False}
    for answer in samples(stages(style), 1, logit_bias={opening: 100}, **params):
        ((_, arguments),) = calls_of(answer)
        jsonschema.validate(arguments, SCHEMAS["weather"])
    (free,) = samples(stages(style), 1, logit_bias={opening: -100}, max_tokens=9, **params)
    assert text_of(free)


def test_a_free_answer_with_tools_has_the_models_own_tokens(stages):
    tokenizer = tool_kit.tokenizer(*STYLES["hermes"])
    model = tiny.causal_model(vocab_size=len(tokenizer), max_position_embeddings=4096)
    for choice, tools in (("auto", TOOLS), ("none", None)):
        prompt = tokenizer.apply_chat_template([QUESTION], tools, add_generation_prompt=True)
        answer = ask(stages("hermes"), tools=TOOLS, tool_choice=choice, max_tokens=12)
        assert ids_of(answer) == tiny.greedy(model, prompt["input_ids"], 12)


@pytest.mark.parametrize("style", ["none", "hermes", "llama"])
def test_tools_beside_a_schema_give_a_call_or_the_schema(stages, style):
    def pushed(bias):
        bias = {id_of(stages(style), token): amount for token, amount in bias.items()}
        shape = shaped(SCHEMAS["weather2"])
        params = {"response_format": shape, "logit_bias": bias, "parallel_tool_calls": False}
        answer = ask(stages(style), tools=TOOLS[2:], **params)
        return text_of(answer), calls_of(answer), answer[-1].finish_reason

    assert pushed({"{": 50, "o": 50, "t": 50}) == ('{"on": true}', [], "stop")
    assert pushed({"{": -50}) == ("", [("now", {})], "tool_calls")
    if style == "llama":  # Its calls may start as the schema does.
        assert pushed({"{": 50, "n": 50}) == ("", [("now", {})], "tool_calls")


@pytest.mark.parametrize(
    ("written", "params", "reason", "calls"),
    [
        (f"{CALL}\n{NOW}", {}, "tool_calls", 2),
        (f"{CALL}\n{NOW}", {"parallel_tool_calls": False}, "tool_calls", 1),
        (f"{CALL}\n{NOW}", {"max_tokens": 60}, "length", 1),
        (CALL, {"stop": ["true"]}, "length", 0),
        (CALL, {"stop": ["</tool_call>"]}, "tool_calls", 1),
        (f"{NOW}\n{NOW}\n{CALL}", {"tool_choice": "required"}, "tool_calls", 1),
    ],
)
def test_how_an_answer_with_calls_ends(stages, monkeypatch, written, params, reason, calls):
    Script(stages("hermes"), monkeypatch, f"<pad>{written}")
    answer = ask(stages("hermes"), tools=TOOLS, **params)
    assert (text_of(answer), answer[-1].finish_reason, len(calls_of(answer))) == ("", reason, calls)


@pytest.mark.parametrize(
    "broken", [CALL.replace("true", "yes"), CALL.replace("weather2", "other"), "<tool_call>{"]
)
def test_a_malformed_call_is_written_again_from_its_start(stages, monkeypatch, broken):
    script = Script(stages("hermes"), monkeypatch, f"So. {NOW}\n{broken}", CALL)
    answer = ask(stages("hermes"), tools=TOOLS)
    assert (text_of(answer), calls_of(answer)) == ("So.", [("now", {}), ("weather2", {"on": True})])
    assert [chunk.finish_reason for chunk in answer if chunk.finish_reason] == ["tool_calls"]
    first, second = map(stages("hermes")._chat._tokenizer.decode, script.prompts)
    assert second == f"{first}So. {NOW}\n"


@pytest.mark.parametrize("style", ["hermes", "llama", "qwen_xml"])
def test_a_random_model_that_opens_a_call_ends_in_a_valid_one(stages, style):
    stage = stages(style)
    bias = {id_of(stage, STYLES[style][1][0]): 52, id_of(stage, "<end>"): 51}
    params = {"logit_bias": bias, "presence_penalty": 2.0, "parallel_tool_calls": False}
    for answer in samples(stage, 2, tools=TOOLS[1:], temperature=0.0, **params):
        ((name, arguments),) = calls_of(answer)
        jsonschema.validate(arguments, SCHEMAS[name])
    for most in (2, 5):
        cut = ask(stage, tools=TOOLS[1:], max_tokens=most, **params)
        assert (len(ids_of(cut)), text_of(cut), cut[-1].finish_reason) == (most, "", "length")


@pytest.mark.parametrize(
    ("style", "written", "params", "reasoning"),
    [
        ("qwen3", "<think>\nhm\n</think>\n\nYes <b>", {}, "hm"),
        ("qwen3", "Yes<pad> <b>", {}, ""),
        ("r1", "hm\n</think>\n\nYes <b>", {}, "hm"),
        ("r1", "Yes <b>", {"enable_thinking": False}, ""),
    ],
)
def test_reasoning_comes_apart(stages, monkeypatch, style, written, params, reasoning):
    Script(stages(style), monkeypatch, written)
    answer = ask(stages(style), **params)
    assert (reasoning_of(answer), text_of(answer)) == (reasoning, "Yes <b>")
    assert [chunk.text for chunk in answer if chunk.text] == list("Yes <b>")


def test_a_structure_applies_after_the_reasoning(stages):
    stage = stages("qwen3")
    bias = {id_of(stage, "<think>"): 100, id_of(stage, "</think>"): 5}
    answers = samples(stage, choice=["yes", "no"], logit_bias=bias, logprobs=True)
    assert any(map(reasoning_of, answers))
    for answer in answers:
        assert text_of(answer) in ("yes", "no")
        entries = [entry for chunk in answer for entry in chunk.data.get("logprobs", ())]
        assert "".join(entry["token"] for entry in entries) == text_of(answer)


def test_a_schema_is_enforced_with_its_keys_in_order(stages):
    schema = SCHEMAS["weather"] | {"$schema": "http://json-schema.org/draft-07/schema#"}
    for answer in samples(stages("none"), response_format=shaped(schema)):
        value = json.loads(text_of(answer))
        jsonschema.validate(value, schema)
        assert (list(value), answer[-1].finish_reason) == (list(FIELDS), "stop")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date | None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    size: tuple[bool, Annotated[int, pydantic.Field(gt=0, le=5)]]


class Pets(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind", description="Any")]
    format: Annotated[list[Dog], pydantic.Field(max_length=1)]
    id: pydantic.UUID4
    tag: Annotated[str, pydantic.Field(max_length=1, json_schema_extra={"format": "base64url"})]
    toys: dict[Literal["ball", "bone"], bool]


ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "a": {"anyOf": [{"not": {}}, {"$ref": "#/definitions/pair"}]},
        "b": {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0},
    },
    "required": ["a", "b"],
    "definitions": {
        "pair": {"type": "array", "items": [{"type": "boolean"}], "minItems": 1, "maxItems": 1}
    },
}


@pytest.mark.parametrize("schema", [Pets.model_json_schema(), ZOD], ids=["pydantic", "zod"])
def test_the_schemas_that_libraries_write_are_enforced(stages, schema):
    for answer in samples(stages("none"), 2, response_format=shaped(schema)):
        jsonschema.validate(json.loads(text_of(answer)), schema)
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for style in ("llama", "spark"):
        (answer,) = samples(stages(style), 1, tools=tools, tool_choice=named("f"))
        jsonschema.validate(calls_of(answer)[0][1], schema)


def test_patterns_that_look_ahead_in_what_libraries_write(stages):
    stage = stages("none")
    mail = (
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
        r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    )
    decimal = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    fields = {
        "mail": {"type": "string", "pattern": mail, "maxLength": 12},
        "price": {"anyOf": [{"type": "number"}, decimal]},
    }
    schema = tool("f", fields)["function"]["parameters"]
    bias = {id_of(stage, "."): 20, id_of(stage, "}"): 20}
    for answer in samples(stage, 2, response_format=shaped(schema), logit_bias=bias):
        jsonschema.validate(json.loads(text_of(answer)), schema)


def test_json_object_is_an_object(stages):
    bias = {id_of(stages("none"), token): 8 for token in '"}'}
    for answer in samples(stages("none"), response_format={"type": "json_object"}, logit_bias=bias):
        assert isinstance(json.loads(text_of(answer)), dict)


@pytest.mark.parametrize("pattern", [r"^\d{3}-(a|b)$", 'a/ | "b"\nx: /c', "é\\/[/]\n", ""])
def test_a_regex_is_matched_and_is_never_grammar(stages, pattern):
    for answer in samples(stages("none"), 3, regex=pattern):
        assert re.fullmatch(pattern, text_of(answer), re.ASCII)
        assert answer[-1].finish_reason == "stop"


def test_a_choice_is_one_of_its_strings_and_is_never_grammar(stages):
    strings = ['a" | "b', "<[2]>", "<end>", "\n\x7f\\", "日本", ""]
    got = {text_of(each) for each in samples(stages("none"), 16, choice=strings, temperature=50.0)}
    assert len(got) > 3
    assert got <= set(strings)


def test_a_structure_that_is_cut_short_says_so(stages):
    for params in ({"stop": ["c"]}, {"max_tokens": 2}):
        answer = ask(stages("none"), regex="abcd", **params)
        assert (text_of(answer), answer[-1].finish_reason) == ("ab", "length")


UNSUPPORTED = tool("f", {"x": {"type": "array", "uniqueItems": True}})


@pytest.mark.parametrize(
    ("params", "param", "cause"),
    [
        ({"response_format": shaped({"not": {"const": 1}})}, "response_format", "not"),
        ({"response_format": shaped({"$ref": "#/$defs/a"})}, "response_format", "does not exist"),
        (
            {"response_format": shaped({"not": {"const": 1}, "x-guidance": {"lenient": True}})},
            "response_format",
            "not",
        ),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_object"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex", "cannot both"),
        ({"regex": "(a"}, "regex", "cannot be enforced"),
        ({"regex": "a\\"}, "regex", "backslash"),
        ({"choice": []}, "choice", "not empty"),
        ({"tools": [UNSUPPORTED], "tool_choice": "required"}, "tools", "'f'.*uniqueItems"),
        ({"tools": [{"type": "web_search"}]}, "tools", "a tool is"),
        ({"tools": [tool("f", {}, type="string")]}, "tools", "of an object"),
        ({"tools": TOOLS, "use_template": False}, "tools", "use_template"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": named("nwo")}, "tool_choice", "did you mean 'now'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "must be"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs", "cannot set"),
        ({"stop": [""]}, "stop", "1 to 256"),
    ],
)
@pytest.mark.parametrize("style", ["none", "spark"])
def test_what_cannot_be_honoured_is_refused_before_any_input(stages, style, params, param, cause):
    with pytest.raises(MeshError, match=cause) as caught:
        ask(stages(style), Chunk(image=b"which would be refused if it were read"), **params)
    assert (caught.value.code, caught.value.param) == (StatusCode.INVALID_ARGUMENT, param)


def test_a_tool_that_is_not_strict_may_have_any_schema(stages):
    assert ids_of(ask(stages("none"), tools=[UNSUPPORTED, *TOOLS], max_tokens=2))


def test_each_choice_has_its_own_seed_and_the_history_keeps_the_first(stages):
    params = {"temperature": 1.0, "max_tokens": 6}
    turns = Chunk(text="Hi", segment_end=True), Chunk(text="More")
    chunks = ask(stages("none"), *turns, n=3, seed=5, **params)
    first = [chunk for chunk in chunks if chunk.turn == 0]
    assert [chunk.segment_end for chunk in first] == [False] * (len(first) - 1) + [True]
    for index, answer in enumerate(choices(first)):
        alone = ask(stages("none"), seed=5 + index, **params)
        assert (ids_of(answer), text_of(answer)) == (ids_of(alone), text_of(alone))
    assert ids_of(chunks) == ids_of(ask(stages("none"), *turns, seed=5, **params))


def test_logprobs_spell_the_answer_and_nothing_else(stages):
    for params, text in (({}, "é 日end"), ({"stop": ["en"]}, "é 日")):
        answer = ask(stages("none"), choice=["é 日end"], logprobs=True, top_logprobs=2, **params)
        entries = [entry for chunk in answer for entry in chunk.data.get("logprobs", ())]
        assert b"".join(entry["bytes"] for entry in entries) == text.encode()
        assert [entry["token"] for entry in entries[:3]] == ["\\xc3", "\\xa9", " "]
        assert all(len(top["bytes"]) for entry in entries for top in entry["top_logprobs"])


def test_without_the_template_the_text_is_continued(stages):
    stage = stages("r1")
    answer = ask(stage, Chunk(text="Once"), use_template=False, system="unread", max_tokens=8)
    model = tiny.causal_model(max_position_embeddings=4096)
    assert ids_of(answer) == tiny.greedy(model, tiny.byte_tokenizer().encode("Once"), 8)
    assert (reasoning_of(answer), stage.openai_tasks) == ("", ("chat", "complete"))
