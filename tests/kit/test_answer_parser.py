"""Reasoning and calls in every format come apart from the text, wherever the stream is cut."""

import pytest

from stagemesh import Chunk
from stagemesh.wire import codec
from stagemesh_services.kit.answer_parser import AnswerParser
from stagemesh_services.kit.call_formats import FORMATS
from stagemesh_services.kit.tools import read_tools
from tool_kit import tool

DEFS = {"Code": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}]}}


def parse(text, format="spark", reasoning="none", schema=None, **options):
    """The reasoning, text, calls and broken calls, which no cut of the text may change."""
    tools = read_tools([tool("f", {"x": schema}, **{"$defs": DEFS}), tool("g", {})])
    cuts = [[text[:at], text[at:]] for at in range(len(text) if len(text) < 400 else 1)]
    results = []
    for pieces in [list(text), *cuts]:
        parser = AnswerParser(reasoning, FORMATS.get(format), {t.name: t for t in tools}, **options)
        parts = [*(parser.push(each, False) for each in pieces), parser.push("", True)]
        calls = [call for part in parts for call in part.calls]
        sent = codec.load(
            codec.encode(Chunk(data={"choice": {"calls": calls}})).SerializeToString()
        )
        calls = [(call["name"], call["arguments"]) for call in sent.data["choice"]["calls"]]
        said = ("".join(getattr(p, key) for p in parts) for key in ("reasoning", "text", "broken"))
        results.append((next(said), next(said), calls, next(said)))
    assert all(repr(each) == repr(results[0]) for each in results)
    return results[0]


def written(value):
    return f"<tool_call>f<arg_key>x</arg_key><arg_value>{value}</arg_value></tool_call>"


