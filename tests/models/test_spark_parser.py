import pytest

from stagemesh import Chunk
from stagemesh.wire import codec
from stagemesh_services.models.spark.parser import AnswerParser


def parse(text, thinking=False, size=1, schema=None):
    parser = AnswerParser(thinking, {"f": {"x": schema}, "g": {}})
    parts = [parser.push(text[at : at + size], False) for at in range(0, len(text), size)]
    parts.append(parser.push("", True))
    for part in parts:
        codec.encode(Chunk(data=part.data))
    calls = [(call["name"], call["arguments"]) for part in parts for call in part.tool_calls]
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


def written(value):
    return f"<tool_call>f<arg_key>x</arg_key><arg_value>{value}</arg_value></tool_call>"


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
def test_the_cuts_between_tokens_change_nothing(size):
    text = f"a<b {written(0)}</think>c </think><tool{written(1)}d<tool_call>g</tool_call><tool_"
    assert parse(text, True, size) == (
        f"a<b {written(0)}",
        "c </think><toold<tool_",
        [("f", {"x": 1}), ("g", {})],
    )


def test_reasoning_that_is_cut_short_is_never_text():
    assert parse("still going </thi", thinking=True) == ("still going </thi", "", [])


def test_only_a_possible_tag_is_held_back():
    assert AnswerParser(False, {}).push("a < b <tool", last=False).text == "a < b "


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>unknown</tool_call>",
        "<tool_call></tool_call>",
        "<tool_call>f<arg_key>x</arg_key></tool_call>",
        written(1).replace("</tool_call>", "junk</tool_call>"),
        written(1)[:-3],
    ],
)
def test_what_is_no_call_stays_text(text):
    assert parse(text) == ("", text, [])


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
    ],
)
def test_a_value_follows_its_schema(text, schema, value):
    ((_, arguments),) = parse(written(text), schema=schema)[2]
    assert repr(arguments) == repr({"x": value})


@pytest.mark.parametrize("text", ["9" * 30, "NaN", "[" * 23 + "]" * 23, "[" * 5000, '["\\ud800"]'])
def test_a_value_that_cannot_be_sent_stays_a_string(text):
    assert parse(written(text), size=100)[2] == [("f", {"x": text})]