def hermes(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_verbatim_keeps_every_other_character():
    text = f"a<b {written(0)}</think>\nc </think><tool{written(1)} d<tool_call>g</tool_call><tool_"
    assert parse(text, reasoning="open", verbatim=True) == (
        f"a<b {written(0)}",
        "\nc </think><tool d<tool_",
        [("f", {"x": 1}), ("g", {})],
        "",
    )


@pytest.mark.parametrize(
    ("format", "text", "said"),
    [
        (
            "hermes",
            "So.\n" + hermes('{"z": 1, "x": "</tool_call>"}') + "\n" + hermes({}, "g"),
            "So.",
        ),
        (
            "hermes",
            '<tool_call>{"arguments": "{\\"z\\": 1, \\"x\\": \\"</tool_call>\\"}", "name": "f"}'
            '</tool_call><tool_call>{"name": "g"}',
            "",
        ),
        ("llama", '{"name": "f", "parameters": {"z": 1, "x": "</tool_call>"}}; {"name": "g"}', ""),
        (
            "llama",
            'So.<|python_tag|>{"type": "function", "name": "f", '
            '"parameters": {"z": 1, "x": "</tool_call>"}}\n{"name": "g", "parameters": {}}',
            "So.",
        ),
        (
            "spark",
            "<tool_call>f\n<arg_key>z</arg_key>\n<arg_value>1</arg_value>\n<arg_key>x</arg_key>"
            "<arg_value></tool_call></arg_value>\n</tool_call><tool_call>g</tool_call>",
            "",
        ),
        (
            "qwen_xml",
            "So.\n\n<tool_call>\n<function=f>\n<parameter=z>\n1\n</parameter>\n<parameter=x>\n"
            "</tool_call>\n</parameter>\n</function>\n</tool_call>\n"
            "<tool_call>\n<function=g>\n</function>\n</tool_call>",
            "So.",
        ),
    ],
)
def test_parallel_calls_keep_their_order_and_their_strings(format, text, said):
    calls = [("f", {"z": 1, "x": "</tool_call>"}), ("g", {})]
    got = parse(f"<think>\nhm\n\nyes\n</think>\n\n{text}", format, "possible")
    assert repr(got) == repr(("hm\n\nyes", said, calls, ""))


@pytest.mark.parametrize(
    "text", ['{"name": "Ann", "age": 3}', " \n{", "a <think>b</think> ", "<thin", "  a <tool\n"]
)
@pytest.mark.parametrize("format", ["hermes", "llama", None])
def test_a_plain_answer_is_unchanged(format, text):
    assert parse(text, format, "possible") == ("", text, [], "")


def test_an_answer_with_a_structure_may_spell_a_call():
    text = '{"a": "<tool_call>g</tool_call>"}'
    assert parse(text, calls_first=True) == ("", text, [], "")
    assert parse(written(1), calls_first=True)[2] == [("f", {"x": 1})]


def test_reasoning_that_is_cut_short_is_never_text():
    assert parse("still going </thi", reasoning="open") == ("still going </thi", "", [], "")


@pytest.mark.parametrize(
    ("format", "text", "said"),
    [("hermes", "So. <tool_ca", "So."), ("llama", '{"name": "f', ""), ("hermes", "So \n", "So \n")],
)
def test_the_start_of_a_call_that_is_cut_short_is_never_text(format, text, said):
    parsed = AnswerParser("none", FORMATS[format]).cut(text)
    assert (parsed.text, parsed.broken) == (said, text.removeprefix(said))


def test_only_what_may_be_markup_is_held_back():
    assert AnswerParser("none", FORMATS["spark"]).push("a < b <tool", last=False).text == "a < b"
    assert AnswerParser("possible").push("a <think \n", last=False).text == "a <think \n"


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("spark", "<tool_call>unknown</tool_call>"),
        ("spark", "<tool_call></tool_call>"),
        ("spark", "<tool_call>f<arg_key>x</arg_key></tool_call>"),
        ("spark", written(1).replace("</tool_call>", "junk</tool_call>")),
        ("spark", written(1)[:-3]),
        ("hermes", hermes({}, "unknown")),
        ("hermes", hermes("[1]")),
        ("hermes", hermes('{"x": NaN}')),
        ("hermes", hermes('{"x": "\\ud800"}')),
        ("hermes", hermes('{"x": ' + "[" * 3000)),
        ("hermes", '<tool_call>{"name": "f", "x": 1}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": 1}'),
        ("hermes", "<tool_call>"),
        ("llama", '{"name": "f", "parameters": {"x": '),
        ("llama", '<|python_tag|>search.call(query="a")'),
        ("qwen_xml", "<tool_call>\n<function=f>\n<parameter=x>\n1\n</function>\n</tool_call>"),
    ],
)
def test_what_is_no_call_is_neither_text_nor_lost(format, text):
    assert parse(text, format) == ("", "", [], text)


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("7", {"type": "string"}, "7"),
        ("null", {"type": "string"}, "null"),
        (' "a"\n<b> ', {"type": "string"}, ' "a"\n<b> '),
        ("7", {"enum": ["7"]}, "7"),
        ("null", {"anyOf": [{"type": "string"}, {"type": "null"}]}, None),
        ("7", {"type": ["string", "null"]}, "7"),
        ("7", {"type": "number"}, 7),
        ("false", {"type": "boolean"}, False),
        ('{"a": [1.5]}', {"type": "object"}, {"a": [1.5]}),
        ("seven", {"type": "integer"}, "seven"),
        ("[1]", None, [1]),
        ("7", {"$ref": "#/$defs/Code"}, "7"),
        ("7", {"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]}, "7"),
        ("7", {"allOf": [{"const": "7"}]}, "7"),
        ("7", {"$ref": "#/$defs/Loop"}, 7),
        ("True", {"type": "boolean"}, True),
    ],
)
def test_a_value_follows_its_schema(text, schema, value):
    ((_, arguments),) = parse(written(text), schema=schema)[2]
    assert repr(arguments) == repr({"x": value})


@pytest.mark.parametrize("text", ["9" * 30, "NaN", "[" * 23 + "]" * 23, "[" * 5000, '["\\ud800"]'])
def test_a_value_that_cannot_be_sent_stays_a_string(text):
    assert parse(written(text))[2] == [("f", {"x": text})]
